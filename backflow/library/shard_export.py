"""Converting a result to shard and curve rows, and saving them."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pydantic import Field, field_validator

from backflow.errors import BackflowError
from backflow.library.options import Arguments
from backflow.library.provenance import Provenance
from backflow.protocol.repeats import RepeatResult
from backflow.store.filesystem import get_lock
from backflow.store.library_groups import MEASURED_PREFIX, find_variants, omit_settings
from backflow.store.shards import CURVES, NAME_COLUMNS, SHARDS, Group, GroupWriter, hash_family, hash_setup
from backflow.store.start_hashes import check_start_hashes, get_start_hashes
from backflow.store.tables import ParquetTable

VALUE_COLUMNS = {SHARDS.directory_name: ["d1", "d2", "lr_scale"], CURVES.directory_name: ["value"]}


class ResultKey(Arguments):
    name: str = Field(min_length=1)
    run: str | int
    step: int | None = Field(ge=0, lt=2**63)
    replicate: bool = False

    @field_validator("run")
    @classmethod
    def _check_run_not_empty(cls, run: str | int) -> str | int:
        if run == "":  # an empty run marks a job's rows, in which each seed is a checkpoint
            raise ValueError("expected a non-empty name or a number")
        return run


def build_groups(provenance: Provenance, key: ResultKey) -> dict[str, Group]:
    """Return the group of each break, by break name."""
    names = dict.fromkeys(NAME_COLUMNS, "") | {"model": key.name, "optimizer": provenance.optimizer}
    settings = provenance.settings | {"name": key.name, "step": key.step} | provenance.measured
    make_group = partial(Group, settings=settings, metrics=provenance.metrics, step=key.step)
    breaks = provenance.breaks
    return {name: make_group(names=names | {"break": name}, break_settings=breaks[name]) for name in breaks}


def build_rows(
    table: ParquetTable, results: Sequence[RepeatResult], groups: Mapping[str, Group], columns: dict[str, Any]
) -> pd.DataFrame:
    """Return the shard rows or the curve points of `results`, in the schema of `table`."""
    common = {name: columns | group.columns for name, group in groups.items()}
    records = [
        common[result.break_name] | record
        for result in results
        for record in (result.rows if table is SHARDS else result.points)
    ]
    return pa.Table.from_pylist(records, table.schema).to_pandas()


def save_result(
    out: Path, results: Sequence[RepeatResult], provenance: Provenance, key: ResultKey, columns: dict[str, Any]
) -> list[Path]:
    """Write the rows and return the shards' paths. Nothing is written if any row conflicts with a stored one."""
    groups = build_groups(provenance, key)
    settings = next(iter(groups.values())).settings
    with get_lock(out, f"library-{hash_setup(omit_settings(settings))}"):
        variants = find_variants(out, settings)
        if key.replicate:
            groups = {name: _join_variant(group, variants) for name, group in groups.items()}
        config = provenance.options.model_dump() | ({"replicate": True} if key.replicate else {})
        family = hash_family(group.id for group in groups.values())
        writers = [GroupWriter(out, group, config, family) for group in groups.values()]
        tables = [(table, build_rows(table, results, groups, columns)) for table in (CURVES, SHARDS)]
        writes = [
            (table, writer, group_rows)
            for table, rows in tables
            for writer in writers
            if len(group_rows := rows[rows["group"] == writer.group.id])
        ]
        _check_start_hashes(out, variants, tables[-1][1])
        copies = [_find_stored_copy(table, writer, rows, variants) for table, writer, rows in writes]
        if key.replicate or not all(copies):
            _warn_if_not_pooled(list(groups.values()), variants)
            copies = [writer.write(table, rows) for table, writer, rows in writes]
    return [path for path, (table, *_) in zip(copies, writes, strict=True) if path and table is SHARDS]


def _join_variant(group: Group, variants: Sequence[Group]) -> Group:
    """Return the group of a declared replicate: the only stored variant, or else the one that records no code."""
    is_unique = len({variant.setup for variant in variants}) == 1
    settings = variants[0].settings if is_unique else omit_settings(group.settings)
    stored = [x for x in variants if x.setup == hash_setup(settings) and _has_same_break(x, group)]
    break_settings = stored[0].break_settings if len(stored) == 1 else omit_settings(group.break_settings)
    definitions = {name: definition for variant in stored for name, definition in variant.metrics.items()}
    metrics = {name: definitions.get(name, definition) for name, definition in group.metrics.items()}
    return group.model_copy(update={"settings": settings, "break_settings": break_settings, "metrics": metrics})


def _has_same_break(first: Group, second: Group) -> bool:
    return omit_settings(first.break_settings) == omit_settings(second.break_settings)


def _check_start_hashes(out: Path, variants: Sequence[Group], rows: pd.DataFrame) -> None:
    advice = (
        f"{out} already holds that run under this name and step, from other weights. Nothing was saved. Pass another "
        "step= for a later state of that run, or another run= for another training run."
    )
    for variant in variants:
        stored = get_start_hashes(SHARDS.read_rows(out, variant.id))
        check_start_hashes(stored, get_start_hashes(rows), "this result", advice)


def _find_stored_copy(
    table: ParquetTable, writer: GroupWriter, rows: pd.DataFrame, variants: Sequence[Group]
) -> Path | None:
    """Return the file of any variant that already has all of `rows`. Raise if one has other values for their keys."""
    copy = None
    for variant in variants:
        if not _has_same_break(variant, writer.group) or not (path := table.find_file(writer.out, variant.id)):
            continue
        if variant.id == writer.group.id:
            writer.check_metrics({"metrics": variant.metrics})
        joined = rows.merge(table.read_rows(writer.out, variant.id), on=list(table.key[1:]), suffixes=("", "_stored"))
        if not all(joined[name].equals(joined[f"{name}_stored"]) for name in VALUE_COLUMNS[table.directory_name]):
            raise BackflowError(
                f"{path} already holds other values for this name, run, step and seed. Nothing was saved. Pass another "
                "name= if the draw, probe or update differs, or measure with another seed= for more repeats."
            )
        copy = path if len(joined) == len(rows) else copy
    return copy


def _warn_if_not_pooled(groups: Sequence[Group], variants: Sequence[Group]) -> None:
    differences = set[str]()
    for group, variant in itertools.product(groups, variants):
        if any(group.id == stored.id for stored in variants):
            continue
        own, other = group.settings, variant.settings
        if variant.setup != group.setup and other == omit_settings(other):
            differences.add("an unknown way (they were saved by release 0.1.0 or with replicate=True)")
        elif variant.setup != group.setup:
            differences |= {key.removeprefix(MEASURED_PREFIX) for key in own | other if own.get(key) != other.get(key)}
        elif _has_same_break(variant, group):
            differences.add(f"the break {group.names['break']}")
    if differences:
        warnings.warn(
            f"This result is not pooled with the stored ones of the same name and step, which differ from it in "
            f"{', '.join(sorted(differences))}. If they are replicates, save each with replicate=True; otherwise use "
            "another name=.",
            stacklevel=4,
        )
