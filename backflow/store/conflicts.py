"""The checks that files which hold the same group, or the same set-up, can be read together. See docs/shards.md."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from backflow.errors import BackflowError
from backflow.store.start_hashes import check_start_hashes, get_start_hashes

# Rounding changes most values little, and a few by more, where it changes the side of a ReLU's kink in a step.
MEDIAN_TOLERANCE, MAX_TOLERANCE = 1e-3, 1e-2  # relative
ABSOLUTE_TOLERANCE = 1e-6
# The display names of a group. No id depends on them, so they keep the values that the group's first job wrote.
NAME_COLUMNS = ("experiment", "dataset", "model", "regime", "stage", "optimizer", "variant", "break")
LABEL_COLUMNS = (*NAME_COLUMNS, "data")
# These describe the machine, or are functions of a checkpoint or of values that are compared.
_IGNORED_COLUMNS = {*LABEL_COLUMNS, "device", "threads", "base_accuracy", "base_quality"}
_IGNORED_COLUMNS |= {"tv_delta", "update_ratio", "residual", "excess"}
# A difference has the rounding error of its terms, so its tolerance is relative to them.
_SCALE_COLUMNS = dict.fromkeys(("delta", "predicted"), ("d1", "d2")) | {"gap": ("loss_bp", "loss_fa")}


class TableFile(NamedTuple):
    path: Path
    rows: pa.Table
    metadata: dict[str, Any]


def is_same_definition(first: str, second: str) -> bool:
    """Compare two hashes of a metric. Release 0.1.0 stored no `+` suffix, which covers the imported modules.

    >>> is_same_definition("a", "a+x"), is_same_definition("a+x", "a+y"), is_same_definition("a", "b")
    (True, False, False)
    """
    return first in (second, second.partition("+")[0]) or second == first.partition("+")[0]


def find_metric_conflicts(metadata_by_path: Mapping[Path, dict[str, Any]]) -> Iterator[tuple[Path, Path, str]]:
    """Yield two paths and a message for each metric name that the two files define differently."""
    for (first_path, first), (second_path, second) in itertools.combinations(metadata_by_path.items(), 2):
        for name, definition in first.get("metrics", {}).items():
            if not is_same_definition(definition, other := second.get("metrics", {}).get(name, definition)):
                message = f"{first_path} and {second_path} define metric={name} differently: {definition} and {other}."
                yield first_path, second_path, message


def check_files_agree(files: Sequence[TableFile], key: Sequence[str]) -> None:
    """Raise unless one group's files have the same metrics and checkpoints, and the same values for each `key`."""
    advice = "Move one of the two files elsewhere."
    for *_, message in find_metric_conflicts({file.path: file.metadata for file in files}):
        raise BackflowError(f"{message} {advice}")
    frames = [(file.path, file.rows.to_pandas()) for file in files]
    for (first_path, first), (second_path, second) in itertools.combinations(frames, 2):
        if "start_hash" in first:
            cause = f"{first_path} has the same group and seed from a different checkpoint. {advice}"
            check_start_hashes(get_start_hashes(first), get_start_hashes(second), str(second_path), cause)
        if difference := _describe_difference(first, second, list(key)):
            raise BackflowError(f"{first_path} and {second_path} have conflicting rows: {difference}. {advice}")


def _describe_difference(first: pd.DataFrame, second: pd.DataFrame, key: list[str]) -> str | None:
    shared_keys = first[key].merge(second[key]).drop_duplicates()
    first, second = (shared_keys.merge(rows.drop_duplicates(key), how="left") for rows in (first, second))
    for name in first.columns.drop([*key, *_IGNORED_COLUMNS], errors="ignore"):
        is_equal = (first[name] == second[name]) | (first[name].isna() & second[name].isna())
        if first[name].dtype.kind == "f" and name != "lr_scale":
            scale = first[[name, *_SCALE_COLUMNS.get(name, ())]].abs().max(axis=1)
            error = ((first[name] - second[name]).abs() - ABSOLUTE_TOLERANCE).mask(is_equal, 0)
            scale = scale.where(np.isfinite(scale), 0)
            is_close = error <= MEDIAN_TOLERANCE * scale
            is_equal = error <= MAX_TOLERANCE * scale if is_close.mean() >= 0.5 else is_close
        if not is_equal.all():
            index = is_equal.idxmin()
            location = ", ".join(f"{column}={first[column][index]}" for column in key[1:] if first[column][index] != "")
            return f"{name} is {first[name][index]} and {second[name][index]} at {location}"
    return None
