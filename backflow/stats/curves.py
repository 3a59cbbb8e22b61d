"""Persistence and memory curves with their intervals."""

from typing import Any

import pandas as pd

from backflow.stats.duplicates import drop_duplicate_runs, drop_identical_repeats
from backflow.stats.intervals import Repeats, estimate_by_key, select_finite

CURVE_KEY = ["group", "metric", "lag"]


def summarise_curves(curve_rows: pd.DataFrame) -> pd.DataFrame:
    """Estimate the mean and interval at each point of each curve, from rows in the schema of `CURVES`.

    For a memory curve, `relative` is the ratio of the value to the value at h = 0, with Fieller's interval.
    """
    rows = _drop_identical_curves(drop_duplicate_runs(select_finite(curve_rows)))
    points = estimate_by_key(rows, ["group", "metric", "curve", "lag", "h"]).drop(columns="p")
    memory = rows[rows["curve"] == "memory"]
    repeat_key = [*CURVE_KEY, "run", "seed", "repeat"]
    starts = memory.loc[memory["h"] == 0, [*repeat_key, "value"]].rename(columns={"value": "start"})
    memory = memory.merge(starts, on=repeat_key)
    relative = estimate_by_key(memory, [*CURVE_KEY, "curve", "h"], ("value", "start"), _estimate_relative)
    return points.merge(relative, how="left")


def _drop_identical_curves(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the points of identical repeats, which the distances at h = 0 and h = 1 identify.

    Later points cannot identify them, because training amplifies rounding errors. With a fixed `draw` and a random
    `fresh`, only the distance at h = 0 is identical.
    """
    repeat_key = ["group", "metric", "start_hash", "run", "seed", "repeat"]
    is_persistence = rows["curve"] == "persistence"
    early = rows[is_persistence & (rows["h"] <= 1)].pivot(index=repeat_key, columns="h", values="value")
    early = early.reindex(columns=[0, 1]).set_axis(["start", "next"], axis=1).dropna().reset_index()
    is_start, parts = is_persistence & (rows["h"] == 0), []
    for points, distances in ((rows[is_start], ["start"]), (rows[~is_start], ["start", "next"])):
        distinct = drop_identical_repeats(early.assign(delta=early["start"]), ["group", "metric"], distances)
        duplicates = pd.MultiIndex.from_frame(early.drop(distinct.index)[repeat_key])
        parts.append(points[~pd.MultiIndex.from_frame(points[repeat_key]).isin(duplicates)])
    return pd.concat(parts)


def _estimate_relative(repeats: Repeats) -> dict[str, Any]:
    estimate = repeats.estimate_ratio("value", "start")
    return dict(zip(("relative", "relative_ci_low", "relative_ci_high"), estimate, strict=True))
