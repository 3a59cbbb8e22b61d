"""Figures of the kernel predictors. Each takes one study's rows, and has one panel or row per setting."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from backflow.report.figures.style import GUIDE_LINE, SeriesStyle, add_legend, assign_styles, draw_band, make_panels
from backflow.store.kernel import EMPIRICAL, KERNEL_PREDICTORS

PREDICTOR_STYLES = assign_styles([*KERNEL_PREDICTORS, EMPIRICAL])
RULES = {"bp": "backpropagation", "fa": "feedback alignment"}
RULE_STYLES = assign_styles(RULES.values())


def plot_errors(errors: pd.DataFrame) -> Figure:
    errors = errors[errors["predictor"] != "measured"]
    styles = {name: PREDICTOR_STYLES[name] for name in errors["predictor"]}
    figure, (left, right) = make_panels(2, height=0.6 + 0.45 * errors["setting"].nunique())
    for axes, column in ((left, "bias"), (right, "mae")):
        _draw_intervals(axes, {name: (rows, column) for name, rows in errors.groupby("predictor", sort=False)}, styles)
    left.axvline(0, **GUIDE_LINE)
    # The error of `fixed` is about 100 times that of `curvature`.
    left.set_xscale("symlog", linthresh=10 ** np.ceil(np.log10(np.fmax(errors["mae"].median(), 1e-12)) - 0.5))
    left.set_xlabel("bias of the gap")
    right.set(xscale="log" if (errors["mae"] > 0).any() else "linear", xlabel="mean absolute error", yticklabels=[])
    add_legend(figure, styles)
    return figure


def plot_bias(linear: pd.DataFrame) -> Figure:
    columns = {"BP loss": "bp_bias", "FA loss": "fa_bias", "gap = FA − BP": "bias"}
    figure, (axes,) = make_panels(1, height=0.6 + 0.33 * len(linear))
    _draw_intervals(axes, {name: (linear, column) for name, column in columns.items()}, assign_styles(columns))
    axes.axvline(0, **GUIDE_LINE)
    axes.set_xlabel("linear's prediction − empirical")
    add_legend(figure, assign_styles(columns))
    return figure


def _draw_intervals(
    axes: Axes, series: Mapping[str, tuple[pd.DataFrame, str]], styles: Mapping[str, SeriesStyle]
) -> None:
    for index, (name, (rows, column)) in enumerate(series.items()):
        y = np.arange(len(rows)) + 0.7 * ((index + 0.5) / len(series) - 0.5)
        axes.hlines(y, rows[f"{column}_low"], rows[f"{column}_high"], color=styles[name]["color"], linewidth=1)
        axes.plot(rows[column], y, linestyle="", markersize=4, **styles[name])
    axes.set_yticks(range(len(rows)), rows["setting"])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.yaxis.grid(False)
    for row in range(0, len(rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.96", zorder=0)


def plot_distributions(rows: pd.DataFrame) -> Figure:
    lines: dict[str, SeriesStyle] = {EMPIRICAL: {"color": "0.75", "linewidth": 3.5, "linestyle": "-"}}
    for name, dashes in (("retangent", ":"), ("linear", "--"), ("curvature", "-")):
        lines[name] = {"color": PREDICTOR_STYLES[name]["color"], "linewidth": 1.1, "linestyle": dashes}
    lines["curvature"]["color"] = "black"
    figure, settings = _make_setting_panels(rows, "gap, FA − BP", "fraction of seeds")
    for axes, runs in settings:
        for name, style in lines.items():
            if len(gaps := runs.loc[(runs["predictor"] == name) & ~runs["diverged"], "gap"]):
                axes.ecdf(gaps, **style)
    add_legend(figure, lines)
    return figure


def plot_curvature(points: pd.DataFrame) -> Figure:
    figure, settings = _make_setting_panels(points, "step t", "$\\alpha_t$")
    for axes, curves in settings:
        _draw_rules(axes, curves, "alpha")
        axes.plot([0, curves["step"].max()], [0, curves["linear_alpha"].max()], linestyle="--", **GUIDE_LINE)
    add_legend(figure, RULE_STYLES | {"t/s": {"color": GUIDE_LINE["color"], "linestyle": "--"}})
    return figure


def plot_gains(points: pd.DataFrame) -> Figure:
    figure, settings = _make_setting_panels(points, "step t", "linear − actual gain")
    for axes, curves in settings:
        _draw_rules(axes, curves, "excess_gain")
        axes.axhline(0, **GUIDE_LINE)
    add_legend(figure, RULE_STYLES)
    return figure


def _draw_rules(axes: Axes, curves: pd.DataFrame, column: str) -> None:
    for rule, curve in curves.groupby("rule"):
        draw_band(axes, curve, "step", RULE_STYLES[RULES[rule]], column)
    axes.axvline(curves["window"].iloc[0], linestyle=":", **GUIDE_LINE)


def _make_setting_panels(rows: pd.DataFrame, x: str, y: str) -> tuple[Figure, Iterator[tuple[Axes, pd.DataFrame]]]:
    settings = dict(list(rows.groupby("setting", sort=False)))
    figure, axes = make_panels(len(settings), height=1.8 if len(settings) > 1 else 2.6)
    for index, (panel, setting) in enumerate(zip(axes, settings, strict=True)):
        panel.set(title=setting, xlabel=x, ylabel="" if index % 3 else y)
    return figure, zip(axes, settings.values(), strict=True)
