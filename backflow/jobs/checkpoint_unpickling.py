"""Loading a checkpoint file without importing or calling anything that it names, except torch's own allowlist."""

import argparse
import pickle
import zipfile
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

# Types that training scripts store beside the weights: their arguments, and a best score as a NumPy scalar.
SAFE_GLOBALS: list[Any] = [argparse.Namespace, PosixPath, np.dtype]
SAFE_GLOBALS += [type(np.dtype(name)) for name in ("float32", "float64", "int64")]
SAFE_GLOBALS += [(np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
LEGACY_PICKLE_COUNT = 4  # the format before torch 1.6 starts with three header pickles and the content


class _PlaceholderType(type):
    """Compares equal to `dict`: torch's unpickler sets items only on such a type, and many configs subclass it."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dict

    __hash__ = type.__hash__


class Placeholder(list[Any], metaclass=_PlaceholderType):
    """Replaces an object of any other class. It only stores the object's arguments, state and items."""

    entries: dict[Any, Any]  # the items of a dict subclass

    def __new__(cls, *arguments: Any) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.extend(arguments)
        placeholder.entries = {}
        return placeholder

    def __init__(self, *_: Any) -> None:
        """Unpickling may call only `__new__`, so that stores the arguments."""

    def __setstate__(self, state: Any) -> None:
        self.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    # The replaced object may be a dict key or a set member.
    __eq__ = object.__eq__
    __hash__ = object.__hash__  # type: ignore[assignment]


def load_checkpoint_file(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    try:
        return _load_with_globals(path, SAFE_GLOBALS)
    except pickle.UnpicklingError:
        return _load_with_globals(path, [(Placeholder, name) for name in _list_globals(path)])


def _load_with_globals(path: Path, safe_globals: list[Any]) -> Any:
    with torch.serialization.safe_globals(safe_globals):
        return torch.load(path, "cpu", weights_only=True)


def _list_globals(path: Path) -> list[str]:
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as stream:  # torch's public function rejects the legacy format
        read_names = torch._weights_only_unpickler.get_globals_in_pkl
        return [name for _ in range(LEGACY_PICKLE_COUNT) for name in read_names(stream)]
