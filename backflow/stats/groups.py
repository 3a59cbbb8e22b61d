"""One estimate and verdict for each group and metric, from rows of Δ. See docs/statistics.md."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from backflow.errors import BackflowError
from backflow.stats import intervals
from backflow.stats.duplicates import drop_duplicate_runs, drop_identical_repeats
from backflow.stats.intervals import ALPHA, Mean, Repeats, compute_q_values, compute_tost_p, estimate_by_key
from backflow.stats.labels import IDENTITY_COLUMNS, GroupSettings, label_groups
from backflow.stats.step_size import MAX_INFLATION, estimate_inflation

MARGIN = 0.01  # relative to D1
POOLED_MARGIN = 1e-3  # absolute, as in the paper
GROUP_KEY = ["group", "metric"]
COLUMNS = (
    *(*IDENTITY_COLUMNS, "label", "metric", "n", "seeds", "d1", "d2", "mean", "ci_low", "ci_high", "p", "q", "verdict"),
    *("ratio", "ratio_ci_low", "ratio_ci_high", "tost_p", "all_zero", "seed_share", "repeat_sd"),
    *("pooled_mean", "pooled_ci_low", "pooled_ci_high", "pooled_p", "pooled_q", "pooled_tost_p"),
    *("retried", "failed", "base_accuracy", "chance_seeds", "degenerate_seeds"),
    *("pooled_sd", "identical", "family", "step_inflation", "underfit_seeds"),
)


def summarise(
    rows: pd.DataFrame,
    margin: float = MARGIN,
    settings: GroupSettings | None = None,
    families: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Return the frame of groups.csv for rows in the schema of `SHARDS`. `settings` affects only the labels.

    `families` maps group ids to families of tests. Its default is the mapping that `backflow.load` attaches to `rows`.
    """
    if not 0 < margin < 1:
        raise BackflowError(f"margin={margin}: must be above 0 and below 1")
    families = rows.attrs.get("families", {}) if families is None else families
    distinct = drop_identical_repeats(valid := select_valid(rows), GROUP_KEY, ["d1", "d2"])
    estimates = estimate_by_key(distinct, GROUP_KEY, ("d1", "d2", "delta"), partial(_estimate_group, margin=margin))
    valid_counts = valid.groupby(GROUP_KEY, as_index=False).size()
    estimates["identical"] = estimates.merge(valid_counts, how="left")["size"] - estimates["n"]
    summary = join_estimates(label_groups(rows, settings).merge(_summarise_quality(rows), on="group"), estimates)
    summary["identical"] = summary["identical"].fillna(0).astype(int)
    names = summary[["group", "experiment"]].itertuples(index=False)
    summary["family"] = [experiment or families.get(group, "") for group, experiment in names]
    family = ["family", "metric"]
    summary = summary.assign(
        q=compute_q_values(summary, "p", family), pooled_q=compute_q_values(summary, "pooled_p", family)
    )
    summary["step_inflation"] = summary["group"].map(estimate_inflation(rows)).astype(float)
    degenerate, inflation = summary["degenerate_seeds"] > 0, summary["step_inflation"]
    summary["verdict"] = assign_verdicts(summary, degenerate, "amplifies", "attenuates", inflation)
    return summary[list(COLUMNS)]


def select_valid(rows: pd.DataFrame) -> pd.DataFrame:
    """Select the rows that the statistics use."""
    columns = [*GROUP_KEY, "run", "seed", "repeat", "start_hash", "d1", "d2", "delta"]
    return drop_duplicate_runs(rows.loc[_get_status(rows) == "ok", columns])


def _get_status(rows: pd.DataFrame) -> pd.Series:
    """Return `status`, with "failed" for a non-finite Δ: a user's metric can be undefined after stable training."""
    return rows["status"].where(np.isfinite(rows["delta"]), "failed")


def sort_metrics(metrics: Sequence[str]) -> list[str]:
    """Return the distinct metrics: TV or RMSE first, then the others by name."""
    return sorted(set(metrics), key=lambda metric: (metric != "tv", metric != "rmse", metric))


