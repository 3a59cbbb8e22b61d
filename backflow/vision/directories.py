"""Listing the directories of a data set, so that no symlink silently repeats or drops images."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from backflow.errors import BackflowError
from backflow.logs import get_logger
from backflow.vision.splits import to_nfc

logger = get_logger(__name__)


def list_visible(directory: Path) -> list[Path]:
    entries = (entry for entry in directory.iterdir() if not entry.name.startswith("."))
    return sorted(entries, key=lambda entry: to_nfc(entry.name))


def check_symlink(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise BackflowError(f"{path} is a dangling symlink to {path.readlink()}. Restore its target, or remove it.")


def _walk_files(directory: Path, visited: dict[Path, Path]) -> Iterator[Path]:
    """`visited` maps each resolved directory to the path by which it was first reached."""
    if (first_path := visited.setdefault(directory.resolve(), directory)) != directory:
        raise BackflowError(
            f"{directory} and {first_path} are the same directory, so its images would be read more than once. "
            "Remove the symlink."
        )
    for entry in list_visible(directory):
        if entry.is_dir():
            yield from _walk_files(entry, visited)
        else:
            check_symlink(entry)  # whatever its suffix, since its target may have been a directory
            yield entry


def list_labelled_images(directory: Path) -> dict[Path, str]:
    """Map each image file of a split to its class name."""
    # Pillow registers these formats but cannot decode an image from them, so their files are ignored. It does not
    # register HEIC or JPEG XL, but those are images, so they must raise an error instead of being skipped.
    ignored_formats = {"PDF", "HDF5", "MPEG", "BUFR", "GRIB"}
    suffixes = {suffix for suffix, name in Image.registered_extensions().items() if name not in ignored_formats}
    suffixes |= {".heic", ".heif", ".jxl"}
    # The parent counts as visited, so that a symlink to it is reported before any other split is traversed.
    visited = {directory.resolve().parent: directory.resolve().parent}
    images = {}
    for file in _walk_files(directory, visited):
        if file.suffix.lower() in suffixes:
            if file.parent == directory:
                raise BackflowError(f"{file} is not in a class directory. Move it to {directory}/<class>/.")
            images[file] = to_nfc(file.relative_to(directory).parts[0])
    if not images:
        raise BackflowError(f"{directory} has no images. Expected files such as {directory}/<class>/1.png.")
    class_names = set(images.values())
    for entry in list_visible(directory):
        if entry.is_dir() and to_nfc(entry.name) not in class_names:
            logger.warning("%s has no file with an image suffix, so it is not a class of its split.", entry)
    return images
