"""Forest plots, with one row per set-up and one point and interval per estimate."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from backflow.report.figures.style import GUIDE_LINE, WIDTH, SeriesStyle, add_legend, wrap_label

UNSIGNED_VERDICTS = ("negligible", "inconclusive", "degenerate", "inflated")


def plot_forest(estimates: pd.DataFrame, hue: str, styles: Mapping[str, SeriesStyle], xlabel: str) -> Figure:
    line_count = max(wrap_label(label).count("\n") + 1 for label in estimates["label"])
    row_height = max(0.1 + 0.085 * len(styles), 0.14 * line_count + 0.08)
    figure = Figure(figsize=(WIDTH, 0.9 + row_height * max(estimates["label"].nunique(), 2)), layout="constrained")
    draw_forest(figure.add_subplot(xlabel=xlabel), estimates, hue, styles)
    add_legend(figure, styles)
    return figure


def draw_forest(axes: Axes, estimates: pd.DataFrame, hue: str, styles: Mapping[str, SeriesStyle]) -> None:
    """Draw the estimates on `axes`. A marker is hollow if its verdict is in `UNSIGNED_VERDICTS`."""
    row_indices = {label: row for row, label in enumerate(estimates["label"].unique())}
    spread = 0.76 if estimates["label"].duplicated().any() else 0  # the vertical range of a row's points
    for index, (name, style) in enumerate(styles.items()):
        points = estimates[estimates[hue] == name]
        y = points["label"].map(row_indices).to_numpy(float) + spread * ((index + 0.5) / len(styles) - 0.5)
        axes.hlines(y, points["ci_low"], points["ci_high"], color=style["color"], linewidth=1.3)
        hollow = points["verdict"].isin(UNSIGNED_VERDICTS).to_numpy()
        for mask, face in ((~hollow, style["color"]), (hollow, "white")):
            axes.plot(points["mean"][mask], y[mask], linestyle="", markersize=4.5, markerfacecolor=face, **style)
    for row in range(1, len(row_indices), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.96", linewidth=0, zorder=0)
    axes.axvline(0, **GUIDE_LINE)
    axes.set_yticks(range(len(row_indices)), [wrap_label(label) for label in row_indices])
    axes.set_ylim(len(row_indices) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=6)
    axes.grid(visible=False, axis="y")
