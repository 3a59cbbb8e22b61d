"""Figures of the diagnostics: the paper's Figures 4, 6, 7 and 8. Each frame has `label`, `regime` and `break`."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from backflow.report.figures import style
from backflow.report.figures.style import GUIDE_LINE, add_legend, make_panels, wrap_label

BRANCHES = {"A → AB": ("a", "ab"), "A′ → A′B": ("a_prime", "a_prime_b")}


def plot_noncommutation(points: pd.DataFrame) -> Figure:
    hue, by_setup = style.style_setups(points)
    figure, panels = style.make_break_panels(points)
    for panel, _, rows in panels:
        for _, curve in rows.groupby("group", sort=False):
            series_style = by_setup[curve[hue].iloc[0]]
            if hue == "label":
                style.draw_band(panel, curve, "k", series_style)
            else:
                panel.plot(curve["k"], curve["mean"], linewidth=0.7, markersize=2.5, alpha=0.7, **series_style)
        panel.set(xlabel="steps k", ylabel="TV(AB, BA)", xticks=points["k"].unique())
    add_legend(figure, by_setup)
    return figure


def plot_alignment(cosines: pd.DataFrame) -> Figure:
    figure, (panel,) = make_panels(1, height=2.1)
    edges = np.linspace(-1, 1, 42)
    sns.histplot(x=cosines["value"].clip(-1, 1), bins=edges, color=style.COLOURS[0], ax=panel)
    panel.axvline(0, **GUIDE_LINE)
    panel.set(xlabel="cos(B's first gradient, momentum buffer)", ylabel="set-ups × seeds", xlim=(-1.02, 1.02))
    panel.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def plot_cka(pairs: pd.DataFrame) -> Figure:
    hue, by_setup = style.style_setups(pairs)
    figure, panels = style.make_break_panels(pairs, height=2.6)
    for panel, _, rows in panels:
        style.draw_scatter(panel, rows, "before", "after", hue, by_setup)
        panel.set(xlabel="CKA(A, A′)", ylabel="CKA(AB, A′B)")
        panel.ticklabel_format(useOffset=False)
    for panel in figure.axes:
        style.draw_diagonal(panel)
    add_legend(figure, by_setup)
    return figure


def plot_trajectories(coordinates: pd.DataFrame) -> Figure:
    """Plot one seed's PCA coordinates for each group, with one row per set-up and one column per break."""
    labels, breaks = list(coordinates["label"].unique()), list(style.style_breaks(coordinates["break"]))
    by_branch = style.assign_styles(BRANCHES)
    figure, axes = make_panels(len(labels) * len(breaks), columns=len(breaks), height=2.0)
    for row, label in enumerate(labels):
        setup = coordinates[coordinates["label"] == label]
        limit = 1.2 * setup["value"].abs().max() or 1.0
        for panel, name in zip(axes[row * len(breaks) :], breaks, strict=False):
            _draw_paths(panel, setup[setup["break"] == name], by_branch)
            panel.set(xlim=(-limit, limit), ylim=(-limit, limit), box_aspect=1)
            panel.set_title(wrap_label(f"break: {name}", 24) if row == 0 else "")
            panel.set_xlabel("PC 1" if row == len(labels) - 1 else "")
        axes[row * len(breaks)].set_ylabel(wrap_label(label, 22) + "\nPC 2")
    add_legend(figure, by_branch)
    return figure


def _draw_paths(panel: Axes, coordinates: pd.DataFrame, by_branch: dict[str, style.SeriesStyle]) -> None:
    positions = coordinates.pivot(index="point", columns="k", values="value").reindex(columns=[1, 2]).fillna(0.0)
    for branch, (start, end) in BRANCHES.items():
        if start in positions.index and end in positions.index:
            panel.plot(*positions.loc[start], **by_branch[branch])
            arrow = {"arrowstyle": "-|>", "color": by_branch[branch]["color"], "shrinkB": 0}
            panel.annotate("", tuple(positions.loc[end]), tuple(positions.loc[start]), arrowprops=arrow)
