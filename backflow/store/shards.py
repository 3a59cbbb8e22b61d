"""The tables of a witness job: shards of Δ rows, diagnostics and curves. See docs/shards.md."""

import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pydantic import BaseModel, ConfigDict, Field

from backflow.errors import BackflowError
from backflow.logs import get_logger
from backflow.store.conflicts import NAME_COLUMNS as NAME_COLUMNS
from backflow.store.conflicts import find_metric_conflicts, is_same_definition
from backflow.store.filesystem import hash_json, slugify
from backflow.store.start_hashes import check_start_hashes, get_start_hashes
from backflow.store.tables import Metadata, ParquetTable, TableContents

logger = get_logger(__name__)
TEXT, INTEGER, REAL = pa.string(), pa.int64(), pa.float64()

_PROVENANCE = {"group": TEXT, "run": TEXT, "seed": INTEGER, "start_hash": TEXT}

SHARDS = ParquetTable(
    "shards",
    pa.schema(
        [
            ("group", TEXT),
            ("setup", TEXT),  # shared by the groups that differ only in their break
            *((name, TEXT) for name in NAME_COLUMNS),
            ("step", INTEGER),  # the training step of a library result; null for a job
            ("run", TEXT),  # the training run of a library result; empty for a job
            ("seed", INTEGER),
            ("repeat", INTEGER),
            ("metric", TEXT),
            *((name, REAL) for name in ("d1", "d2", "delta")),
            ("tv_delta", REAL),  # the input of the stopping rule, whichever metrics are stored
            ("status", TEXT),  # ok, retried or failed; only ok rows enter statistics
            ("lr_scale", REAL),
            ("update_ratio", REAL),  # the norm of the weight change in B over that in A, in the first branch
            ("start_hash", TEXT),  # the checkpoint: rows that share it are not independent
            ("base_accuracy", REAL),
            ("base_quality", TEXT),  # ok, underfit, chance or degenerate
            ("device", TEXT),
            ("threads", INTEGER),
        ]
    ),
    key=("group", "run", "seed", "repeat", "metric"),
    migrations=({"update_ratio": None},),
)
PILOTS = replace(SHARDS, directory_name="pilots")

DIAGNOSTICS = ParquetTable(
    "diagnostics",
    pa.schema(_PROVENANCE | {"diagnostic": TEXT, "label": TEXT, "k": INTEGER, "value": REAL}),
    key=("group", "run", "seed", "diagnostic", "label", "k"),
    parent=SHARDS,
)

CURVES = ParquetTable(
    "curves",
    pa.schema(
        _PROVENANCE
        | {"repeat": INTEGER, "metric": TEXT, "curve": TEXT}  # the curve is persistence or memory
        | {"lag": INTEGER, "h": INTEGER, "value": REAL}
    ),
    key=("group", "run", "seed", "repeat", "metric", "curve", "lag", "h"),
    parent=SHARDS,
)

PROTOCOL_VERSION = 1  # incremented by any change to the results that the same settings produce
# These are in an id only if base training takes a step, so not with `stage.epochs=0` or `stage.checkpoint`.
PRETRAIN_STEP_KEYS = ("stage.clip", "stage.schedule")


def hash_setup(settings: dict[str, Any]) -> str:
    return hash_json({"protocol": PROTOCOL_VERSION, **settings})


def hash_family(group_ids: Iterable[str]) -> str:
    """Return the id of the family of tests that one command, or one call of `measure`, requests."""
    return hash_json(sorted(set(group_ids)))


def get_families(shards: TableContents) -> dict[str, str]:
    """Return each group's family by group id. It is empty for a shard that was created without one."""
    return {group: metadata.get("family", "") for group, metadata in shards.metadata.items()}


