"""Replacement of a report's files. A file is replaced or deleted only if its content is what a report wrote."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from backflow.errors import BackflowError
from backflow.logs import get_logger
from backflow.report.formatting import format_list
from backflow.store.filesystem import remove_temp_files, write_atomically

logger = get_logger(__name__)
PAGE = "report.html"
MANIFEST = "summary/.written"  # one line per generated file: its name, a tab and the hash of its content

Entry = tuple[str, str]  # a path relative to `out`, and a content hash


def replace_files(out: Path, contents: Mapping[str, bytes]) -> None:
    """Write `contents`, by path relative to `out`, and delete the other files of the previous report.

    If a file that no report wrote has one of these paths, raise before anything is written.
    """
    previous, unverified = _read_manifest(out)
    current = {(name, _hash_content(content)) for name, content in contents.items()}
    names = {PAGE, *(f"{path.parent.name}/{path.name}" for path in [*out.glob("figures/*"), *out.glob("summary/*")])}
    listed = names & {name for name, _ in previous | current}
    stored = {name: _hash_path(out / name) for name in listed if os.path.lexists(out / name)}
    foreign = {name for name, digest in stored.items() if (name, digest) not in previous | current}
    if conflicts := sorted(foreign & contents.keys()):
        raise BackflowError(
            f"The report was not written, because it would overwrite files in {out} that backflow did not write or "
            f"that were edited: {format_list(conflicts, limit=8)}. Move or delete them, and run the command again."
        )
    for name in sorted(unverified & stored.keys()):
        if (name, stored[name]) not in current:
            backup = _copy_to_backup(out / name)
            logger.warning("Warning: %s may have been edited, so it was copied to %s.", name, backup)
    _write_manifest(out, previous | current)  # first, in case the process is killed
    for name, content in contents.items():
        _write_file(out / name, content)
    for name in stored.keys() - foreign - contents.keys():
        (out / name).unlink()
    _write_manifest(out, current)


def _read_manifest(out: Path) -> tuple[set[Entry], set[str]]:
    """Return the entries, and the names of the files whose content may not be the generated one.

    Version 0.1 listed no hashes and omitted the page. It wrote the manifest last, so a newer file may have been edited.
    """
    if not (path := out / MANIFEST).exists():
        return set(), set()
    lines = [line.partition("\t") for line in path.read_text(encoding="utf-8", errors="replace").splitlines()]
    if any(digest for *_, digest in lines):
        return {(name, digest) for name, _, digest in lines}, set()
    names = [name for name in (PAGE, *(name for name, *_ in lines)) if (out / name).is_file()]
    newer = {name for name in names if (out / name).stat().st_mtime_ns > path.stat().st_mtime_ns}
    return {(name, _hash_path(out / name)) for name in names}, newer


def _write_manifest(out: Path, entries: Iterable[Entry]) -> None:
    _write_file(out / MANIFEST, "\n".join(f"{name}\t{digest}" for name, digest in sorted(entries)).encode())


def _copy_to_backup(path: Path) -> Path:
    candidates = (path.with_name(f"{path.stem}.backup{index}{path.suffix}") for index in itertools.count(1))
    backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    shutil.copy2(path, backup)
    return backup


def _hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _hash_path(path: Path) -> str:
    return _hash_content(path.read_bytes()) if path.is_file() else "not a file"


def _write_file(path: Path, content: bytes) -> None:
    remove_temp_files(path)
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(content)
