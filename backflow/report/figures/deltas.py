"""Figures of the groups' mean Δ: the paper's Figures 1, 2, 5 and 9, and measured against published values."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from backflow.report.figures import style
from backflow.report.figures.style import GUIDE_LINE, add_legend, format_axis_label, make_panels, wrap_label
from backflow.report.formatting import format_number

DIAGNOSTIC_LABELS = {"noncommutation_slope": "slope of TV(AB, BA) in k", "alignment": "cos(B's gradient, momentum)"}


def plot_distribution(groups: pd.DataFrame) -> Figure:
    by_break = style.style_breaks(groups["break"])
    figure, panels = style.make_break_panels(groups, height=2.1)
    limit = groups["mean"].abs().max() or 1.0
    edges = np.linspace(-1.05 * limit, 1.05 * limit, 22)  # an odd number of bins, so that one is centred on 0
    for panel, name, rows in panels:
        sns.histplot(rows, x="mean", bins=edges, color=by_break[name]["color"], ax=panel)
        panel.axvline(0, **GUIDE_LINE)
        panel.set(xlabel=format_axis_label(groups, "mean Δ"), ylabel="set-ups")
        panel.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def plot_break_vs_none(flips: pd.DataFrame) -> Figure:
    hue, by_setup = style.style_setups(flips)
    figure, panels = style.make_break_panels(flips, columns=2, height=3.1)
    for panel, name, rows in panels:
        panel.axhline(0, **GUIDE_LINE)
        panel.axvline(0, **GUIDE_LINE)
        style.draw_scatter(panel, rows, "mean_none", "mean", hue, by_setup)
        panel.set(title="", xlabel="mean Δ without a break", ylabel=wrap_label(f"mean Δ under {name}"))
    for panel in figure.axes:
        style.draw_diagonal(panel)
    add_legend(figure, by_setup)
    return figure


def plot_correlations(points: pd.DataFrame, results: pd.DataFrame) -> Figure:
    hue, by_setup = style.style_setups(points)
    figure, axes = make_panels(len(results), height=2.9)
    for panel, result in zip(axes, results.to_dict("records"), strict=True):
        x = result["diagnostic"]
        sns.regplot(points, x=x, y="mean", ci=None, scatter=False, line_kws=GUIDE_LINE, ax=panel)
        style.draw_scatter(panel, points, x, "mean", hue, by_setup)
        title = f"r = {result['pearson']:.2f} (p = {format_number(result['pearson_p'])}), n = {result['n']}"
        panel.set(title=title, xlabel=DIAGNOSTIC_LABELS[x], ylabel=format_axis_label(points, "mean Δ"))
    add_legend(figure, by_setup)
    return figure


def plot_dose_response(points: pd.DataFrame, beta: float | None) -> Figure:
    """Plot Δ against amplification and, if `beta` is given, the fitted line through the points' centroid."""
    overlaps = points.sort_values("overlap").assign(hue=lambda frame: frame["overlap"].map("{:g}".format))
    by_overlap = style.assign_styles(overlaps["hue"])
    figure, (panel,) = make_panels(1, height=2.9)
    style.draw_scatter(panel, overlaps, "amplification", "mean", "hue", by_overlap)
    panel.axhline(0, **GUIDE_LINE)
    if beta is not None:
        x = points["amplification"].sort_values()
        panel.plot(x, points["mean"].mean() + beta * (x - x.mean()), color="black")
    panel.set(xlabel=r"amplification, $(1-\mu^k)/(1-\mu)$", ylabel=format_axis_label(points, "mean Δ"))
    add_legend(figure, by_overlap, "overlap")
    return figure


def plot_published(matched: pd.DataFrame) -> Figure:
    by_break = style.style_breaks(matched["break"])
    figure, (panel,) = make_panels(1, height=3.8)
    for (name, modified), points in matched.groupby(["break", matched["differs_count"] > 0]):
        series_style, x = by_break[name], points["published_mean"]
        panel.vlines(x, points["ci_low"], points["ci_high"], color=series_style["color"], linewidth=0.7)
        panel.plot(
            x,
            points["mean"],
            linestyle="",
            markerfacecolor="white" if modified else series_style["color"],
            **series_style,
        )
    style.draw_diagonal(panel)
    panel.set(xlabel="published Δ (TV)", ylabel="measured Δ (TV)")
    add_legend(figure, by_break, "break")
    return figure
