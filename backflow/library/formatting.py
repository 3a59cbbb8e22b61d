"""Formatting a result's first metric as text or HTML. Both formats have the same tables and sentences."""

import html
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from pandas import DataFrame

from backflow.report.formatting import escape_text, format_count, format_metric, format_number
from backflow.report.half_life_text import describe_half_life
from backflow.report.page import Table
from backflow.report.tables import format_cells
from backflow.report.terminal import build_notes
from backflow.stats.groups import sort_metrics

Block: TypeAlias = str | DataFrame  # a paragraph or a table


def format_text(blocks: Iterable[Block]) -> str:
    lines = (escape_text(item) if isinstance(item, str) else f"\n{item.to_string(index=False)}\n" for item in blocks)
    return "\n".join(lines).replace("\n\n\n", "\n\n").rstrip()


def format_html(blocks: Iterable[Block]) -> str:
    return "\n".join(
        f"<p>{html.escape(block)}</p>" if isinstance(block, str) else block.to_html(index=False, border=0)
        for block in blocks
    )


def build_blocks(
    summary: DataFrame, effects: DataFrame, half_lives: DataFrame, repeat_count: int, noise_floor: float | None
) -> Iterator[Block]:
    metric = sort_metrics(summary["metric"])[0]
    summary, effects, half_lives = (frame[frame["metric"] == metric] for frame in (summary, effects, half_lives))
    repeats = format_count(repeat_count, "repeat")
    yield f"Back-flow in {format_metric(metric)} over {repeats}. The intervals hold for this checkpoint alone."
    estimate = {"95% interval": ("ci_low", "ci_high"), "verdict": "verdict"}
    yield format_cells(Table("", "", summary, {"break": "break", "D1": "d1", "D2": "d2", "Δ": "mean"} | estimate))
    if len(effects):
        columns = {"contrast": "contrast", "effect of": "meaning", "size": "mean"}
        yield format_cells(Table("", "", effects, columns | estimate))
    yield from (f"The optimizer's memory {describe_half_life(curve)}." for curve in half_lives.to_dict("records"))
    if (summary["d1"] == 0).all():
        yield "D1 is 0: A and A′ led to the same predictions, as they do with equal batches or a learning rate of 0."
    if noise_floor:
        yield f"The noise floor, the distance between a branch and its replay, is {format_number(noise_floor)}."
    yield from build_notes(summary)
