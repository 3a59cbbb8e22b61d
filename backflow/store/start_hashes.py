"""The check that all rows of one seed, or of one training run, start from the same checkpoint."""

from collections.abc import Mapping

import pandas as pd
import pyarrow as pa

from backflow.errors import BackflowError


def format_unit(run: str, seed: int) -> str:
    """Return the label of one checkpoint in a group: a library result's run, or a job's seed."""
    return f"run {run}" if run else f"seed {seed}"


def get_start_hashes(rows: pd.DataFrame) -> dict[str, str]:
    unique_rows = rows[["run", "seed", "start_hash"]].drop_duplicates()
    return {format_unit(run, seed): start_hash for run, seed, start_hash in unique_rows.itertuples(index=False)}


def check_start_hashes(stored: Mapping[str, str], new: Mapping[str, str], source: str, advice: str) -> None:
    """Raise if `new` and `stored`, which map `format_unit` labels to start hashes, disagree on a label.

    The message names `source` as the origin of the new hashes, and ends with `advice`.
    """
    for unit, start_hash in new.items():
        if stored.get(unit, start_hash) != start_hash:
            raise BackflowError(
                f"The checkpoint of {unit} has changed: expected start_hash={stored[unit]}, as in the stored rows, "
                f"and found {start_hash} in {source}. {advice}"
            )


def _list_checkpoints(rows: pa.Table) -> list[tuple[str, int, str]]:
    return list(zip(*rows.select(["run", "seed", "start_hash"]).to_pydict().values(), strict=True))


def select_matching_rows(rows: pa.Table, reference: pa.Table) -> pa.Table:
    """Return the `rows` whose seed or run has the same checkpoint in `reference`."""
    checkpoints = set(_list_checkpoints(reference))
    return rows.filter([checkpoint in checkpoints for checkpoint in _list_checkpoints(rows)])


def drop_replaced_rows(rows: pa.Table, new_rows: pd.DataFrame) -> pa.Table:
    """Return `rows` without those whose seed or run has another checkpoint in `new_rows`."""
    hashes = get_start_hashes(new_rows)
    return rows.filter([hashes.get(format_unit(run, seed), old) == old for run, seed, old in _list_checkpoints(rows)])
