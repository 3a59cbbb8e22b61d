"""Locating, downloading and decoding a data set, once for all jobs. Imports torchvision only to download."""

import logging
import shutil
import socket
import tarfile
from collections.abc import Callable
from contextlib import ExitStack
from http.client import HTTPException
from pathlib import Path

import numpy as np
from filelock import FileLock

from backflow.errors import BackflowError
from backflow.store.dataset_cache import DataInfo, cache_dataset
from backflow.store.filesystem import hash_json, slugify
from backflow.vision.bit_depth import check_ranges
from backflow.vision.readers import LAYOUTS, Source, find_source
from backflow.vision.splits import Split, build_split

logger = logging.getLogger(__name__)

# torchvision's class for each data set that it downloads, and the directories that it unpacks.
TORCHVISION_DATASETS = {
    "cifar10": ("CIFAR10", ["cifar-10-batches-py"]),
    "cifar100": ("CIFAR100", ["cifar-100-python"]),
    "imagenette": ("Imagenette", ["imagenette2", "imagenette2-320", "imagenette2-160"]),
}
DECODER_VERSION = 2  # incremented whenever files decode differently or are newly rejected, to invalidate the cache
DIGITS_TEST_SIZE = 500
DOWNLOAD_TIMEOUT_S = 60  # for each socket operation


def prepare_dataset(
    name: str, path: Path | None, classes: int | None, data_root: Path, out: Path, log: Callable[[str], None]
) -> DataInfo:
    """Decode the data set into `out`, unless the same files are already decoded there."""
    source = _locate_source(name, path, data_root)
    file_stats = [(str(file), (stat := file.stat()).st_size, stat.st_mtime_ns) for file in source.files]

    def decode() -> dict[str, np.ndarray]:
        logger.info("Decoding %s", name)
        train, test = source.read()
        check_ranges(train.ranges, test.ranges)
        return _encode_labels(train, test)

    info = cache_dataset(out, f"{slugify(name)}-{hash_json([DECODER_VERSION, file_stats])}", decode)
    if classes is not None and info.classes != classes:
        raise BackflowError(
            f"dataset={name} has {classes} classes, but the data at {path or data_root / name} have {info.classes}. "
            "Point at a complete copy with dataset.path=PATH, or use dataset=custom for other data."
        )
    return info


def _locate_source(name: str, path: Path | None, data_root: Path) -> Source:
    subdirectories = TORCHVISION_DATASETS.get(name, ("", []))[1]
    if path:
        if source := find_source(path, *(path / subdirectory for subdirectory in subdirectories)):
            return source
        problem = "holds no data that can be read" if path.exists() else "does not exist"
        raise BackflowError(f"dataset.path={path} {problem}. Point it at {LAYOUTS}.")

    directory = data_root / name
    torchvision_paths = [root / subdirectory for root in (directory, data_root) for subdirectory in subdirectories]
    if source := find_source(directory, data_root / f"{name}.npz", *torchvision_paths):
        return source
    if name == "digits":
        return Source([], _load_digits)
    advice = f"Point at a copy with dataset.path=PATH, or with data_root=DIR if it is in DIR/{name}: {LAYOUTS}."
    if name not in TORCHVISION_DATASETS:
        raise BackflowError(f"dataset={name}: there are no data in {directory}. {advice}")
    logger.info("Downloading %s to %s", name, directory)
    try:
        _download_dataset(name, directory)
    except (OSError, RuntimeError, EOFError, HTTPException, tarfile.TarError) as error:
        problem = f"is not in {directory}, and its download failed ({error})"
        raise BackflowError(f"dataset={name} {problem}. {advice}") from error
    return _locate_source(name, directory, data_root)


def _download_dataset(name: str, directory: Path) -> None:
    """Extract into a hidden directory and then rename, so that an interrupted download is never read as data."""
    import torchvision

    class_name, (subdirectory, *_) = TORCHVISION_DATASETS[name]
    staging = directory / ".download"
    with FileLock(directory / ".download.lock"), ExitStack() as stack:
        # torchvision takes no timeout, and a firewall that drops packets would block it indefinitely.
        stack.callback(socket.setdefaulttimeout, socket.getdefaulttimeout())
        socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_S)
        if not (directory / subdirectory).exists():
            shutil.rmtree(staging / subdirectory, ignore_errors=True)
            getattr(torchvision.datasets, class_name)(staging, download=True)
            (staging / subdirectory).rename(directory / subdirectory)
            shutil.rmtree(staging)


def _load_digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))  # a stream that NumPy never changes
    images, labels = (np.split(array[order], [-DIGITS_TEST_SIZE]) for array in (digits.images, digits.target))
    return build_split(images[0], labels[0], scale=16), build_split(images[1], labels[1], scale=16)


def _encode_labels(train: Split, test: Split) -> dict[str, np.ndarray]:
    """Number the training split's classes in sorted order, and match the held-out split to them by name."""
    classes, train_y = np.unique(train.classes, return_inverse=True)
    indices = {name: index for index, name in enumerate(classes.tolist())}
    if unknown := sorted(set(test.classes.tolist()) - set(indices)):
        raise BackflowError(f"The held-out split has classes that the training split lacks: {unknown[:10]}.")
    if len(classes) < 2:
        raise BackflowError(f"The training split has one class, {classes[0]}. Expected at least two.")
    test_y = np.array([indices[name] for name in test.classes.tolist()])
    return {"train_x": train.pixels, "train_y": train_y, "test_x": test.pixels, "test_y": test_y}
