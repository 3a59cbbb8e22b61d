"""`python -m backflow.aggregate out=DIR`: write the tables, figures and report of an output directory."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, Field

from backflow.cli import read_options, run_and_exit
from backflow.errors import BackflowError
from backflow.logs import get_logger, make_console, route_logs

logger = get_logger(__name__)


class Options(BaseModel, extra="forbid"):
    """Write <out>/summary/, <out>/figures/ and <out>/report.html, and print the verdicts."""

    out: Path = Field(default=Path("outputs"), description="the output directory of the runs")
    compare: str | None = Field(default=None, description="pair the groups that differ only in this key, e.g. regime.k")
    margin: float = Field(default=0.01, gt=0, lt=1, description="D2/D1 within 1 ± margin is negligible")


@route_logs()
def aggregate(out: Path, compare: str | None = None, margin: float = Options().margin) -> int:
    """Write the report and print its verdicts. Returns the exit status: 1 if a file could not be used."""
    # Imported here, so that --help and a bad option do not wait for the plotting libraries.
    from backflow.monitoring.sweep_status import read_sweep_status
    from backflow.report.formatting import escape_text
    from backflow.report.kernel import build_kernel_part
    from backflow.report.page import Part
    from backflow.report.studies import build_studies_part
    from backflow.report.sweep import build_sweep_part
    from backflow.report.witness import build_witness_part
    from backflow.report.writer import write_report
    from backflow.store.filesystem import get_lock

    out = out.expanduser().resolve()
    no_results = BackflowError(f"No shards in {out / 'shards'}, and no other results. Set out= to an output directory.")
    if not any(out.glob("*/")):  # before the lock, which would create a mistyped `out`
        raise no_results
    # Reading is under the lock too, so that a slow aggregation never overwrites a newer one.
    with get_lock(out, "report"):
        parts = build_witness_part(out, margin, compare), build_studies_part(out, margin), build_kernel_part(out)
        report = Part.from_parts([*parts, build_sweep_part(read_sweep_status(out))])
        if not report.sections and not report.problems:
            raise no_results
        page = write_report(report, out)
    console = make_console()
    for printout in report.printouts:
        printout(console)
    for sentence in (*report.findings, *report.cautions):
        console.print(escape_text(sentence))
    for problem in report.problems:
        logger.error("error: %s", escape_text(problem))
    console.print(f"Report: {page}")
    return 1 if report.problems else 0


def main(arguments: Sequence[str]) -> int:
    options = read_options(Options, arguments, "backflow.aggregate")
    return aggregate(options.out, options.compare, options.margin)


if __name__ == "__main__":
    run_and_exit(main)