@cache
def get_versions() -> dict[str, str]:
    """Return the Python and package versions that are stored with a result."""
    versions = {"python": platform.python_version()}
    for package in ("backflow-sgd", "torch", "torchvision", "numpy"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:  # as when run from a checkout
            versions[package] = "not installed"
    return versions


class Group(BaseModel):
    """A set-up and a break. Each group has one shard."""

    model_config = ConfigDict(frozen=True)

    names: dict[str, str]  # one for each of NAME_COLUMNS
    settings: dict[str, Any]  # every setting that affects the results, except the break, under dotted keys
    break_settings: dict[str, Any]
    metrics: dict[str, str] = Field(default_factory=dict)  # name → a hash of its definition
    step: int | None = None

    @property
    def setup(self) -> str:
        return hash_setup(self.settings)

    @property
    def id(self) -> str:
        return self.setup + hash_json(self.break_settings, 6)

    @property
    def columns(self) -> dict[str, Any]:
        """The values that all rows of this group share."""
        return {"group": self.id, "setup": self.setup, "step": self.step, **self.names}

    @property
    def stem(self) -> str:
        return slugify(*filter(None, (self.names[name] for name in ("dataset", "model", "regime", "break"))))


@dataclass(frozen=True)
class GroupWriter:
    """Adds rows to one group's files."""

    out: Path
    group: Group
    config: dict[str, Any]
    family: str = ""  # stored only in a new file, so that a group never changes its family

    def write(self, table: ParquetTable, rows: pd.DataFrame) -> Path:
        metadata = self.group.model_dump(include={"settings", "break_settings", "metrics"})
        metadata |= {"configs": [self.config], "environments": [get_versions()]}
        if self.family:
            metadata["family"] = self.family
        rows = rows.assign(**self.group.columns)
        return table.merge_rows(self.out, self.group.stem, rows, metadata, self._reconcile_rows)

    def check_metrics(self, stored: Metadata) -> None:
        for name, definition in self.group.metrics.items():
            if not is_same_definition(stored["metrics"].get(name, definition), definition):
                raise BackflowError(
                    f"metric={name}: group {self.group.id} already holds a different metric under this name: "
                    f"expected {stored['metrics'][name]}, found {definition}. Use another name for the new metric."
                )

    def _reconcile_rows(self, stored: pd.DataFrame, metadata: Metadata, new: pd.DataFrame) -> pd.DataFrame:
        self.check_metrics(metadata)
        source, advice = f"the new rows of group {self.group.id}", "Rows from two checkpoints are never mixed."
        check_start_hashes(get_start_hashes(stored), get_start_hashes(new), source, advice)
        return new.assign(**{name: stored[name].iloc[0] for name in NAME_COLUMNS if name in stored and len(stored)})


def read_start_hashes(out: Path, setup: str) -> dict[str, str]:
    """Return the start hash of each seed or run of a set-up, from the shards of all its breaks."""
    start_hashes: dict[str, str] = {}
    for group_id in sorted(group_id for group_id in SHARDS.index_files(out) if group_id.startswith(setup)):
        start_hashes |= get_start_hashes(SHARDS.read_rows(out, group_id))
    return start_hashes


def find_setup_conflicts(*contents: TableContents) -> list[tuple[Path, Path, str]]:
    """Return the conflicts between the metrics of shards that have the same set-up, whose rows the report pairs."""
    metadata_by_setup: dict[str, dict[Path, Metadata]] = {}
    for shards in contents:
        for group_id, setup in shards.rows[["group", "setup"]].drop_duplicates().itertuples(index=False):
            metadata_by_setup.setdefault(setup, {})[shards.paths[group_id]] = shards.metadata[group_id]
    return [conflict for metadata in metadata_by_setup.values() for conflict in find_metric_conflicts(metadata)]


def load(out: str | os.PathLike[str] = "outputs") -> pd.DataFrame:
    """Return the rows of all shards in `<out>/shards`. An unreadable file raises an error that names it."""
    output_directory = Path(out).expanduser()
    contents = SHARDS.read_all(output_directory)
    if contents.problems:
        raise BackflowError("\n".join(contents.problems))
    if contents.rows.empty:
        raise BackflowError(f"No shards in {output_directory / SHARDS.directory_name}. Pass the `out` of a run.")
    for *_, message in find_setup_conflicts(contents):
        logger.warning("Warning: %s Do not compare their rows.", message)
    rows = contents.rows.sort_values(list(SHARDS.key), ignore_index=True)
    rows.attrs["families"] = get_families(contents)  # so that `summarise` gives the q-values of the report
    return rows
