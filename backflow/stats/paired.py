"""Differences between groups, paired on the seeds and repeats that both have."""

import itertools
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd

from backflow.errors import BackflowError
from backflow.stats.duplicates import drop_identical_repeats
from backflow.stats.groups import MARGIN, assign_verdicts, estimate_delta, join_estimates, select_valid
from backflow.stats.intervals import compute_q_values, estimate_by_key
from backflow.stats.labels import GroupSettings, Record, find_overrides, format_setting
from backflow.store.library_groups import DEPENDENT_PREFIXES
from backflow.store.shards import PRETRAIN_STEP_KEYS

PAIRING_KEY = ["metric", "run", "seed", "repeat"]
ESTIMATE_COLUMNS = ["metric", "n", "seeds", "mean", "ci_low", "ci_high", "p", "q", "tost_p", "verdict"]
# none − reset = (none − mean) + (mean − reset)
HISTORY, STEPS, RESET = "none − mean", "mean − reset", "none − reset"
MEANINGS = {HISTORY: "lost history", STEPS: "changed steps", RESET: "lost history and changed steps"}


def estimate_break_effects(rows: pd.DataFrame, summary: pd.DataFrame, margin: float = MARGIN) -> pd.DataFrame:
    """Estimate each set-up's Δ without a break minus its Δ under each break, and `mean` minus `reset`."""
    groups = summary.drop_duplicates("group")[["group", "setup", "label", "experiment", "break"]]
    pairs = groups.merge(groups[["group", "setup", "break"]], on="setup", suffixes=("", "_other"))
    pairs["contrast"] = pairs["break"] + " − " + pairs["break_other"]
    pairs = pairs[((pairs["break"] == "none") & (pairs["break_other"] != "none")) | (pairs["contrast"] == STEPS)]
    effects = estimate_differences(rows, summary, pairs, [*PAIRING_KEY, "start_hash"], margin)
    effects["meaning"] = effects["contrast"].map(MEANINGS).fillna("")
    effects["meaning"] = effects["meaning"].mask(effects["verdict"] == "inflated", "inflated steps")
    return effects[["group", "group_other", "setup", "label", "experiment", "contrast", "meaning", *ESTIMATE_COLUMNS]]


def compare_groups(
    rows: pd.DataFrame, summary: pd.DataFrame, settings: GroupSettings, key: str, margin: float = MARGIN
) -> pd.DataFrame:
    """Estimate differences between groups with the same break whose settings differ only in `key` or its subkeys.

    The group with fewer overrides, such as an ablation's parent, is subtracted from the other.
    """
    groups = summary.drop_duplicates("group").to_dict("records")
    all_keys = sorted({name for group in groups for name in settings[group["group"]]})
    varied = [name for name in all_keys if _matches_key(name, key)]
    if not varied:
        raise BackflowError(
            f"compare={key}: no group has this setting. Expected dataset, model, regime, stage, optimizer or one of "
            f"{', '.join(all_keys)}. Breaks are always compared."
        )
    siblings, step_keys = defaultdict(list), [name for name in PRETRAIN_STEP_KEYS if name not in varied]
    dependent = DEPENDENT_PREFIXES.get(key.partition(".")[0], ())
    fixed_keys = [name for name in all_keys if name not in (*varied, *step_keys) and not name.startswith(dependent)]
    for group in sorted(groups, key=lambda group: len(find_overrides(group["variant"], settings[group["group"]]))):
        other_values = [format_setting(settings[group["group"]].get(name)) for name in fixed_keys]
        siblings[group["break"], *other_values].append(group)
    records = [
        group | {"group_other": other["group"], "label_other": other["label"]}
        for family in siblings.values()
        for other, group in itertools.combinations(family, 2)
        if _format_change(varied, settings[group["group"]], settings[other["group"]])
        and _has_same_training(step_keys, settings[group["group"]], settings[other["group"]])
    ]
    names = ["group", "group_other", "label", "label_other", "experiment", "break"]
    pairs = pd.DataFrame(records, columns=names, dtype=str).assign(contrast=key)
    pairs["change"] = [_format_change(varied, settings[row["group"]], settings[row["group_other"]]) for row in records]
    return estimate_differences(rows, summary, pairs, PAIRING_KEY, margin)[[*names, "change", *ESTIMATE_COLUMNS]]


def _matches_key(name: str, key: str) -> bool:
    alias = {"data": "dataset", "name": "model"}.get(name)  # the column names of these two settings
    return key in (name, alias) or name.startswith(key + ".")


def _has_same_training(keys: list[str], first: Record, second: Record) -> bool:
    """An untrained base has none of `keys`, and matches any value."""
    is_untrained = not (first.get("stage.epochs") and second.get("stage.epochs"))
    return is_untrained or all(first.get(key) == second.get(key) for key in keys)


def _format_change(keys: list[str], settings: Record, baseline: Record) -> str:
    values = {key: (format_setting(baseline.get(key)), format_setting(settings.get(key))) for key in keys}
    return ", ".join(f"{key}: {before} → {after}" for key, (before, after) in values.items() if before != after)


def estimate_differences(
    rows: pd.DataFrame, summary: pd.DataFrame, pairs: pd.DataFrame, paired_on: list[str], margin: float
) -> pd.DataFrame:
    """Estimate Δ of each pair's `group` minus Δ of its `group_other`, for every metric that both have."""
    pair_key = ["group", "group_other"]
    minuends = select_valid(rows)
    subtrahends = minuends.rename(columns=lambda name: name if name in paired_on else f"{name}_other")
    joined = pairs[pair_key].merge(minuends, on="group").merge(subtrahends, on=["group_other", *paired_on])
    joined["delta"] -= joined["delta_other"]
    if "start_hash" not in paired_on:
        joined["start_hash"] += joined["start_hash_other"]
    joined = drop_identical_repeats(joined, [*pair_key, "metric"], ["d1", "d2", "d1_other", "d2_other"])
    joined = joined.assign(d1=np.minimum(joined["d1"], joined["d1_other"]))
    estimates = estimate_by_key(joined, [*pair_key, "metric"], ("d1", "delta"), partial(estimate_delta, margin=margin))

    bases = summary[["group", "metric", "family", "degenerate_seeds", "step_inflation"]]
    result = pairs.merge(bases, on="group")
    result = result.merge(bases.add_suffix("_other").rename(columns={"metric_other": "metric"}))
    result = join_estimates(result, estimates)
    # Both families are in the key, so that a later group never adds a pair to an earlier family.
    result["q"] = compute_q_values(result, "p", ["family", "family_other", "metric", "contrast"])
    degenerate = result["degenerate_seeds"] + result["degenerate_seeds_other"] > 0
    inflation = np.fmax(result["step_inflation"], result["step_inflation_other"])
    return result.assign(verdict=assign_verdicts(result, degenerate, "positive", "negative", inflation))
