"""Estimates of the paper's diagnostics for each group, from one value per seed."""

import pandas as pd

from backflow.stats.intervals import estimate_by_key, select_finite

SEED_KEY = ["group", "run", "seed", "start_hash"]


def summarise_diagnostics(rows: pd.DataFrame) -> pd.DataFrame:
    """Estimate the mean and interval by group, diagnostic, label and k, from rows in the schema of `DIAGNOSTICS`.

    The result includes `noncommutation_slope`, and `alignment` is the mean of the two branches. PCA coordinates are
    excluded, because each seed has its own axes.
    """
    rows = select_finite(rows)
    measured = rows[rows["diagnostic"].isin(["noncommutation", "cka"])]
    derived = [_fit_slopes(rows[rows["diagnostic"] == "noncommutation"]), average_alignments(rows)]
    per_seed = pd.concat([measured, *(part.assign(label="", k=0) for part in derived)], ignore_index=True)
    return estimate_by_key(per_seed, ["group", "diagnostic", "label", "k"]).drop(columns="p")


def average_alignments(rows: pd.DataFrame) -> pd.DataFrame:
    """Average the two branches' cosines for each group and seed."""
    cosines = select_finite(rows[rows["diagnostic"] == "alignment"])
    return cosines.groupby([*SEED_KEY, "diagnostic"], as_index=False)["value"].mean()


def _fit_slopes(rows: pd.DataFrame) -> pd.DataFrame:
    """Fit each seed's least-squares slope of TV(AB, BA) against k."""
    centred = rows["k"] - rows.groupby(SEED_KEY)["k"].transform("mean")
    sums = rows.assign(xy=centred * rows["value"], xx=centred**2).groupby(SEED_KEY, as_index=False)[["xy", "xx"]].sum()
    sums = sums[sums["xx"] > 0]
    return sums[SEED_KEY].assign(diagnostic="noncommutation_slope", value=sums["xy"] / sums["xx"])
