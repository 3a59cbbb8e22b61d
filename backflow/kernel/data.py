"""Loading non-synthetic inputs and targets: scikit-learn's digits, or the user's `.npz`. Imports no torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from backflow.errors import BackflowError
from backflow.kernel.config import DataConfig
from backflow.store.arrays import read_npz_split
from backflow.store.labels import check_class_names

MAX_OUTPUTS = 1000


@dataclass(frozen=True)
class ExamplePool:
    """The rows from which each seed samples its examples."""

    x: np.ndarray  # rows × inputs, float64
    y: np.ndarray  # rows × outputs
    one_hot: bool

    @property
    def content_hash(self) -> str:
        checksum = hashlib.sha256(str((self.x.shape, self.y.shape)).encode())
        checksum.update(self.x.data)
        checksum.update(self.y.data)
        return checksum.hexdigest()[:16]


def read_pool(data: DataConfig) -> ExamplePool | None:
    if data.source == "synthetic":
        return None
    if data.source == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _build_pool(digits.data, digits.target, data.standardise)
    try:
        return _build_pool(*read_npz_split(Path(str(data.path)), "", "train"), data.standardise)
    except ValueError as error:
        raise BackflowError(f"data.path={data.path} cannot be used: {error}") from error


def _build_pool(x: np.ndarray, y: np.ndarray, standardise: bool) -> ExamplePool:
    if not (x.ndim and y.ndim and x.size and y.size) or len(x) != len(y):
        raise ValueError(f"x and y must have one row per example, but have the shapes {x.shape} and {y.shape}")
    y = y.reshape(len(y), -1)
    one_hot = y.shape[1] == 1 and y.dtype.kind in "biuSU"
    if one_hot and y.dtype.kind in "SU":
        check_class_names(np.strings.decode(y[:, 0], errors="backslashreplace") if y.dtype.kind == "S" else y[:, 0])
    classes, labels = np.unique(y, return_inverse=True) if one_hot else (y[0], y)
    if len(classes) > MAX_OUTPUTS:
        raise ValueError(f"y has {len(classes)} outputs; the limit is {MAX_OUTPUTS}. Save regression targets as floats")
    x = _to_finite_floats("x", x.reshape(len(x), -1))
    y = _to_finite_floats("y", np.eye(len(classes))[labels.ravel()] if one_hot else y)
    if standardise:
        if not np.ptp(x, axis=0).any():
            raise ValueError("every row of x is the same, so x cannot be standardised")
        x = (x - x.mean(0)) / np.sqrt(x.var(0).mean())
    return ExamplePool(x, y, one_hot)


def _to_finite_floats(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    if len(invalid_rows := np.flatnonzero(~np.isfinite(array).all(1))):
        raise ValueError(f"{name} holds NaN or infinity, first in row {invalid_rows[0]}")
    return np.ascontiguousarray(array, np.float64)
