"""The data model of a report. Each kind of result builds a `Part`, and `write_report` writes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from rich.console import Console


@dataclass(frozen=True)
class Plot:
    """A figure, written to `figures/<name>.png` and `.pdf`. It is drawn on demand, so only one is in memory."""

    name: str
    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Table:
    """A table, written to `summary/<name>.csv` with all its columns at full precision.

    `columns` maps headings to the columns that the page shows; a pair of columns is shown as an interval. If it is
    empty, only the file is written.
    """

    name: str
    caption: str
    frame: pd.DataFrame
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    filters: Sequence[str] = ()  # headings whose values are offered as a filter
    latex: bool = False  # also write what the page shows to `summary/<name>.tex`
    collapsed: bool = False  # initially hidden on the page


@dataclass
class Section:
    title: str
    sentences: list[str] = field(default_factory=list)
    figures: list[Plot] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    answer: list[str] = field(default_factory=list)  # conclusions for the top of the page and the terminal

    def add_plot(self, name: str, caption: str, draw: Callable[..., Figure], *arguments: Any) -> None:
        self.figures.append(Plot(name, caption, partial(draw, *arguments)))


@dataclass
class Part:
    """The report's content for one kind of result. All text is plain, and the template escapes it."""

    problems: list[str] = field(default_factory=list)  # files that could not be used; the command then fails
    cautions: list[str] = field(default_factory=list)  # warnings about missing, failed or unreliable results
    answer: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    printouts: list[Callable[[Console], None]] = field(default_factory=list)  # each prints results to the terminal

    @property
    def findings(self) -> list[str]:
        return [sentence for section in self.sections for sentence in section.answer]

    @classmethod
    def from_parts(cls, parts: Sequence["Part"]) -> "Part":
        return cls(*([item for part in parts for item in getattr(part, entry.name)] for entry in fields(cls)))
