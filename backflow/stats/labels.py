"""Unique display labels for groups, built from their names and settings."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

SETUP_NAMES = ("dataset", "model", "regime", "stage", "optimizer")
IDENTITY_COLUMNS = ("group", "setup", "experiment", *SETUP_NAMES, "variant", "step", "break")
STANDARD_BREAKS = ("none", "reset", "mean", "swap")

Record = dict[str, Any]  # one row of a data frame, or one group's settings
GroupSettings = Mapping[str, Record]  # by group id
LabelParts = list[tuple[str, str]]  # (column or setting, display text)


def format_override(key: str, value: Any) -> str:
    """Format a setting as a job writes it in the `variant` column."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"


def is_unclipped(settings: Record) -> bool:
    """Return whether the base was trained with `stage.clip=null`, which the settings omit."""
    return bool(settings.get("stage.epochs")) and "stage.clip" not in settings


def find_overrides(variant: str, settings: Record) -> dict[str, str]:
    """Return the display text, by key, of each of `settings` that the user overrode.

    Only `variant` records which settings those are, so each setting is formatted and looked up in it. No key or value
    is read from `variant`. Text that matches no setting, such as a checkpoint's path, is kept whole under "variant".
    An unclipped base always counts as an override, because a `variant` from before `stage.clip` existed omits it.

    >>> find_overrides("clip=2, stage.checkpoint=a, k=9.pt", {"clip": 2.0, "k": 3, "stage.checkpoint": "0f3a"})
    {'clip': 'clip=2', 'variant': 'stage.checkpoint=a, k=9.pt'}
    """
    overrides, remainder = {}, f", {variant}, "
    if is_unclipped(settings):  # always last, whether or not `variant` lists it
        override = format_override("stage.clip", None)
        remainder = remainder.replace(f", {override}, ", ", ", 1)
        return find_overrides(remainder[2:-2], settings | {"stage.clip": None}) | {"stage.clip": override}
    candidates = {key: format_override(key, value) for key, value in settings.items()}
    for key in sorted(candidates, key=lambda key: -len(candidates[key])):  # a long value can contain a short override
        if (delimited := f", {candidates[key]}, ") in remainder:
            overrides[key], remainder = candidates[key], remainder.replace(delimited, ", ", 1)
    if unmatched := remainder[2:-2]:
        overrides["variant"] = unmatched
    return dict(sorted(overrides.items(), key=lambda item: f", {variant}, ".find(f", {item[1]}, ")))


def format_setting(value: Any) -> str:
    """Format a setting's value for display. None represents a key that is omitted because it has its default value."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "unset" if value is None else str(value)


def sort_breaks(breaks: Sequence[str]) -> list[str]:
    present = set(breaks)
    return [name for name in STANDARD_BREAKS if name in present] + sorted(present.difference(STANDARD_BREAKS))


def join_label(parts: Iterable[tuple[str, str]]) -> str:
    return " · ".join(text for _, text in parts)


def label_groups(rows: pd.DataFrame, settings: GroupSettings | None = None) -> pd.DataFrame:
    """Return each group's names, `label` and `label_parts`, in display order. Each (label, break) pair is unique."""
    groups = rows.drop_duplicates("group")[list(IDENTITY_COLUMNS)].astype({"step": "Int64"}).to_dict("records")
    breaks = sort_breaks([group["break"] for group in groups])
    groups.sort(key=lambda group: (breaks.index(group["break"]), group["group"]))
    setups = {group["setup"]: group for group in reversed(groups)}
    parts = _build_label_parts(setups, settings or {})
    name_counts = Counter((group["setup"], group["break"]) for group in groups)
    for group in groups:
        group |= {"label": join_label(parts[group["setup"]]), "label_parts": parts[group["setup"]]}
        if name_counts[group["setup"], group["break"]] > 1:
            group["break"] += f" ({group['group'][-6:]})"
    groups.sort(key=lambda group: _get_sort_key(setups[group["setup"]]))
    return pd.DataFrame(groups, columns=[*IDENTITY_COLUMNS, "label", "label_parts"]).astype({"step": "Int64"})


def _get_sort_key(setup: Record) -> tuple[Any, ...]:
    return *(setup[name] for name in SETUP_NAMES), setup["variant"], setup["step"] or 0, setup["setup"]


def _build_label_parts(setups: dict[str, Record], settings: GroupSettings) -> dict[str, LabelParts]:
    """Omit the parts that all set-ups share. To duplicate labels, append the settings that differ, and then the id."""
    values = {setup: settings.get(group["group"], {}) for setup, group in setups.items()}
    parts = {setup: _list_parts(group, values[setup]) for setup, group in setups.items()}
    shared = set.intersection(*map(set, parts.values())) if parts else set()
    if any(map(shared.issuperset, parts.values())):  # a label would be empty, as for an ablation's parent
        shared = {part for part in shared if part[0] not in ("model", "regime")}
    parts = {setup: [part for part in parts[setup] if part not in shared] for setup in setups}
    for duplicates in _find_duplicate_labels(parts):
        for key in sorted({key for setup in duplicates for key in values[setup]}):
            if len({format_setting(values[setup].get(key)) for setup in duplicates}) > 1:
                for setup in duplicates:
                    parts[setup].append((key, f"{key}={format_setting(values[setup].get(key))}"))
    for duplicates in _find_duplicate_labels(parts):
        for setup in duplicates:
            parts[setup].append(("setup", setup))
    return parts


def _list_parts(setup: Record, settings: Record) -> LabelParts:
    parts = [(name, setup[name]) for name in SETUP_NAMES if setup[name]]
    parts += find_overrides(setup["variant"], settings).items()
    return parts if setup["step"] is None else [*parts, ("step", f"step {setup['step']}")]


def _find_duplicate_labels(parts: dict[str, LabelParts]) -> list[list[str]]:
    setups_by_label = defaultdict(list)
    for setup in parts:
        setups_by_label[join_label(parts[setup])].append(setup)
    return [setups for setups in setups_by_label.values() if len(setups) > 1]
