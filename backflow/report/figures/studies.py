"""Figures of the ablations and the studies."""

from typing import get_args

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from backflow.report.figures import style
from backflow.report.figures.forest import UNSIGNED_VERDICTS, draw_forest, plot_forest
from backflow.report.figures.style import GUIDE_LINE, WIDTH, add_legend, make_panels, wrap_label
from backflow.stats.labels import format_setting, sort_breaks
from backflow.stats.studies import WITHOUT_MOMENTUM
from backflow.store.studies import LINEAR_PREDICTORS
from backflow.vision.settings import Augmentation


def plot_arms(frame: pd.DataFrame) -> Figure:
    """Plot one panel per set-up, with one row per arm and, below a dotted line, one per difference."""
    setups, by_break = list(frame.groupby("label", sort=False)), style.style_breaks(frame["break"])
    heights = [0.55 + rows["arm"].nunique() * max(0.3, 0.1 + 0.085 * len(by_break)) for _, rows in setups]
    figure = Figure(figsize=(WIDTH, 0.5 + sum(heights)), layout="constrained")
    axes = figure.subplots(len(setups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (label, rows) in zip(axes, setups, strict=True):
        draw_forest(panel, rows.assign(label=rows["arm"]), "break", by_break)
        panel.axhline(rows.loc[~rows["is_difference"], "arm"].nunique() - 0.5, **GUIDE_LINE, linestyle=":")
        panel.set_title(wrap_label(label, 70))
    axes[-1].set_xlabel(style.format_axis_label(frame))
    add_legend(figure, by_break, "break")
    return figure


def plot_dose_grid(grid: pd.DataFrame) -> Figure:
    """Plot Δ against momentum, with evenly spaced levels so that 0.9 and 0.99 do not overlap."""
    momenta, by_k = sorted(set(grid["regime.momentum"])), list(grid.groupby("regime.k"))
    overlaps = grid["regime.overlap"].astype(float).map(format_setting)
    by_overlap = style.assign_styles(overlaps)
    figure, axes = make_panels(len(by_k), share=True)
    for panel, (k, cells) in zip(axes, by_k, strict=True):
        for index, (name, series_style) in enumerate(by_overlap.items()):
            line = cells[overlaps[cells.index] == name]
            x = line["regime.momentum"].map(momenta.index) + 0.08 * (index - (len(by_overlap) - 1) / 2)
            style.draw_band(panel, line.assign(x=x), "x", series_style)
        panel.axhline(0, **GUIDE_LINE)
        panel.set_xticks(range(len(momenta)), [format_setting(float(momentum)) for momentum in momenta])
        panel.set(title=f"k = {int(k)}", xlabel="momentum")
    axes[0].set_ylabel(style.format_axis_label(grid))
    add_legend(figure, by_overlap, "overlap")
    return figure


def plot_dose_effects(effects: pd.DataFrame, xlabel: str) -> Figure:
    labelled = effects.assign(label=effects["effect"], outcome="on " + effects["outcome"])
    return plot_forest(labelled, "outcome", style.assign_styles(labelled["outcome"]), xlabel)


def _sort_augmentations(*names: pd.Series) -> list[str]:
    present = set(pd.concat(names))
    return [name for name in get_args(Augmentation) if name in present]


def _draw_heatmap(axes: Axes, cells: pd.DataFrame, rows: list, columns: list, limit: float, digits: int = 2) -> None:
    """Draw the estimate at each `row` and `column`. A value of size `limit` has `digits` significant digits."""
    decimals = int(np.clip(digits - 1 - np.floor(np.log10(limit)), 1, 6))
    text = cells["mean"].map(f"{{:+.{decimals}f}}".format).str.replace("-", "−")
    cells = cells.assign(text=text + np.where(cells["verdict"].isin(UNSIGNED_VERDICTS), "", "*"))
    table = cells.set_index(["row", "column"])
    values, annotations = (table[name].unstack().reindex(index=rows, columns=columns) for name in ("mean", "text"))
    colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit, "cbar": False}
    sns.heatmap(values, annot=annotations, fmt="", annot_kws={"fontsize": 6.5}, linewidths=0.5, ax=axes, **colours)
    for annotation, value in zip(axes.texts, values.stack().dropna(), strict=True):
        annotation.set_color(
            "white" if abs(value) > 0.65 * limit else "black"
        )  # seaborn's default is white on light cells
    axes.set(xlabel="", ylabel="")
    axes.grid(visible=False)
    axes.tick_params(labelrotation=0, pad=0)


def plot_two_time_map(cells: pd.DataFrame, metric: str) -> Figure:
    """Plot the lower triangle of the symmetric map, for each break and second instrument."""
    firsts, seconds = _sort_augmentations(cells["first"], cells["other"]), _sort_augmentations(cells["second"])
    first, other = cells["first"], cells["other"]
    is_lower = first.map(firsts.index) > other.map(firsts.index)
    cells = cells.assign(row=first.where(is_lower, other), column=other.where(is_lower, first))
    breaks, limit = sort_breaks(cells["condition"]), cells["mean"].abs().max() or 1.0
    figure = Figure(figsize=(min(WIDTH, 1.6 + 1.6 * len(seconds)), 0.3 + 1.6 * len(breaks)), layout="constrained")
    axes = figure.subplots(len(breaks), len(seconds), squeeze=False)
    for name, line in zip(breaks, axes, strict=True):
        for second, panel in zip(seconds, line, strict=True):
            shown = cells[(cells["condition"] == name) & (cells["second"] == second)]
            if len(shown):
                _draw_heatmap(panel, shown, firsts[1:], firsts[:-1], limit)
                mesh = panel.collections[0]
            panel.set_title(f"then {second}")
            panel.tick_params(labelleft=panel is line[0])
        line[0].set_ylabel(wrap_label(f"break: {name}", 20))
    figure.colorbar(mesh, ax=axes, label=wrap_label(f"Δ ({metric})"), pad=0.02, aspect=12 * len(breaks))
    return figure


def plot_residuals(fits: pd.DataFrame, metric: str) -> Figure:
    runs = fits["run"].where(fits["run"] == WITHOUT_MOMENTUM, "break: " + fits["run"])
    xlabel = wrap_label(f"residual on the held-out half of the probe ({metric})", 80)
    return plot_forest(fits.assign(label=runs, verdict=""), "fit", style.assign_styles(fits["fit"]), xlabel)


def plot_linearised(rows: pd.DataFrame, errors: pd.DataFrame, metric: str) -> Figure:
    breaks, by_predictor = sort_breaks(errors["condition"]), style.assign_styles(LINEAR_PREDICTORS)
    figure, axes = make_panels(2 * len(breaks), columns=2, height=3.0)
    for name, points, ratios in zip(breaks, axes[::2], axes[1::2], strict=True):
        scale = rows["scale"].max()
        shown = rows[(rows["condition"] == name) & (rows["scale"] == scale)]
        style.draw_scatter(points, shown, "delta", "predicted", "predictor", by_predictor)
        style.draw_diagonal(points)
        points.set(xlabel=wrap_label(f"measured Δ ({metric})"), ylabel="predicted Δ")
        points.set_title(wrap_label(f"break: {name}, scale {scale:g}"))
        for predictor, line in errors[errors["condition"] == name].groupby("predictor"):
            style.draw_band(ratios, line.replace([np.inf, -np.inf], np.nan), "scale", by_predictor[predictor], "ratio")
        ratios.axhline(1, linestyle="--", **GUIDE_LINE)
        ratios.set(xscale="log", xlabel="scale of the branches' difference", ylabel="predicted Δ / measured Δ")
        ratios.set_title(wrap_label(f"break: {name}"))
    add_legend(figure, by_predictor)
    return figure


def plot_flows(cells: pd.DataFrame, metric: str) -> Figure:
    stages, figure = (
        _sort_augmentations(cells["stage"], cells["next"]),
        Figure(figsize=(4.0, 2.8), layout="constrained"),
    )
    axes, limit = figure.add_subplot(), cells["mean"].abs().max() or 1
    _draw_heatmap(axes, cells.assign(row=cells["stage"], column=cells["next"]), stages, stages, limit, digits=3)
    axes.set(xlabel="next stage", ylabel="stage")
    figure.colorbar(axes.collections[0], label=wrap_label(f"Δ ({metric})"))
    return figure


def plot_accuracies(means: pd.DataFrame, contrasts: pd.DataFrame) -> Figure:
    by_break = style.style_breaks(means["condition"])
    between_orders = contrasts["within"].isin(by_break)
    contrasts = contrasts.assign(
        label=contrasts["contrast"].where(between_orders, contrasts["contrast"] + ", " + contrasts["within"]),
        condition=contrasts["within"].where(between_orders, "between breaks"),
    )
    styles = by_break | ({} if between_orders.all() else {"between breaks": {"color": "0.3", "marker": "D"}})
    heights = [0.6 + 0.36 * frame.nunique() for frame in (means["order"], contrasts["label"])]
    figure = Figure(figsize=(WIDTH, sum(heights)), layout="constrained")
    top, bottom = figure.subplots(2, height_ratios=heights)
    draw_forest(top, means.assign(label=means["order"], verdict=""), "condition", by_break)
    extremes = means[["mean", "ci_low", "ci_high"]].stack().dropna()
    top.set(xlabel="held-out accuracy, %", xlim=(extremes.min() - 0.3, extremes.max() + 0.3))
    draw_forest(bottom, contrasts, "condition", styles)
    bottom.set_xlabel("difference, in percentage points")
    add_legend(figure, styles)
    return figure
