"""Files of named arrays in safetensors and .npz format. Reading either executes no code from the file."""

import itertools
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from backflow.errors import BackflowError
from backflow.store.filesystem import add_format_version, check_version, remove_temp_files, write_atomically


def write_arrays(path: Path, arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> None:
    """Write a safetensors file. The caller must hold the lock of `path`."""
    remove_temp_files(path)
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with write_atomically(path) as temp_path:
        # save_file would ignore the umask, and leave its own temporary file if the process is killed.
        temp_path.write_bytes(save(contiguous, {"backflow": json.dumps(add_format_version(metadata))}))


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, json.JSONDecodeError) as error:
        raise BackflowError(f"{path} is corrupt ({error}). Delete it, and backflow will recreate it.") from error


def read_metadata(path: Path) -> dict[str, Any]:
    with _open_safetensors(path) as file:
        return check_version(path, json.loads((file.metadata() or {}).get("backflow", "{}")))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with _open_safetensors(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


def read_npz_split(path: Path, *splits: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and targets of the first of `splits` in an .npz file, or raise `ValueError`.

    Array names may have the form train_x, x_train (Keras) or train_images (MedMNIST). The split "" has no prefix.
    """
    if not path.is_file() or not zipfile.is_zipfile(path):
        raise ValueError("it is truncated, or was not written by np.savez" if path.exists() else "no such file")
    try:
        with np.load(path, allow_pickle=False) as archive:
            keys = list(archive)
            for split, words in itertools.product(splits, [("x", "y"), ("images", "labels")]):
                x_keys, y_keys = (_match_keys(keys, {split, word} - {""}) for word in words)
                if x_keys and y_keys:
                    if len(duplicates := max(x_keys, y_keys, key=len)) > 1:
                        raise ValueError(f"{' and '.join(duplicates)} are names for the same array. Keep only one")
                    return archive[x_keys[0]], archive[y_keys[0]]
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        is_pickled = "allow_pickle" in str(error)
        raise ValueError("it holds Python objects; expected numbers or str" if is_pickled else error) from error
    expected = ", or ".join(f"{split}_x and {split}_y" if split else "x and y" for split in splits)
    raise ValueError(f"expected the arrays {expected}; found {', '.join(keys) or 'none'}")


def _match_keys(keys: list[str], words: set[str]) -> list[str]:
    return [key for key in keys if set(key.lower().split("_")) == words]
