"""Detection of repeats and checkpoints that contain the same observation. See docs/statistics.md."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

# Relative. Reordering a batch in float32 changes a distance by about 1e-6, and another batch by more than 0.1.
ROUNDING_TOLERANCE = 1e-4


def drop_duplicate_runs(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop rows that differ from another only in `run`: the same checkpoint and seed give the same measurement."""
    if rows["run"].nunique() < 2:
        return rows
    return rows.sort_values("run", kind="stable").drop_duplicates(list(rows.columns.drop("run")))


def drop_identical_repeats(rows: pd.DataFrame, by: Sequence[str], distances: Sequence[str]) -> pd.DataFrame:
    """Within each value of `by`, keep one row of a checkpoint whose repeats all have the same `distances`.

    If all checkpoints have the same mean distances, keep one checkpoint. Rows whose `delta` is 0 throughout are kept,
    because an exact control supports no sign.
    """
    rows, key = rows.reset_index(drop=True), [*by, "start_hash"]
    values = rows[list(distances)]
    estimate_ids, checkpoint_ids = (rows.groupby(list(names)).ngroup().to_numpy() for names in (by, key))
    means = values.groupby(checkpoint_ids).transform("mean")
    first_checkpoint_ids = pd.Series(checkpoint_ids).groupby(estimate_ids).transform("min").to_numpy()
    is_duplicate = _flag_constant(means, estimate_ids) & (checkpoint_ids != first_checkpoint_ids)
    is_later_repeat = rows.sort_values(["seed", "repeat"], kind="stable").duplicated(key).sort_index().to_numpy()
    is_duplicate |= _flag_constant(values, checkpoint_ids) & is_later_repeat
    return rows[~(is_duplicate & (rows["delta"] != 0).groupby(estimate_ids).transform("any"))]


def _flag_constant(values: pd.DataFrame, ids: np.ndarray) -> np.ndarray:
    """Return, for each row, whether every column is constant up to rounding among the rows with its id."""
    low, high = (values.groupby(ids).transform(name) for name in ("min", "max"))
    return np.asarray(is_within_rounding(low.to_numpy(), high.to_numpy()).all(axis=1))


def is_within_rounding(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high - low <= ROUNDING_TOLERANCE * np.maximum(np.abs(low), np.abs(high))
