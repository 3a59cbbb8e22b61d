"""The settings that tell library results apart, and the stored groups that differ only in them."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from backflow.errors import BackflowError
from backflow.store.shards import NAME_COLUMNS, SHARDS, Group, hash_setup

# Prefixes of the settings that record what was measured. Release 0.1.0 stored none of them.
MEASURED_PREFIX = "measured."
AT_STEP_PREFIX = "measured.at_step."  # may change during training, as a scheduled learning rate does

# By the first part of a setting's key, the prefixes of the recorded settings that change with it.
DEPENDENT_PREFIXES: dict[str, tuple[str, ...]] = dict.fromkeys(("name", "model", "parameters"), (MEASURED_PREFIX,)) | {
    "step": (AT_STEP_PREFIX,),
    "draw": (f"{MEASURED_PREFIX}draw",),
    "batchnorm": (f"{MEASURED_PREFIX}model",),
    "optimizer": (f"{MEASURED_PREFIX}group", *(AT_STEP_PREFIX + key for key in ("group", "optimizer", "scheduler"))),
}


def omit_settings(settings: dict[str, Any], prefix: str = MEASURED_PREFIX) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(prefix)}


def find_variants(out: Path, settings: dict[str, Any]) -> list[Group]:
    """Return the stored groups whose settings equal `settings`, apart from those that record what was measured."""
    groups, setup = {}, _get_base_setup(settings)
    for path in sorted((out / SHARDS.directory_name).glob("[!.]*")):
        with suppress(BackflowError, OSError):  # `load` and `aggregate` report an unreadable file
            status = path.stat()
            base_setup, group = _read_group(path, (status.st_ino, status.st_mtime_ns, status.st_size))
            if base_setup == setup:
                groups[group.id] = group
    return list(groups.values())


@lru_cache(maxsize=2**14)  # a training run saves to the same directory many times
def _read_group(path: Path, cache_key: object) -> tuple[str, Group]:
    rows, metadata = SHARDS.read_file(path)
    fields = {key: metadata.get(key, {}) for key in ("settings", "break_settings", "metrics")}
    group = Group(names={name: rows[name][0].as_py() or "" for name in NAME_COLUMNS}, **fields)
    return _get_base_setup(group.settings), group


def _get_base_setup(settings: dict[str, Any]) -> str:
    return hash_setup(omit_settings(settings))
