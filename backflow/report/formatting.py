"""Formatting of numbers and lists for every output format."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

UNDEFINED = "–"
METRIC_NAMES = {"tv": "TV", "js": "JS", "hellinger": "Hellinger", "rmse": "per-example RMSE"}


def format_number(value: float, signed: bool = False) -> str:
    """Format `value` with three significant digits, so that a small value is not displayed as 0.

    >>> format_number(0.012345, signed=True), format_number(-3.2e-7)
    ('+0.0123', '−3.20e−07')
    >>> format_number(0.0, signed=True), format_number(float("nan"))
    ('0', '–')
    """
    if pd.isna(value):
        return UNDEFINED
    if value == 0:
        return "0"
    magnitude = "∞" if math.isinf(value) else f"{abs(value):#.3g}".removesuffix(".").replace("-", "−")
    return ("−" if value < 0 else "+" if signed else "") + magnitude


def format_interval(low: float, high: float, signed: bool = True) -> str:
    return UNDEFINED if pd.isna(low) else f"[{format_number(low, signed)}, {format_number(high, signed)}]"


def get_interval_columns(column: str) -> tuple[str, str]:
    prefix = {"mean": "ci", "relative": "relative_ci"}.get(column, column)
    return f"{prefix}_low", f"{prefix}_high"


def format_estimate(row: Mapping[str, Any], column: str = "mean", signed: bool = True) -> str:
    """Format the value in `column`, followed by its interval if it has one.

    >>> format_estimate({"mean": 0.5, "ci_low": -1, "ci_high": 2})
    '+0.500 [−1.00, +2.00]'
    """
    low, high = (row[name] for name in get_interval_columns(column))
    return format_number(row[column], signed) + ("" if pd.isna(low) else f" {format_interval(low, high, signed)}")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[str], limit: int = 4) -> str:
    """Join the first `limit` distinct names, followed by the number of omitted ones.

    >>> format_list("abcde", limit=2)
    'a; b; and 3 more'
    """
    distinct = list(dict.fromkeys(names))
    return "; ".join(distinct[:limit]) + (f"; and {len(distinct) - limit} more" if len(distinct) > limit else "")


def format_metric(metric: str) -> str:
    return METRIC_NAMES.get(metric, metric)


def escape_text(text: str) -> str:
    """Escape newlines and other control characters, so that a terminal does not interpret them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
