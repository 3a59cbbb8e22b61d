"""Exclusion of the rows that were measured on a checkpoint that has since been replaced."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from backflow.config.checkpoint_id import hash_checkpoint
from backflow.errors import BackflowError
from backflow.report.formatting import format_count, format_list
from backflow.store.arrays import read_metadata
from backflow.store.checkpoints import Checkpoint
from backflow.store.tables import ParquetTable, TableContents

CHECKPOINT_KEY = ["group", "run", "seed", "start_hash"]


def select_matching(contents: TableContents, reference: TableContents) -> TableContents:
    """Keep the rows whose group, run and seed have the same `start_hash` in `reference`."""
    matched = contents.rows.merge(reference.rows[CHECKPOINT_KEY].drop_duplicates(), on=CHECKPOINT_KEY)
    return replace(contents, rows=matched)


def select_current(study: TableContents, shards: TableContents, out: Path) -> TableContents:
    """Drop a study's rows if the shards have their base checkpoint only with other weights.

    They are kept if the checkpoint file has their weights, because the shards are then the older results.
    """
    study_bases, shard_bases = _list_bases(study), _list_bases(shards)
    shard_hashes = shard_bases.groupby("checkpoint")["start_hash"].agg(set).to_dict()
    is_current = [
        start_hash in shard_hashes.get(checkpoint_id, {start_hash})
        or start_hash == _read_weight_hash(Checkpoint(out, checkpoint_id))
        for checkpoint_id, start_hash in study_bases[["checkpoint", "start_hash"]].itertuples(index=False)
    ]
    return select_matching(study, TableContents(study_bases.loc[is_current]))


def _list_bases(contents: TableContents) -> pd.DataFrame:
    """Return the id of the base `checkpoint` for each group and seed of a job."""
    bases = contents.rows.loc[contents.rows["run"] == "", CHECKPOINT_KEY].drop_duplicates()
    ids = [
        hash_checkpoint(contents.metadata[group]["settings"], seed)
        for group, seed in bases[["group", "seed"]].itertuples(index=False)
    ]
    return bases.assign(checkpoint=ids)


def _read_weight_hash(checkpoint: Checkpoint) -> str | None:
    with suppress(BackflowError, OSError):  # a report needs no checkpoint file
        return read_metadata(checkpoint.path)["hash"]
    return None


def describe_excluded(table: ParquetTable, stored: TableContents, kept: TableContents | None = None) -> Iterator[str]:
    """Yield a warning if reading `stored` omitted stale rows, or if `kept` lacks rows of `stored`."""
    counts = stored.rows["group"].value_counts().sub((kept or stored).rows["group"].value_counts(), fill_value=0)
    counts = counts.add(pd.Series(stored.stale_counts, dtype=int), fill_value=0)
    if len(counts := counts[counts > 0].sort_index()):
        yield (
            f"Excluded {format_count(int(counts.sum()), 'row')} in {table.directory_name}/, whose checkpoint is not "
            "that of the other results for the same seed. To measure them again, delete these groups' files, except "
            f"those in shards/, and rerun their command: {format_list(counts.index)}."
        )
