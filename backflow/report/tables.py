"""Formatting of a table as CSV, LaTeX and HTML cells. User-provided text is escaped in each."""

import re
from collections.abc import Sequence

import pandas as pd
from pandas.api.types import is_bool_dtype, is_float_dtype, is_numeric_dtype

from backflow.report.formatting import UNDEFINED, escape_text, format_interval, format_number
from backflow.report.page import Table

# Characters that pandas does not escape, and that pdfLaTeX rejects or renders incorrectly.
LATEX_SYMBOLS = str.maketrans(
    {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "·": r"$\cdot$", "×": r"$\times$", "–": "--"}
    | {"Δ": r"$\Delta$", "−": "$-$", "∞": r"$\infty$", "→": r"$\to$", "ε": r"$\varepsilon$"}
    | {"′": "$'$", "β": r"$\beta$", "γ": r"$\gamma$"}
)


def format_csv(frame: pd.DataFrame) -> str:
    """Return CSV in which text that a spreadsheet would evaluate as a formula has a leading apostrophe."""
    frame = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(_escape_formula)
    return frame.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")


def _escape_formula(value: object) -> object:
    return "'" + value if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def format_cells(table: Table) -> pd.DataFrame:
    """Return the text of the displayed columns, under their headings."""
    return pd.DataFrame({heading: _format_column(table.frame, source) for heading, source in table.columns.items()})


def flag_numeric_columns(table: Table) -> list[bool]:
    columns = [table.frame[source if isinstance(source, str) else source[0]] for source in table.columns.values()]
    return [is_numeric_dtype(column) and not is_bool_dtype(column) for column in columns]


def _format_column(frame: pd.DataFrame, source: Sequence[str]) -> list[str]:
    if not isinstance(source, str):
        return [format_interval(low, high, signed=False) for low, high in frame[list(source)].itertuples(index=False)]
    column = frame[source]
    if is_bool_dtype(column):
        return ["yes" if value else "no" for value in column]
    if is_float_dtype(column):
        return [format_number(value) for value in column]
    return [UNDEFINED if pd.isna(value) else escape_text(str(value)) for value in column]


def format_latex(table: Table) -> str:
    """Return a `longtable` with `booktabs` rules."""
    styler = format_cells(table).style.hide(axis="index")
    styler = styler.format(_format_cell, escape="latex").format_index(_format_cell, axis="columns", escape="latex")
    alignment = "".join("r" if is_numeric else "l" for is_numeric in flag_numeric_columns(table))
    return styler.to_latex(column_format=alignment, environment="longtable", hrules=True)


def _format_cell(escaped: str) -> str:
    # The braces prevent LaTeX from parsing a leading [ or * as an argument of the preceding \\.
    return "{" + escaped.translate(LATEX_SYMBOLS) + "}"
