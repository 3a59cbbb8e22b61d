"""Detection of controls and ablations from the groups' settings, independent of the command that measured them.

Each `find_` function takes `WitnessAnalysis.groups`. It returns the groups of the ablation, each as an `arm` under its
parent's `label`, and the pairs of groups to subtract.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

import pandas as pd

from backflow.stats.labels import GroupSettings, LabelParts, Record, find_overrides
from backflow.store.filesystem import hash_json
from backflow.store.shards import PRETRAIN_STEP_KEYS

EFFECT, RESAMPLED, IDENTICAL = "A against A′", "A drawn again", "A with the same draws"
MOMENTUM, NO_MOMENTUM = "with momentum", "momentum 0"
VERSUS_RESET = f"{NO_MOMENTUM} − a reset with momentum"


class Setup(NamedTuple):
    settings: Record
    first_group: Record
    groups: dict[str, Record]  # by break


class Ablation(NamedTuple):
    arms: list[Record]
    pairs: list[Record]

    def add_arms(self, label: str, setups: dict[str, Setup], contrasts: list[tuple[str, str]]) -> None:
        for arm, setup in setups.items():
            self.arms.extend(group | {"label": label, "arm": arm} for group in setup.groups.values())
        for arm, baseline in contrasts:
            for name, group in setups[arm].groups.items():
                self.add_pair(label, f"{arm} − {baseline}", group, setups[baseline].groups.get(name))

    def add_pair(self, label: str, contrast: str, group: Record | None, baseline: Record | None) -> None:
        if group and baseline:
            names = {"label": label, "contrast": contrast, "group_other": baseline["group"]}
            self.pairs.append(names | {key: group[key] for key in ("group", "break", "experiment")})


def is_control(settings: Record) -> bool:
    """Return whether A′ equals A, including its random draws, so that Δ must be exactly 0."""
    name = settings.get("regime.aug_a")
    shares_draws = settings.get("augment.shared_crop") and (settings.get("augment.shared_look") or name == "weak")
    return name == settings.get("regime.aug_a_prime") and bool(name == "none" or shares_draws)


def hash_excluding(settings: Record, *prefixes: str) -> str:
    """Hash `settings` without the keys that start with one of `prefixes`."""
    return hash_json({key: value for key, value in settings.items() if not key.startswith(prefixes)})


def build_full_label(group: Record, parts: LabelParts | None = None) -> str:
    """Join the model, the regime and `parts`, which defaults to the group's `label_parts`."""
    texts = [text for _, text in (group["label_parts"] if parts is None else parts)]
    return " · ".join(dict.fromkeys([group["model"], group["regime"], *texts]))


def _index_setups(groups: pd.DataFrame, settings: GroupSettings) -> tuple[dict[str, Setup], list[Setup]]:
    """Return the jobs' set-ups by the hash of their settings, and the possible parents: all except the controls."""
    setups: dict[str, Setup] = {}
    for group in groups[groups["regime"] != ""].to_dict("records"):
        values = settings[group["group"]]
        setups.setdefault(hash_json(values), Setup(values, group, {})).groups[group["break"]] = group
    return setups, [setup for setup in setups.values() if not setup.first_group["control"]]


def find_placebo(groups: pd.DataFrame, settings: GroupSettings) -> Ablation:
    (setups, parents), ablation = _index_setups(groups, settings), Ablation([], [])
    for parent in parents:
        resampled = parent.settings | {"regime.aug_a_prime": parent.settings.get("regime.aug_a")}
        identical = resampled | {"augment.shared_crop": True, "augment.shared_look": True}
        hashes = {RESAMPLED: hash_json(resampled), IDENTICAL: hash_json(identical)}
        arms = {arm: setups[key] for arm, key in hashes.items() if key in setups}
        if arms and resampled != parent.settings:
            contrasts = [(EFFECT, RESAMPLED)] if RESAMPLED in arms else []
            ablation.add_arms(build_full_label(parent.first_group), {EFFECT: parent, **arms}, contrasts)
    return ablation


def find_no_momentum(groups: pd.DataFrame, settings: GroupSettings) -> Ablation:
    """Pair each set-up at momentum 0 with one parent: the one with the fewest overrides, then the highest momentum."""

    def get_rank(setup: Setup) -> tuple[int, float]:
        return len(find_overrides(setup.first_group["variant"], setup.settings)), -setup.settings["regime.momentum"]

    (setups, parents), ablation = _index_setups(groups, settings), Ablation([], [])
    for parent in sorted((setup for setup in parents if setup.settings.get("regime.momentum")), key=get_rank):
        if ablated := setups.pop(hash_json(parent.settings | {"regime.momentum": 0}), None):
            label = build_full_label(parent.first_group)
            ablation.add_arms(label, {MOMENTUM: parent, NO_MOMENTUM: ablated}, [(MOMENTUM, NO_MOMENTUM)])
            ablation.add_pair(label, VERSUS_RESET, ablated.groups.get("none"), parent.groups.get("reset"))
    return ablation


def find_stages(groups: pd.DataFrame, settings: GroupSettings) -> Ablation:
    """Find set-ups that differ only in `stage.epochs`, and pair each stage with the previous one."""
    (_, parents), ablation = _index_setups(groups, settings), Ablation([], [])
    families = defaultdict[str, dict[int, Setup]](dict)
    untrained: dict[str, Setup] = {}
    for setup in parents:
        if epochs := setup.settings.get("stage.epochs"):
            families[hash_excluding(setup.settings, "stage.epochs")][epochs] = setup
        elif epochs == 0:
            untrained[hash_excluding(setup.settings, "stage.epochs", *PRETRAIN_STEP_KEYS)] = setup
    for family in families.values():
        last = family[max(family)]
        # An untrained base has none of PRETRAIN_STEP_KEYS, so it belongs to the family of each of their values.
        if initial := untrained.get(hash_excluding(last.settings, "stage.epochs", *PRETRAIN_STEP_KEYS)):
            family[0] = initial
        if len(family) > 1:
            arms = {f"{epochs} epoch{'s' * (epochs != 1)}": family[epochs] for epochs in sorted(family)}
            parts = [part for part in last.first_group["label_parts"] if part[0] not in ("stage", "stage.epochs")]
            contrasts = [(later, earlier) for earlier, later in itertools.pairwise(arms)]
            ablation.add_arms(build_full_label(last.first_group, parts), arms, contrasts)
    return ablation
