"""`backflow merge SOURCE... out=DIR`: join output directories."""

import argparse
import shlex
from collections.abc import Sequence

from backflow.cli import parse_path, run_and_exit
from backflow.errors import BackflowError
from backflow.logs import get_logger, route_logs

logger = get_logger("backflow.merge")  # `__name__` is "__main__" under `python -m`
DESCRIPTION = (
    "Add the results, checkpoints, decoded data and sweep records of each SOURCE to DIR, which may already exist. "
    "If any two files conflict, both are named and nothing is written."
)


@route_logs()
def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("backflow merge", usage="%(prog)s SOURCE... out=DIR", description=DESCRIPTION)
    parser.add_argument("paths", nargs="*", help=argparse.SUPPRESS)
    paths = parser.parse_args(arguments).paths
    destinations = [path.removeprefix("out=") for path in paths if path.startswith("out=")]
    sources = [path for path in paths if not path.startswith("out=")]
    if len(destinations) != 1 or not sources or not all([*sources, *destinations]):
        raise BackflowError(f"Expected at least one SOURCE and one out=DIR, got {shlex.join(paths) or 'no argument'}.")
    from backflow.store.merging import OutputMerger  # after parsing, so that --help is fast

    merger = OutputMerger([parse_path(source) for source in sources], parse_path(destinations[0]))
    counts = ", ".join(f"{count} to {name}/" for name, count in merger.merge().items() if count)
    logger.info("Rows and files added in %s: %s", merger.out, counts or "none")
    if skipped_paths := merger.list_skipped_paths():
        logger.info("Not copied: %s", ", ".join(map(str, skipped_paths)))
    logger.info("Write the report with: backflow aggregate %s", shlex.quote(f"out={merger.out}"))
    return 0


if __name__ == "__main__":
    run_and_exit(main)
