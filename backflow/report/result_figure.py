"""The figure of a single measurement, for `Result.plot`."""

import pandas as pd
from matplotlib.figure import Figure

from backflow.errors import BackflowError
from backflow.report.figures import style
from backflow.report.figures.curves import draw_memory, draw_persistence
from backflow.report.figures.forest import draw_forest
from backflow.stats.curves import summarise_curves
from backflow.stats.groups import MARGIN, sort_metrics, summarise


def plot_result(rows: pd.DataFrame, curve_rows: pd.DataFrame | None = None, margin: float = MARGIN) -> Figure:
    """Plot one set-up's Δ and interval under each break and, if they were measured, its two curves.

    `rows` and `curve_rows` are in the schemas of `SHARDS` and `CURVES`. The metric is TV if it is stored.
    """
    if rows["setup"].nunique() != 1:
        raise BackflowError(f"rows: expected one set-up, found {rows['setup'].nunique()}.")
    groups = summarise(rows[rows["metric"] == sort_metrics(rows["metric"])[0]], margin)
    curves = {}
    if curve_rows is not None and len(curve_rows):
        points = summarise_curves(curve_rows).merge(groups[["group", "metric", "break"]])
        curves = dict(list(points.assign(label="memory").groupby("curve")))
    by_break = style.style_breaks(groups["break"])
    with style.apply_style():
        figure, axes = style.make_panels(1 + len(curves))
        draw_forest(axes[0], groups.assign(label=groups["break"]), "break", by_break)
        axes[0].set(title="Back-flow, by break", xlabel=style.format_axis_label(groups))
        if "persistence" in curves:
            draw_persistence(axes[1], curves["persistence"], by_break)
            axes[1].set_title("Persistence")
        if "memory" in curves:
            draw_memory(axes[-1], curves["memory"], {"memory": {"color": "black", "marker": "o"}})
            axes[-1].set_title("The optimizer's memory")
        if curves:
            figure.set_figwidth(3.2 * len(axes))
        units = "repeats: they hold for this checkpoint alone" if groups["seeds"].max() <= 1 else "checkpoints"
        figure.supxlabel(f"95% intervals over {units}", fontsize="small")
        figure.draw_without_rendering()  # ticks are created lazily, so create them while the style applies
    return figure
