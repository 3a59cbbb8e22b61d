"""Counts and means across groups. Most functions take the output of `add_design` for one metric."""

import numpy as np
import pandas as pd

from backflow.stats.ablations import is_control
from backflow.stats.groups import sort_metrics
from backflow.stats.intervals import ALPHA, Mean
from backflow.stats.labels import GroupSettings, Record, find_overrides, sort_breaks

FACTORS = ("regime.momentum", "regime.overlap", "regime.k")  # the dose–response factors
INTERVAL_PREFIXES = {"seeds": "", "pooled": "pooled_"}  # the column prefix of each kind of interval


class MissingData(Exception):
    """The data are insufficient for an analysis. The message names the required data."""


def add_design(summary: pd.DataFrame, settings: GroupSettings) -> pd.DataFrame:
    """Add the columns that describe each group's role in the experimental design.

    Set-ups are averaged or regressed together only if their `cohort` is equal, which separates an ablation from its
    parent. `regime_label` is the regime with its overrides, and `block` identifies the data set and model.
    """
    records = [_describe_design(group, settings[group["group"]]) for group in summary.to_dict("records")]
    return pd.concat([summary.reset_index(drop=True), pd.DataFrame(records)], axis=1)


def _describe_design(group: Record, settings: Record) -> Record:
    overrides = find_overrides(group["variant"], settings)
    regime_overrides = {key: text for key, text in overrides.items() if key.startswith("regime.")}
    other_overrides = [text for key, text in overrides.items() if key not in regime_overrides]
    block_overrides = [text for key, text in regime_overrides.items() if key not in FACTORS]
    return {
        "control": is_control(settings),
        "cohort": " · ".join(filter(None, [group["stage"], group["optimizer"], *other_overrides])),
        "regime_label": " · ".join([group["regime"], *regime_overrides.values()]),
        "regime_modified": bool(regime_overrides),
        "block": (group["dataset"], settings.get("data", ""), group["model"], *block_overrides),
        **{key: settings.get(key) for key in (*FACTORS, "regime.aug_b")},
    }


def count_intervals(groups: pd.DataFrame, prefix: str = "") -> pd.DataFrame:
    """Count the intervals that lie above 0, lie below 0 or contain 0, for each break and excluding controls."""
    groups = groups[~groups["control"] & groups[f"{prefix}ci_low"].notna()]
    above, below = groups[f"{prefix}ci_low"] > 0, groups[f"{prefix}ci_high"] < 0
    sides = pd.DataFrame({"above": above, "below": below, "spanning": ~above & ~below})
    return sides.groupby(groups["break"]).sum().loc[sort_breaks(groups["break"])].reset_index()


def find_sign_flips(groups: pd.DataFrame) -> pd.DataFrame:
    """Compare the sign of each set-up's mean under each break with the sign of its mean without a break."""
    values = ["setup", "mean", "p", "q"]
    pairs = groups[groups["break"] != "none"].merge(
        groups.loc[groups["break"] == "none", values], on="setup", suffixes=("", "_none")
    )
    if pairs.empty:
        raise MissingData("a set-up measured both without a break and with one")
    flips = np.sign(pairs["mean"]) * np.sign(pairs["mean_none"]) < 0
    return pairs[["group", "setup", "label", "dataset", "regime", "break", "mean_none", "mean"]].assign(
        flips=flips,
        flips_surely=flips & (pairs["q"] <= ALPHA) & (pairs["q_none"] <= ALPHA),
        both_significant=(pairs["p"] <= ALPHA) & (pairs["p_none"] <= ALPHA),
    )


def average_regimes(groups: pd.DataFrame) -> pd.DataFrame:
    """Average the set-ups' means for each cohort, regime and break, with a t interval over the set-ups."""
    groups = groups[groups["regime"] != ""]
    if groups.empty:
        raise MissingData("results of jobs, which have regimes")
    key = ["cohort", "regime_label", "break"]
    records = [
        dict(zip(key, names, strict=True)) | {"setups": len(means)} | Mean.from_values(means.to_numpy()).to_columns()
        for names, means in groups.groupby(key, sort=False)["mean"]
    ]
    return pd.DataFrame(records).drop(columns="p")


def summarise_controls(groups: pd.DataFrame) -> pd.DataFrame:
    """Summarise the negative controls' means for each break, as in the paper's Table 5."""
    controls = groups[groups["control"]]
    if controls.empty:
        raise MissingData("a negative control (regime=negative)")
    table = controls.groupby("break")["mean"].agg(["mean", "median", "count"])
    return table.loc[sort_breaks(controls["break"])].reset_index()


def get_interval_signs(groups: pd.DataFrame, prefix: str = "") -> pd.DataFrame:
    """Return ±1 if the interval excludes 0, otherwise 0, for each group and metric, as in the paper's Table 3."""
    tested = groups[groups[f"{prefix}ci_low"].notna()]
    signs = tested.assign(sign=(tested[f"{prefix}ci_low"] > 0).astype(int) - (tested[f"{prefix}ci_high"] < 0))
    table = signs.pivot(index="group", columns="metric", values="sign")
    return table.reindex(index=tested["group"].unique(), columns=sort_metrics(tested["metric"]))


def count_agreement(signs: pd.DataFrame) -> pd.Series:
    """Compute the paper's Table 4 from `get_interval_signs`, over the groups that have every metric."""
    signs = signs.dropna()
    if signs.shape[1] < 2 or signs.empty:
        raise MissingData("groups with intervals for two metrics or more")
    significant = signs != 0
    first, *others = significant.columns
    any_other = significant[others].any(axis=1)
    counts = {
        "every metric measured": pd.Series(True, significant.index),
        **{f"{metric} significant": significant[metric] for metric in significant},
        **{f"{first} and {metric} significant": significant[first] & significant[metric] for metric in others},
        "every metric significant": significant.all(axis=1),
        f"only {first} significant": significant[first] & ~any_other,
        f"another significant, but not {first}": ~significant[first] & any_other,
        "no metric significant": ~significant.any(axis=1),
        "significant with opposite signs": (signs.max(axis=1) > 0) & (signs.min(axis=1) < 0),
    }
    return pd.Series({name: int(cases.sum()) for name, cases in counts.items()})
