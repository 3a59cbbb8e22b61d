"""The style of all figures. They are sized for print, and series differ in marker as well as in colour."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from backflow.report.formatting import escape_text, format_metric, get_interval_columns
from backflow.stats.labels import STANDARD_BREAKS, sort_breaks

WIDTH = 7.0  # inches
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888")  # Okabe–Ito palette
MARKERS = "os^DvPX<>"
GUIDE_LINE: dict[str, Any] = {"color": "0.35", "linewidth": 0.8, "zorder": 1}

SeriesStyle = dict[str, Any]  # a colour and a marker


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply the report's rcParams within the context, and restore the user's on exit."""
    settings = sns.axes_style("whitegrid") | sns.plotting_context("paper", font_scale=0.95)
    settings |= {"grid.color": "0.92", "font.family": "DejaVu Sans", "pdf.fonttype": 42, "savefig.bbox": None}
    settings |= {"text.usetex": False, "text.parse_math": True, "axes.formatter.limits": (-3, 5)}
    with mpl.rc_context(settings):
        yield


def wrap_label(text: str, width: int = 44) -> str:
    """Wrap user-provided text, and escape dollar signs so that matplotlib does not parse mathtext."""
    return textwrap.fill(escape_text(text), width, break_on_hyphens=False).replace("$", r"\$")


def format_axis_label(frame: pd.DataFrame, quantity: str = "Δ") -> str:
    return wrap_label(f"{quantity} ({format_metric(frame['metric'].iloc[0])})", 80)


def assign_styles(names: Iterable[str]) -> dict[str, SeriesStyle]:
    return {
        name: {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}
        for index, name in enumerate(dict.fromkeys(names))
    }


def style_breaks(breaks: Sequence[str]) -> dict[str, SeriesStyle]:
    """Assign styles to `breaks`. Each standard break has the same style in every figure."""
    present = sort_breaks(breaks)
    styles = assign_styles([*STANDARD_BREAKS, *present])
    return {name: styles[name] for name in present}


def style_setups(frame: pd.DataFrame) -> tuple[str, dict[str, SeriesStyle]]:
    """Return the column to colour by (`label`, or `regime` if there are too many labels) and each value's style."""
    column = "label" if frame["label"].nunique() <= len(COLOURS) else "regime"
    return column, assign_styles(frame[column])


def make_panels(count: int, columns: int = 3, height: float = 2.5, share: bool = False) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH if columns > 1 else 5.0, rows * height + 0.5), layout="constrained")
    axes: list[Axes] = []
    for index in range(count):
        first = axes[0] if share and axes else None
        axes.append(figure.add_subplot(rows, columns, index + 1, sharex=first, sharey=first))
        axes[-1].xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure, axes


def make_break_panels(frame: pd.DataFrame, **options: Any) -> tuple[Figure, list[tuple[Axes, str, pd.DataFrame]]]:
    """Create a titled panel for each break, with shared axes. Return the figure and each (panel, break, rows)."""
    breaks = sort_breaks(frame["break"])
    figure, axes = make_panels(len(breaks), share=True, **options)
    for panel, name in zip(axes, breaks, strict=True):
        panel.set_title(wrap_label(f"break: {name}", 28))
    return figure, [(panel, name, frame[frame["break"] == name]) for panel, name in zip(axes, breaks, strict=True)]


def add_legend(figure: Figure, styles: Mapping[str, SeriesStyle], title: str | None = None) -> None:
    """Add a legend below the figure, and increase the figure's height to fit it."""
    labels = [wrap_label(name, 60) or "library results" for name in styles]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, min(len(labels), int(figure.get_figwidth() / (0.6 + 0.07 * longest))))
    handles = [Line2D([], [], **{"linestyle": "", **series_style}) for series_style in styles.values()]
    placeholders = ["."] * len(labels)  # replaced below, because matplotlib hides labels that start with an underscore
    legend = figure.legend(handles, placeholders, loc="outside lower center", ncols=columns, title=title, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.18 * (math.ceil(lines / columns) + bool(title)))


def draw_scatter(axes: Axes, frame: pd.DataFrame, x: str, y: str, hue: str, styles: Mapping[str, SeriesStyle]) -> None:
    palette = {name: series_style["color"] for name, series_style in styles.items()}
    markers = {name: series_style["marker"] for name, series_style in styles.items()}
    sns.scatterplot(frame, x=x, y=y, hue=hue, style=hue, palette=palette, markers=markers, legend=False, s=34, ax=axes)


def draw_diagonal(axes: Axes) -> None:
    """Set the same limits on both axes, and draw y = x."""
    limits = (*axes.get_xlim(), *axes.get_ylim())
    axes.set(xlim=(min(limits), max(limits)), ylim=(min(limits), max(limits)))
    axes.axline((min(limits), min(limits)), slope=1, linestyle="--", **GUIDE_LINE)


def draw_band(axes: Axes, points: pd.DataFrame, x: str, series_style: SeriesStyle, y: str = "mean") -> None:
    """Draw the estimates in the column `y` as a line, and their intervals as a band."""
    points = points.sort_values(x)
    x_values = points[x].to_numpy(float)
    axes.plot(x_values, points[y], markersize=4, **series_style)
    low, high = (points[column] for column in get_interval_columns(y))
    axes.fill_between(x_values, low, high, color=series_style["color"], alpha=0.15, linewidth=0)
    axes.vlines(x_values, low, high, color=series_style["color"], alpha=0.45, linewidth=0.8)
