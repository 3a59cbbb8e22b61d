"""File names, hashes, locks, format versions and atomic writes."""

import errno
import glob
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from backflow.errors import BackflowError

FORMAT_VERSION = 1  # of checkpoints, cached data sets and records; each parquet table has its own version


def is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether `error` or its cause is a lack of space, an exceeded quota or an exceeded file size limit."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return is_full or bool(error and is_disk_full_error(error.__cause__))


def is_disk_full(directory: Path) -> bool:
    return directory.is_dir() and (usage := shutil.disk_usage(directory)).total > 0 and usage.free < 2**16


def add_format_version(metadata: dict[str, Any], version: int = FORMAT_VERSION) -> dict[str, Any]:
    return metadata | {"format_version": version}


def check_version(path: Path, metadata: Any, max_version: int = FORMAT_VERSION) -> dict[str, Any]:
    """Return a file's `metadata`, after checking that its `format_version` is from 1 to `max_version`."""
    version = metadata.get("format_version") if isinstance(metadata, dict) else None
    if not isinstance(version, int) or version < 1:
        raise BackflowError(f"{path} was not written by backflow (format_version={version!r}). Move it elsewhere.")
    if version > max_version:
        raise BackflowError(
            f"{path} has format version {version}, and this release reads up to {max_version}. Upgrade backflow."
        )
    return metadata


def hash_json(value: Any, length: int = 12) -> str:
    """Hash JSON-like data. Key order is ignored, and an integer of under 16 characters equals its float."""
    normalised = json.loads(json.dumps(value), parse_int=lambda text: float(text) if len(text) < 16 else int(text))
    return hashlib.sha256(json.dumps(normalised, sort_keys=True).encode()).hexdigest()[:length]


def slugify(*names: str) -> str:
    """Convert arbitrary text to a file name. It never starts with `.` or `_`, which parquet readers skip."""
    return "-".join(re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:32] or "x" for name in names)


def get_lock(out: Path, name: str) -> FileLock:
    """Return a lock shared by all processes that use `out`. The OS releases it when its holder exits."""
    return FileLock(out / "locks" / f"{name}.lock")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, and rename it to `path` once it is completely written and synced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temp_path
        with temp_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        temp_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, os.strerror(error.errno) if error.errno else str(error), str(path)) from error
    finally:
        temp_path.unlink(missing_ok=True)


def remove_temp_files(path: Path) -> None:
    """Delete the temporary files of killed writers of `path`. The caller must hold the lock of `path`."""
    for temp_path in path.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(path.name)}"):
        temp_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
