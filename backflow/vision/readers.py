"""Detecting and reading the supported file layouts of image data sets."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from backflow.errors import BackflowError
from backflow.store.arrays import read_npz_split
from backflow.vision import parquet, parquet_files
from backflow.vision.bit_depth import infer_scale
from backflow.vision.decoding import IMAGE_SIZE, decode_images
from backflow.vision.directories import check_symlink, list_labelled_images, list_visible
from backflow.vision.splits import HELD_OUT_SPLITS, Split, build_split, concat_splits, to_grey_or_rgb

LAYOUTS = (
    "train/ and val/ or test/ class directories, a directory of Hugging Face image parquet (train*.parquet and "
    "test*.parquet or val*.parquet), or an .npz with train_x, train_y, test_x and test_y"
)


@dataclass(frozen=True)
class Source:
    """The files of a data set, and the function that decodes its training and held-out splits."""

    files: list[Path]
    read: Callable[[], tuple[Split, Split]]


def find_source(*paths: Path) -> Source | None:
    """Return the data set at the first of `paths` that has a supported layout, or None."""
    return next(filter(None, map(_detect_layout, paths)), None)


def _detect_layout(path: Path) -> Source | None:
    check_symlink(path)
    if path.is_file():
        return Source([path], lambda: _read_npz(path)) if path.suffix.lower() == ".npz" else None
    if not path.is_dir():
        return None
    layouts = (_find_cifar_batches, _find_parquet_files, _find_class_directories, _find_npz, _find_parquet_subset)
    return next(filter(None, (find_layout(path) for find_layout in layouts)), None)


def _find_split_directory(path: Path, *names: str) -> Path | None:
    """Return the subdirectory with the first of `names`, in any case."""
    entries = list_visible(path)
    for name in names:
        matches = [entry for entry in entries if entry.name.lower() == name and not entry.is_file()]
        if len(matches) > 1:
            raise BackflowError(f"{matches[0]} and {matches[1]} both name the split {name}. Keep only one.")
        if matches:
            check_symlink(matches[0])
            return matches[0]
    return None


def _find_class_directories(path: Path) -> Source | None:
    train_directory = _find_split_directory(path, "train")
    if not train_directory or not (test_directory := _find_split_directory(path, *HELD_OUT_SPLITS)):
        return None
    train, test = list_labelled_images(train_directory), list_labelled_images(test_directory)

    def read_split(images: dict[Path, str]) -> Split:
        pixels, ranges = decode_images({str(file): file for file in images})
        return Split(pixels, np.array(list(images.values())), ranges)

    return Source([*train, *test], lambda: (read_split(train), read_split(test)))


def _find_parquet_files(path: Path) -> Source | None:
    if not (splits := parquet_files.find_split_files(path)):
        return None
    train, test = splits
    return Source([*train, *test], lambda: parquet.read_splits(train, test))


def _find_parquet_subset(path: Path) -> Source | None:
    """Find the Hub's `<subset>/<split>/0000.parquet`, in which Imagenette has one subset per image size."""
    subsets = [entry for entry in list_visible(path) if entry.is_dir() and parquet_files.list_split_files(entry)]
    if len(subsets) > 1:
        names = ", ".join(subset.name for subset in subsets)
        raise BackflowError(f"{path} has parquet files in {names}. Select one, as in dataset.path={subsets[0]}.")
    return _find_parquet_files(subsets[0]) if subsets else None


def _find_npz(path: Path) -> Source | None:
    archives = [entry for entry in list_visible(path) if entry.suffix.lower() == ".npz"]
    if len(archives) > 1:
        raise BackflowError(f"{path} has {len(archives)} .npz files, expected 1. Select one with dataset.path=FILE.")
    return find_source(archives[0]) if archives else None


def _read_npz(path: Path) -> tuple[Split, Split]:
    try:
        (train_x, train_y), (test_x, test_y) = read_npz_split(path, "train"), read_npz_split(path, *HELD_OUT_SPLITS)
        train_x, test_x = to_grey_or_rgb(train_x), to_grey_or_rgb(test_x)
        if (scale := infer_scale(train_x)) != infer_scale(test_x):
            raise ValueError(f"its splits differ in scale: their maxima are {train_x.max()} and {test_x.max()}")
        train = build_split(train_x, train_y, scale, f"the training split of {path}")
        return train, build_split(test_x, test_y, scale, f"the held-out split of {path}")
    except ValueError as error:
        raise BackflowError(f"{path} cannot be used: {error}") from error


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler for CIFAR's batches that allows only the globals that NumPy arrays need."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = {
            "numpy": ("ndarray", "dtype"),
            "numpy._core.multiarray": ("_reconstruct",),
            "numpy._core.numeric": ("_frombuffer",),
            "_codecs": ("encode",),
        }
        if name not in allowed.get(module, ()):
            raise pickle.UnpicklingError(f"forbidden global {module}.{name}")
        return super().find_class(module, name)


def _find_cifar_batches(path: Path) -> Source | None:
    if (path / "test_batch").is_file():
        train, test, label_key = [path / f"data_batch_{n}" for n in range(1, 6)], path / "test_batch", "labels"
    elif (path / "train").is_file() and (path / "test").is_file():
        train, test, label_key = [path / "train"], path / "test", "fine_labels"
    else:
        return None

    def read_batch(file: Path) -> Split:
        try:
            with file.open("rb") as stream:
                batch = _ArrayUnpickler(stream, encoding="latin1").load()
            images = to_grey_or_rgb(batch["data"].reshape(-1, 3, IMAGE_SIZE, IMAGE_SIZE))
            return build_split(images, np.array(batch[label_key]), 255)
        except (pickle.UnpicklingError, EOFError, LookupError, AttributeError, TypeError, ValueError) as error:
            raise BackflowError(f"{file} is not a CIFAR batch ({error}).") from error

    return Source([*train, test], lambda: (concat_splits(*map(read_batch, train)), read_batch(test)))
