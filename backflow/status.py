"""`python -m backflow.status out=DIR`: print the state of every sweep in an output directory."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from backflow.cli import read_options, run_and_exit
from backflow.errors import BackflowError


class Options(BaseModel, extra="forbid"):
    """Show what is done, running, queued, failed and missing, and the command that finishes it."""

    out: Path = Field(Path("outputs"), description="the output directory of the sweep")


def main(arguments: Sequence[str]) -> int:
    out = read_options(Options, arguments, "backflow.status").out.resolve()
    from backflow.monitoring.status_output import describe_unrecorded_groups, print_status
    from backflow.monitoring.sweep_status import read_requests
    from backflow.store.catalog import find_file_problems

    requests, problems = read_requests(out)
    group_ids = {group_id for request in requests for group_id in request.job.list_group_ids()}
    problems += find_file_problems(out, group_ids)
    if unrecorded := describe_unrecorded_groups(out, group_ids):
        print("Groups without a sweep record, and their repeat counts:", *unrecorded, "", sep="\n")
    if requests:
        print_status(out, requests)
    if problems or not (requests or unrecorded):
        raise BackflowError("\n".join(problems) or f"No sweep is recorded in out={out}. Check the path.")
    return 0


if __name__ == "__main__":
    run_and_exit(main)
