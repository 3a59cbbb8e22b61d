"""The tables of the studies, each in a sibling directory of the shards. See docs/studies.md."""

from dataclasses import replace

import pyarrow as pa

from backflow.store.shards import INTEGER, NAME_COLUMNS, REAL, SHARDS, TEXT
from backflow.store.tables import ParquetTable

# Listed by name, so that a column added to the shards does not change the format of these tables.
_SHARED_COLUMNS = ["group", "setup", *NAME_COLUMNS, "step", "run", "seed", "repeat", "metric", "start_hash"]
_SHARED_COLUMNS += ["base_accuracy", "base_quality", "device", "threads"]
_DISTANCES = {"d1": REAL, "d2": REAL, "delta": REAL}


def _build_table(
    directory_name: str, key: dict[str, pa.DataType], values: dict[str, pa.DataType], parent: ParquetTable | None = None
) -> ParquetTable:
    """Define a study's table. One file holds all of the study's breaks, which the column `condition` names."""
    schema = pa.schema([*map(SHARDS.schema.field, _SHARED_COLUMNS), ("condition", TEXT), *key.items(), *values.items()])
    return ParquetTable(directory_name, schema, ("group", "seed", "repeat", "condition", *key), parent=parent)


MAPS = _build_table("tomography", {"second": TEXT, "first": TEXT, "other": TEXT}, _DISTANCES)
CHANNELS = _build_table("channels", {"second": TEXT, "fit": TEXT}, {"residual": REAL, "excess": REAL}, MAPS)
_PREDICTED = _DISTANCES | {"predicted": REAL, "clipped_steps": INTEGER}
PREDICTIONS = _build_table("linearised", {"scale": REAL, "predictor": TEXT}, _PREDICTED)
TRANSITIONS = replace(MAPS, directory_name="transitions")
# `repeat` is the index of the order: the most amplifying, the least amplifying, and then the random orders.
_ORDER_VALUES = {"order": TEXT, "stages": TEXT, "flow": REAL, "start_accuracy": REAL, "accuracy": REAL}
CURRICULA = _build_table("curricula", {}, _ORDER_VALUES, TRANSITIONS)

FITS = ("identity", "joint", "separate")
LINEAR_PREDICTORS = ("full", "no momentum difference", "no curvature")
ORDERS = ("most amplifying", "least amplifying", "random")
