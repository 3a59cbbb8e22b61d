"""Terminal output of the verdicts."""

from collections.abc import Iterator

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from backflow.report.formatting import (
    escape_text,
    format_count,
    format_interval,
    format_list,
    format_metric,
    format_number,
)
from backflow.stats.step_size import MAX_INFLATION

STYLES = {"amplifies": "bold", "attenuates": "bold", "degenerate": "red", "inflated": "red"}
INFLATION_NOTE = f"B's steps are inflated more than {MAX_INFLATION} times, so Δ is no evidence about memory"


def print_verdicts(console: Console, summary: pd.DataFrame) -> None:
    """Print Δ, its interval and the verdict for each group in `summary`, in TV or RMSE if it has either."""
    groups = summary.sort_values("metric", key=lambda metrics: metrics.map({"tv": 0, "rmse": 1}), kind="stable")
    groups = groups.drop_duplicates("group").sort_index()
    metrics = [format_metric(metric) for metric in groups["metric"].unique()]
    delta_heading = Text(escape_text(f"Δ ({metrics[0]})" if len(metrics) == 1 else "Δ"))
    columns = [Column(heading, overflow="fold") for heading in ("set-up", "break")]
    columns += [Column(heading, justify="right", no_wrap=True) for heading in (delta_heading, Text("95% interval"))]
    columns += [Column("seeds", justify="right"), Column("verdict", no_wrap=True)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for group, same_setup in zip(groups.to_dict("records"), groups["setup"].duplicated(), strict=True):
        metric = f" ({format_metric(group['metric'])})" if len(metrics) > 1 else ""
        names = ("" if same_setup else group["label"], group["break"])
        delta = format_number(group["mean"], signed=True) + metric
        cells = (*names, delta, format_interval(group["ci_low"], group["ci_high"]), str(group["seeds"]))
        verdict = Text(group["verdict"], STYLES.get(group["verdict"], ""))
        table.add_row(*(Text(escape_text(cell)) for cell in cells), verdict)
    console.print(table, soft_wrap=False)
    if (groups["seeds"] == 1).any():
        console.print("With one seed the interval is over repeats, and holds for that checkpoint alone.")
    for note in build_notes(groups):
        console.print(escape_text(note))


def build_notes(groups: pd.DataFrame) -> Iterator[str]:
    """Yield the sentences that qualify a table of verdicts. `groups` has one row per group."""
    if len(inflated := groups.loc[groups["verdict"] == "inflated", "break"]):
        yield f"{INFLATION_NOTE}: {format_list(inflated)}."
    if groups["identical"].any():
        yield "Identical repeats count as one observation. An interval needs repeats that draw different batches."
    if excluded_count := int(groups["retried"].sum() + groups["failed"].sum()):
        yield f"Excluded because of non-finite values: {format_count(excluded_count, 'repeat')}, summed over groups."
