"""Figures with steps on the x axis: the memory and persistence curves, and Δ during training."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from backflow.report.figures import style
from backflow.report.figures.style import GUIDE_LINE, SeriesStyle, add_legend, draw_band, format_axis_label, make_panels


def plot_memory(points: pd.DataFrame) -> Figure:
    """Plot one line per `label`: the measured curve and, if it has an effect at h = 0, the relative curve."""
    by_label = style.assign_styles(points["label"])
    with_effect = points[points["has_effect"]]
    figure, axes = make_panels(2 if len(with_effect) else 1, height=2.8)
    draw_memory(axes[0], points, by_label)
    if len(with_effect):
        for label, curve in with_effect.groupby("label"):
            draw_band(axes[1], curve, "h", by_label[label], "relative")
        axes[1].axhline(0.5, linestyle="--", **GUIDE_LINE)
        low, high = axes[1].get_ylim()
        axes[1].set(ylabel="relative to h = 0", ylim=(max(min(low, 0), -1), min(max(high, 1.05), 3)))
        _set_step_axis(axes[1], with_effect["h"], "steps h before the break")
    add_legend(figure, by_label)
    return figure


def draw_memory(axes: Axes, points: pd.DataFrame, by_label: Mapping[str, SeriesStyle]) -> None:
    for (label, _), curve in points.groupby(["label", "lag"]):
        draw_band(axes, curve, "h", by_label[label])
    axes.axhline(0, **GUIDE_LINE)
    axes.set_ylabel(format_axis_label(points, "none − mean"))
    _set_step_axis(axes, points["h"], "steps h before the break")


def plot_persistence(points: pd.DataFrame, by_break: Mapping[str, SeriesStyle]) -> Figure:
    setups = points.groupby("label", sort=False)
    figure, axes = make_panels(len(setups), height=2.3)
    for panel, (label, curves) in zip(axes, setups, strict=True):
        draw_persistence(panel, curves, by_break)
        panel.set_title(style.wrap_label(label, 28))
    add_legend(figure, by_break, "break")
    return figure


def draw_persistence(axes: Axes, points: pd.DataFrame, by_break: Mapping[str, SeriesStyle]) -> None:
    for (_, name), curve in points.groupby(["group", "break"]):
        draw_band(axes, curve, "h", by_break[name])
    axes.set_ylabel(format_axis_label(points, "distance"))
    axes.update_datalim([(0, 0)])  # include 0, so that the axis does not exaggerate a small decrease
    axes.autoscale_view()
    _set_step_axis(axes, points["h"], "steps h after B")


def _set_step_axis(axes: Axes, steps: pd.Series, label: str) -> None:
    """Make the x axis logarithmic above 1, because the measured steps are powers of 2."""
    ticks = sorted(steps.unique())
    ticks = ticks[:: 1 + len(ticks) // 9]
    axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlim=(-0.3, 1.25 * max(steps.max(), 1)), xlabel=label)


def plot_training(groups: pd.DataFrame, by_break: Mapping[str, SeriesStyle]) -> Figure:
    """Plot one panel per `series`."""
    by_series = groups.groupby("series", sort=False)
    figure, axes = make_panels(len(by_series), columns=2, height=2.6)
    for panel, (series, steps) in zip(axes, by_series, strict=True):
        for name, points in steps.groupby("break"):
            draw_band(panel, points, "step", by_break[name])
        panel.axhline(0, **GUIDE_LINE)
        panel.locator_params(axis="x", integer=True)
        panel.set(title=style.wrap_label(series), xlabel="training step", ylabel=format_axis_label(groups))
    add_legend(figure, by_break, "break")
    return figure