def estimate_delta(repeats: Repeats, margin: float) -> dict[str, Any]:
    """Estimate the mean of `delta`, and test whether it lies within ± `margin` × `d1`."""
    return repeats.estimate_mean("delta") | {
        "tost_p": compute_tost_p(repeats.get_unit_values("delta"), margin * repeats.get_unit_values("d1")),
        "all_zero": not repeats.values["delta"].any(),
    }


def join_estimates(keys: pd.DataFrame, estimates: pd.DataFrame) -> pd.DataFrame:
    """Left-join the results of `estimate_delta` to `keys`. A key without a valid repeat gets n = 0."""
    joined = keys.merge(estimates, how="left").fillna({"n": 0, "seeds": 0, "all_zero": False})
    return joined.astype({"n": int, "seeds": int, "all_zero": bool})


def assign_verdicts(
    estimates: pd.DataFrame, degenerate: pd.Series, above: str, below: str, step_inflation: pd.Series | float = 1
) -> np.ndarray:
    significant = estimates["q"] <= ALPHA
    cases = {
        "degenerate": degenerate,
        "inflated": ~estimates["all_zero"].astype(bool) & (step_inflation > MAX_INFLATION),
        "negligible": estimates["all_zero"] | (estimates["tost_p"] <= ALPHA),
        above: significant & (estimates["mean"] > 0),
        below: significant & (estimates["mean"] < 0),
    }
    return np.select([case.to_numpy(bool) for case in cases.values()], list(cases), "inconclusive")


def _estimate_group(repeats: Repeats, margin: float) -> dict[str, Any]:
    d1, d2, delta = repeats.get_unit_values("d1"), repeats.get_unit_values("d2"), repeats.values["delta"]
    ratio, low, high = intervals.estimate_ratio(d2, d1)
    pooled = Mean.from_values(delta)
    pooled_low, pooled_high = intervals.compute_bootstrap_interval(delta)
    return estimate_delta(repeats, margin) | {
        "d1": Mean.from_values(d1).value,
        "d2": Mean.from_values(d2).value,
        "ratio": ratio,
        "ratio_ci_low": np.maximum(low, 0.0),  # distances are never negative
        "ratio_ci_high": high,
        "seed_share": repeats.compute_intraclass_correlation("delta"),
        "repeat_sd": np.sqrt(repeats.compute_within_variance("delta")),
        "pooled_mean": pooled.value,
        "pooled_sd": pooled.standard_error * np.sqrt(len(delta)),
        "pooled_ci_low": pooled_low,
        "pooled_ci_high": pooled_high,
        "pooled_p": pooled.p,
        "pooled_tost_p": compute_tost_p(delta, POOLED_MARGIN),
    }


def _summarise_quality(rows: pd.DataFrame) -> pd.DataFrame:
    """Count the excluded repeats and the low-quality base models of each group and metric."""
    flags = {status: _get_status(rows) == status for status in ("retried", "failed")}
    flags |= {quality: rows["base_quality"] == quality for quality in ("underfit", "chance", "degenerate")}
    columns = rows[[*GROUP_KEY, "start_hash", "base_accuracy"]].assign(**flags)
    counts = estimate_by_key(columns, GROUP_KEY, [*flags, "base_accuracy"], _count_flags)
    order = sort_metrics(counts["metric"])
    return counts.sort_values("metric", key=lambda metrics: metrics.map(order.index))


def _count_flags(repeats: Repeats) -> dict[str, Any]:
    flagged = {name: repeats.checkpoint[values > 0] for name, values in repeats.values.items()}
    return {
        "retried": len(flagged["retried"]),
        "failed": len(flagged["failed"]),
        "underfit_seeds": len(set(flagged["underfit"])),
        "chance_seeds": len(set(flagged["chance"])),
        "degenerate_seeds": len(set(flagged["degenerate"])),
        "base_accuracy": Mean.from_values(repeats.get_unit_values("base_accuracy")).value,
    }
