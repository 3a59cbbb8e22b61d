"""Decoded data sets in `<out>/data`, so that jobs need neither the network nor the original files."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from backflow.errors import BackflowError
from backflow.store.arrays import read_arrays, read_metadata, write_arrays
from backflow.store.filesystem import get_lock

CACHE_PATH = "data/{}.safetensors"


class DataInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    content: str  # a hash of the decoded pixels and labels, independent of the source format
    classes: int
    train_size: int
    test_size: int


def _hash_arrays(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].shape}".encode())
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()[:16]


def cache_dataset(out: Path, name: str, decode: Callable[[], dict[str, np.ndarray]]) -> DataInfo:
    path = out / CACHE_PATH.format(name)
    with get_lock(out, f"data-{name}"):
        if not path.exists():
            arrays = decode()
            sizes = {"train_size": len(arrays["train_y"]), "test_size": len(arrays["test_y"])}
            info = DataInfo(name=name, content=_hash_arrays(arrays), classes=arrays["train_y"].max() + 1, **sizes)
            write_arrays(path, arrays, info.model_dump())
    return DataInfo.model_validate(read_metadata(path))


def read_images(out: Path, info: DataInfo) -> dict[str, np.ndarray]:
    """Return the arrays `train_x`, `train_y`, `test_x` and `test_y`."""
    path = out / CACHE_PATH.format(info.name)
    arrays = read_arrays(path)
    if (actual := _hash_arrays(arrays)) != info.content:
        raise BackflowError(f"{path} is corrupt: expected hash {info.content}, found {actual}. Delete it and rerun.")
    return arrays
