"""The factor by which a break increases the size of B's steps. See docs/statistics.md."""

import numpy as np
import pandas as pd

# Between the factors of whole-state breaks and of diverging single-moment breaks in `benchmarks.step_inflation`.
MAX_INFLATION = 100
REPEAT_KEY = ["setup", "run", "seed", "repeat", "start_hash"]


def estimate_inflation(rows: pd.DataFrame) -> pd.Series:
    """Return, by group, the root mean square over repeats of `update_ratio` divided by its value under `none`.

    If `none` lacks a repeat, the divisor is its median, or 1 if it has no `update_ratio`. The root mean square is
    sensitive to a few very large steps, as the mean of Δ is. Groups without an `update_ratio` are omitted.
    """
    repeats = rows.loc[rows["status"] == "ok"].reindex(columns=["group", "break", *REPEAT_KEY, "update_ratio"])
    repeats = repeats[np.isfinite(repeats["update_ratio"].astype(float))].drop_duplicates(["group", *REPEAT_KEY])
    baseline = repeats[repeats["break"] == "none"].drop_duplicates(REPEAT_KEY)
    paired = repeats.merge(baseline[[*REPEAT_KEY, "update_ratio"]], "left", REPEAT_KEY, suffixes=("", "_none"))
    medians = paired["setup"].map(baseline.groupby("setup")["update_ratio"].median()).astype(float)
    factors = paired["update_ratio"] / paired["update_ratio_none"].fillna(medians).fillna(1)
    return np.sqrt((factors.astype(float) ** 2).groupby(paired["group"]).mean())
