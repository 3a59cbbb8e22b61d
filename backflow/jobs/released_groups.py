"""Warnings about rows from release 0.1.0, whose ids did not cover the modules that a `_target_` imports."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from backflow.store.shards import PRETRAIN_STEP_KEYS, SHARDS, Group


def describe_released_rows(group: Group, out: Path) -> Iterator[str]:
    settings = {key: value for key, value in group.settings.items() if key not in PRETRAIN_STEP_KEYS}
    current = {"settings": settings, "break_settings": group.break_settings}
    released = {name: _drop_suffixes(values) for name, values in current.items()}
    is_new = released != current and not SHARDS.find_file(out, group.id)
    if is_new and (path := SHARDS.find_file(out, group.model_copy(update=released).id)):
        yield (
            f"{path} has an id that does not cover the modules that its _target_ imports, so it cannot be checked "
            f"against them. It stays readable and gets no new rows. This command measures the new group {group.id}."
        )
    if any("+" in definition for definition in group.metrics.values()) and (shard := SHARDS.read_group(group.id, out)):
        for name, definition in group.metrics.items():
            if "+" in definition and shard.metadata["metrics"].get(name) == definition.partition("+")[0]:
                yield (
                    f"{shard.path} was stored without a hash of the modules that metric={name} imports. New rows are "
                    "added on the assumption that those are unchanged. If you have edited them, rename the metric."
                )


def _drop_suffixes(settings: dict[str, Any]) -> dict[str, Any]:
    keys = settings.keys() & {"source", "model.source", "optimizer.source"}
    return settings | {key: settings[key].partition("+")[0] for key in keys if isinstance(settings[key], str)}
