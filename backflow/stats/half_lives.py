"""The half-life of a memory curve, given only if the curve is one exponential decay. See docs/statistics.md."""

from math import inf, log, nan
from typing import Any

import numpy as np
import pandas as pd

from backflow.stats.curves import CURVE_KEY, summarise_curves

DECAYS, PERSISTS, NO_EFFECT, TOO_FEW = "decays", "did not decay", "no effect at h=0", "too few repeats"
NOT_EXPONENTIAL, SHORT_HORIZON = "not exponential", "horizon too short"
MAX_DEVIATION = 0.15  # from the exponential, as a fraction of the value at h = 0
HORIZON_FACTOR = 2  # the shape is checked over at least this many half-lives, and this many lags


def estimate_half_lives(curve_rows: pd.DataFrame) -> pd.DataFrame:
    """Return each memory curve's `outcome` and its `half_life` in steps, with an interval.

    An infinite half-life or bound lies beyond `horizon`. All three are NaN unless the outcome is DECAYS or PERSISTS.
    """
    points = summarise_curves(curve_rows).query("curve == 'memory'")
    records = [(*key, *_describe_curve(curve.sort_values("h"))) for key, curve in points.groupby(CURVE_KEY)]
    columns = [*CURVE_KEY, "n", "seeds", "horizon", "effect", "outcome", "half_life", "ci_low", "ci_high"]
    return pd.DataFrame(records, columns=columns)


def _describe_curve(curve: pd.DataFrame) -> tuple[Any, ...]:
    start = curve.iloc[0]
    fields = (start["n"], start["seeds"], curve["h"].max(), start["mean"])
    if start["h"] != 0 or np.isnan(start["ci_low"]):
        return *fields, TOO_FEW, nan, nan, nan
    if start["ci_low"] <= 0 <= start["ci_high"]:
        return *fields, NO_EFFECT, nan, nan, nan
    curve = curve.dropna(subset="relative")
    bounds = curve["relative_ci_low"].fillna(-inf), curve["relative_ci_high"].fillna(inf)
    steps, relative, lower, upper = (column.to_numpy() for column in (curve["h"], curve["relative"], *bounds))
    if steps[-1] == 0:  # every later point overflowed
        return *fields, TOO_FEW, nan, nan, nan
    half_life = find_half_life(steps, relative)
    # Only an exponential has the same half-life at every lag. That of an oscillating curve depends on the phase.
    expected = 0.5 ** (steps / half_life) if half_life < inf else min(relative[-1], 1) ** (steps / steps[-1])
    # A lag of many half-lives mostly measures the later dynamics of the weights, so it needs a closer match.
    if np.abs(relative - expected).max() > MAX_DEVIATION * min(1, 2 * half_life / start["lag"]):
        is_excluded = np.maximum(lower - expected, expected - upper).max() > 0
        return *fields, NOT_EXPONENTIAL if is_excluded else TOO_FEW, nan, nan, nan
    if half_life < inf and steps[-1] < HORIZON_FACTOR * max(half_life, start["lag"]):
        return *fields, SHORT_HORIZON, nan, nan, nan
    # The interval's bounds are the steps at which the lower and the upper confidence band fall to 0.5.
    low, high = min(find_half_life(steps, lower), half_life), max(find_half_life(steps, upper), half_life)
    return *fields, DECAYS if half_life < inf else PERSISTS, half_life, low, high


def find_half_life(steps: np.ndarray, relative: np.ndarray) -> float:
    """Return the step at which `relative` first falls to 0.5, interpolated log-linearly (linearly if it reaches 0).

    >>> steps = np.array([0, 1, 2, 4, 8, 16])
    >>> round(find_half_life(steps, 0.9**steps), 2)
    6.58
    """
    below_half = np.flatnonzero(relative <= 0.5)
    if not len(below_half):
        return inf
    index = below_half[0]
    before, after = relative[index - 1], relative[index]
    if before == inf:
        return float(steps[index])
    fraction = log(before / 0.5) / log(before / after) if after > 0 else (before - 0.5) / (before - after)
    return float(steps[index - 1] + fraction * (steps[index] - steps[index - 1]))
