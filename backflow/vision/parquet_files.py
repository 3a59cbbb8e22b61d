"""Finding the parquet files of each split, and checking from their names that they are one complete series."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from backflow.errors import BackflowError
from backflow.vision.directories import check_symlink, list_visible
from backflow.vision.splits import HELD_OUT_SPLITS, SPLIT_NAMES

HASH_PATTERN = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}"  # Spark adds a UUID, and the Hub a hash
# In order of precedence. Any other number, as in train_v2 or train_160px, distinguishes versions and not parts.
PART_PATTERNS = (
    r"(?P<index>\d+)[-_]?of[-_]?(?P<count>\d+)",
    r"(?<![a-z])(part|shard|chunk)[-_.]?(?P<index>\d+)",
    r"(?<![a-z\d])(?P<index>0\d{2,})(?![a-z\d])",
)
# One file with such a number, as in train_2024, is a whole split. Several must be numbered from 0.
AMBIGUOUS_PART_PATTERN = rf"(^|{'|'.join(SPLIT_NAMES)}|data|batch)[-_.]?(?P<index>\d+)(?![a-z\d])"


class PartName(NamedTuple):
    series: tuple[Path, str, int | None]  # the directory, the rest of the name, and the part count if it is stated
    part_index: int


def _get_split_names(name: str) -> set[str]:
    return set(re.split(r"[^a-z]+", name.lower())) & set(SPLIT_NAMES)


def list_split_files(root: Path) -> dict[str, list[Path]]:
    """Group the files in `root` and its subdirectories by the split in their name, or else in their directory's."""
    entries = list_visible(root)
    entries += [entry for directory in entries if directory.is_dir() for entry in list_visible(directory)]
    files: dict[str, list[Path]] = {}
    for entry in entries:
        # Spark writes train.parquet as a directory of parts.
        if entry.suffix.lower() == ".parquet" and not entry.is_dir():
            directory_name = "" if entry.parent == root else entry.parent.name
            for split in _get_split_names(entry.stem) or _get_split_names(directory_name):
                files.setdefault(split, []).append(entry)
    return files


def find_split_files(root: Path) -> tuple[list[Path], list[Path]] | None:
    """Return the files of the training and the held-out split, or None if `root` lacks either."""
    files = list_split_files(root)
    held_out = next((name for name in HELD_OUT_SPLITS if name in files), None)
    if "train" not in files or held_out is None:
        return None
    train, test = files["train"], files[held_out]
    if ambiguous := set(train) & set(test):
        raise BackflowError(f"{min(ambiguous)} matches both the training and the held-out split. Rename it.")
    for entry in list_visible(root):
        if _get_split_names(entry.name) & {"train", *HELD_OUT_SPLITS[: HELD_OUT_SPLITS.index(held_out) + 1]}:
            check_symlink(entry)
    _check_split_complete(train)
    _check_split_complete(test)
    return train, test


def _parse_part_name(file: Path, has_other_parts: bool) -> PartName:
    stem = re.sub(HASH_PATTERN, "", file.stem.lower())
    for pattern in (*PART_PATTERNS, AMBIGUOUS_PART_PATTERN) if has_other_parts else PART_PATTERNS:
        if match := re.search(pattern, stem):
            rest, count = f"{stem[: match.start('index')]}#{stem[match.end() :]}", match.groupdict().get("count")
            return PartName((file.parent, rest, int(count) if count else None), int(match["index"]))
    return PartName((file.parent, stem, None), 0)


def _check_split_complete(files: Sequence[Path]) -> None:
    parts: dict[int, Path] = {}
    series = _parse_part_name(files[0], len(files) > 1).series
    for file in files:
        check_symlink(file)
        name = _parse_part_name(file, len(files) > 1)
        if name.series != series or name.part_index in parts:
            other = parts[name.part_index] if name.series == series else files[0]
            raise BackflowError(
                f"{other} and {file} are not parts of one split, which has the files "
                f"{', '.join(map(str, files[:10]))}. Keep one version under dataset.path, or point at its directory."
            )
        parts[name.part_index] = file
    stated_count = series[2]
    if stated_count and stated_count != len(files):
        raise BackflowError(f"{files[0]} is one of {stated_count} parts, but its directory has {len(files)}.")
    # Without a stated count, a series from 1 cannot be distinguished from one whose first part is missing.
    first_index = 1 if stated_count and 0 not in parts else 0
    if missing := set(range(first_index, first_index + len(files))) - parts.keys():
        raise BackflowError(
            f"{parts[max(parts)]} is numbered {max(parts)}, but part {min(missing)} of its split is missing. Restore "
            "it, number the parts from 0, or keep one file if the numbers denote versions."
        )
