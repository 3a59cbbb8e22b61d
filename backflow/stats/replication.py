"""Agreement of the measured groups with the published ones, and their statistical power. See docs/statistics.md."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.stats.power import TTestPower

from backflow.stats.associations import MIN_POINTS
from backflow.stats.intervals import ALPHA, Mean
from backflow.stats.paired import RESET

POWER = 0.8
PUBLISHED_SEEDS = 5
ROUNDING = 5e-7  # the largest rounding error in Table 6
VERDICTS = ("agrees", "undecided", "disagrees")


def add_agreement(matched: pd.DataFrame) -> pd.DataFrame:
    """Add the difference from the paper, its verdict and the power to the output of `join_published`."""
    columns = ["difference", "difference_low", "difference_high", "agreement", "detectable", "repeats_for_power"]
    assessed = pd.DataFrame([_assess_agreement(group) for group in matched.to_dict("records")], matched.index, columns)
    return pd.concat([matched, assessed], axis=1)


def _assess_agreement(group: dict[str, Any]) -> dict[str, Any]:
    seeds, published = group["seeds"], group["published_mean"]
    difference = group["mean"] - published
    if seeds < 2 or group["verdict"] == "degenerate":  # no valid estimate of the variance between seeds
        return {"difference": difference, "agreement": "undecided"}
    quantile = Mean(0, 1, seeds - 1).half_width
    error = (group["ci_high"] - group["mean"]) / quantile
    # The variance of one seed's mean is between + within / repeats. With one repeat per seed, `within` is 0.
    within, repeats = np.nan_to_num(group["repeat_sd"]) ** 2, group["n"] / seeds
    between = max(0.0, error**2 * seeds - within / repeats)
    # The paper's interval omits the variance between its seeds, so the measured variance is used instead.
    pooled = group["published_sd"] / np.sqrt(group["published_n"])
    half_width = quantile * np.sqrt(error**2 + pooled**2 + between / PUBLISHED_SEEDS) + ROUNDING
    same_sign = min(published * group["ci_low"], published * group["ci_high"]) > 0 or group["all_zero"]
    variance_budget = (published / _compute_detectable_effect(seeds)) ** 2 - between
    return {
        "difference": difference,
        "difference_low": difference - half_width,
        "difference_high": difference + half_width,
        "agreement": "disagrees" if abs(difference) > half_width else "agrees" if same_sign else "undecided",
        # `error` is not used: with few seeds, it is often smaller than the variance within seeds implies.
        "detectable": _compute_detectable_effect(seeds) * np.sqrt(between + within / repeats),
        "repeats_for_power": max(1, np.ceil(within / variance_budget)) if variance_budget > 0 else np.inf,
    }


@cache
def _compute_detectable_effect(seeds: int) -> float:
    """Return the mean, in standard deviations, that a t test over `seeds` values detects with probability `POWER`."""
    return float(np.squeeze(TTestPower().solve_power(nobs=seeds, alpha=ALPHA, power=POWER)))


def compute_concordance(matched: pd.DataFrame) -> pd.DataFrame:
    """Compare measured with published means by break. `matched` must exclude controls and duplicate groups."""
    records = [
        {
            "break": name,
            "groups": len(groups),
            "same_sign": int((groups["mean"] * groups["published_mean"] > 0).sum()),
            **{verdict: int((groups["agreement"] == verdict).sum()) for verdict in VERDICTS},
            "spearman": groups["mean"].corr(groups["published_mean"], "spearman", min_periods=MIN_POINTS),
        }
        for name, groups in matched.groupby("break")
    ]
    return pd.DataFrame(records)


def compare_reset_effects(effects: pd.DataFrame, matched: pd.DataFrame) -> pd.DataFrame:
    """Add the difference of the paper's two means to the measured, paired `none − reset`."""
    published = matched.set_index("group")["published_mean"].to_dict()
    measured = effects[(effects["contrast"] == RESET) & (effects["metric"] == "tv")]
    no_break, reset = (measured[column].map(published).astype(float) for column in ("group", "group_other"))
    return measured.assign(published_mean=no_break - reset).dropna(subset="published_mean")
