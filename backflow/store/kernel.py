"""The tables of the kernel study. A group is one combination of setting, data and learning rate."""

import pyarrow as pa

from backflow.store.tables import ParquetTable

# In the order of tables and figures. `measured` uses the whole run, so it only validates the recursion.
KERNEL_PREDICTORS = ("fixed", "retangent", "linear", "path", "curvature", "measured")
EMPIRICAL = "empirical"
SETTING_COLUMNS = ("depth", "width", "horizon", "window")

GAPS = ParquetTable(
    "kernel",
    pa.schema(
        {"group": pa.string(), "data": pa.string(), "data_hash": pa.string(), "lr": pa.float64()}
        | dict.fromkeys(("examples", *SETTING_COLUMNS, "seed"), pa.int64())
        | {"predictor": pa.string(), "loss_bp": pa.float64(), "loss_fa": pa.float64(), "gap": pa.float64()}
        | {"diverged": pa.bool_()}
    ),
    ("group", "seed", "predictor"),
)
PROBES = ParquetTable(
    "kernel_probes",
    pa.schema(
        {"group": pa.string(), "seed": pa.int64(), "rule": pa.string(), "step": pa.int64()}
        | dict.fromkeys(("loss", "alpha", "gain", "linear_gain"), pa.float64())
    ),
    ("group", "seed", "rule", "step"),
)


def format_setting_label(depth: int, width: int, horizon: int, window: int) -> str:
    return f"d={depth} w={width} T={horizon} s={window}"
