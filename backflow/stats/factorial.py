"""Main effects and interactions in a balanced factorial sweep of momentum × overlap × k.

Each effect is a weighted sum of the cells. It is computed within each seed and repeat that all cells have, so it is
paired, and its interval is over the seeds.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from backflow.stats.ablations import hash_excluding
from backflow.stats.associations import compute_amplification
from backflow.stats.cross_group import FACTORS
from backflow.stats.groups import select_valid
from backflow.stats.intervals import add_verdicts, estimate_series
from backflow.stats.labels import GroupSettings, format_setting
from backflow.stats.paired import HISTORY

DELTA = "Δ"
SLOPES = ("β, for a unit of amplification", "γ, for a unit of overlap")


def find_grids(groups: pd.DataFrame, settings: GroupSettings) -> Iterator[pd.DataFrame]:
    """Yield each complete grid of two or three factors among the groups of `add_design` without a break."""
    cells = groups[(groups["break"] == "none") & ~groups["control"]].dropna(subset=list(FACTORS))
    for _, family in cells.groupby([hash_excluding(settings[group], *FACTORS) for group in cells["group"]], sort=False):
        if len(_list_varied(grid := _drop_incomplete_levels(family))) > 1:
            yield grid.sort_values(list(FACTORS))


def _list_varied(cells: pd.DataFrame) -> list[str]:
    return [factor for factor in FACTORS if cells[factor].nunique() > 1]


def _drop_incomplete_levels(cells: pd.DataFrame) -> pd.DataFrame:
    """Drop the sparsest level until no cell is missing, so that missing or extra jobs do not unbalance the grid."""
    while len(cells) < math.prod(cells[factor].nunique() for factor in FACTORS):
        coverage = {
            (factor, level): cell_count * cells[factor].nunique()
            for factor in _list_varied(cells)
            for level, cell_count in cells[factor].value_counts().sort_index().items()
        }
        factor, level = min(coverage, key=coverage.__getitem__)
        cells = cells[cells[factor] != level]
    return cells


def name_main_effects(grid: pd.DataFrame) -> dict[str, str]:
    """Return the display name of each varied factor's main effect, such as "k 1 → 6"."""
    ranges = {
        factor: grid[factor].astype(float).agg(["min", "max"]).map(format_setting) for factor in _list_varied(grid)
    }
    return {factor: f"{factor.removeprefix('regime.')} {low} → {high}" for factor, (low, high) in ranges.items()}


def _compute_weights(grid: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the cell weights of the main effects (highest − lowest level), the interactions and the two slopes."""
    signs, weights = {}, {}
    for factor, name in name_main_effects(grid).items():
        levels = grid[factor].to_numpy(float)
        signs[factor.removeprefix("regime.")] = sign = (levels == levels.max()).astype(float) - (levels == levels.min())
        weights[name] = 2 * sign / np.count_nonzero(sign)
    for first, second in itertools.combinations(signs, 2):
        sign = signs[first] * signs[second]
        weights[f"{first} × {second}"] = 4 * sign / np.count_nonzero(sign)
    design = np.column_stack([compute_amplification(grid), grid["regime.overlap"].to_numpy(float), np.ones(len(grid))])
    if np.linalg.matrix_rank(design) == design.shape[1]:
        weights |= zip(SLOPES, np.linalg.pinv(design), strict=False)
    return weights


def _pivot_deltas(rows: pd.DataFrame, grid: pd.DataFrame) -> pd.DataFrame:
    """Return Δ with one row per seed and repeat, and one column per group of the grid's set-ups."""
    rows = select_valid(rows[rows["setup"].isin(grid["setup"]) & (rows["metric"] == grid["metric"].iloc[0])])
    return rows.pivot(index=["start_hash", "seed", "repeat"], columns="group", values="delta")


def average_cells(rows: pd.DataFrame, grid: pd.DataFrame) -> pd.DataFrame:
    """Average each cell over the repeats that all cells have, so that the cells share their sampling noise."""
    common = _pivot_deltas(rows, grid)[grid["group"]].dropna()
    means = estimate_series({(group,): deltas for group, deltas in common.items()}, ["group"])
    return grid[["group", "metric", *FACTORS]].merge(means.drop(columns="p"))


def estimate_effects(rows: pd.DataFrame, groups: pd.DataFrame, grid: pd.DataFrame) -> pd.DataFrame:
    """Estimate the grid's effects on Δ without a break and, if every cell has the break `mean`, on none − mean."""
    deltas = _pivot_deltas(rows, grid)
    mean_groups = groups[groups["break"] == "mean"].set_index("setup")["group"].reindex(grid["setup"]).fillna("")
    no_break = deltas[grid["group"]].to_numpy()
    outcomes = {DELTA: no_break, HISTORY: no_break - deltas.reindex(columns=mean_groups).to_numpy()}
    values: dict[tuple[str, ...], pd.Series] = {}
    for outcome, cells in outcomes.items():
        complete = ~np.isnan(cells).any(axis=1)
        for name, weights in _compute_weights(grid).items():
            values[outcome, name] = pd.Series(cells[complete] @ weights, deltas.index[complete])
    return add_verdicts(estimate_series(values, ["outcome", "effect"]), ["outcome"])
