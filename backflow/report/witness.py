"""The part of the report for the witness's shards, diagnostics and curves."""

from functools import partial
from pathlib import Path

from backflow.report.analysis import WitnessAnalysis
from backflow.report.conclusions import build_conclusions, build_warnings
from backflow.report.page import Part
from backflow.report.sections import ablations, cross_group, curves, diagnostics, estimates, method, published
from backflow.report.stale_rows import describe_excluded
from backflow.report.terminal import print_verdicts
from backflow.store.shards import CURVES, DIAGNOSTICS, SHARDS, find_setup_conflicts

# Section builders, in page order. A builder returns None if its section does not apply to the results.
SECTIONS = (
    estimates.build_forest,
    estimates.build_break_effects,
    estimates.build_comparison,
    ablations.build_placebo,
    ablations.build_no_momentum,
    ablations.build_stages,
    ablations.build_factorial,
    curves.build_training,
    curves.build_curves,
    cross_group.build_signs,
    diagnostics.build_diagnostics,
    cross_group.build_dose_response,
    cross_group.build_metrics,
    published.build_published,
    estimates.build_group_tables,
    method.build_method,
)


def build_witness_part(out: Path, margin: float, compare: str | None) -> Part:
    shards, diagnostic_files, curve_files = (table.read_all(out) for table in (SHARDS, DIAGNOSTICS, CURVES))
    problems = [*shards.problems, *diagnostic_files.problems, *curve_files.problems]
    if shards.rows.empty:
        return Part(problems)
    analysis = WitnessAnalysis(shards, diagnostic_files.rows, curve_files.rows, margin, compare)
    warnings = [*build_warnings(analysis), *describe_excluded(DIAGNOSTICS, diagnostic_files)]
    warnings += describe_excluded(CURVES, curve_files)
    warnings += [f"{message} Do not compare their rows." for *_, message in find_setup_conflicts(shards)]
    sections = [section for build_section in SECTIONS if (section := build_section(analysis))]
    print_summary = partial(print_verdicts, summary=analysis.summary)
    return Part(problems, warnings, build_conclusions(analysis), sections, [print_summary])
