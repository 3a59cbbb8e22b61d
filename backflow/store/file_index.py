"""Which id each file of a table's directory contains. A file's name does not decide that."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_GENERATED_NAME = re.compile(r"(.*)-([0-9a-f]{12}|[0-9a-f]{18})\.parquet")


@lru_cache(maxsize=2**17)
def parse_file_name(name: str) -> tuple[str, str]:
    """Return the stem and the id in a name that backflow generates. Any other name has the id ""."""
    return (match[1], match[2]) if (match := _GENERATED_NAME.fullmatch(name)) else (Path(name).stem, "")


def index_files(directory: Path, id_column: str) -> dict[str, list[str]]:
    """Return the names of the visible files by id. An unreadable file has the id in its name.

    Each list starts with the file that backflow created, so that a copy never takes precedence over it.
    """
    try:
        with os.scandir(directory) as entries:
            listing = tuple((entry.name, _get_version(entry)) for entry in entries if not entry.name.startswith("."))
    except FileNotFoundError:
        return {}
    return _index_listing(directory, id_column, listing)


def _get_version(entry: os.DirEntry[str]) -> object:
    """A generated name is replaced by renaming, so its inode suffices. `stat` is slow on network file systems."""
    if parse_file_name(entry.name)[1]:
        return entry.inode()
    with suppress(OSError):
        return entry.stat().st_ctime_ns, entry.stat().st_size
    return None


@lru_cache(maxsize=32)
def _index_listing(directory: Path, id_column: str, listing: tuple[tuple[str, object], ...]) -> dict[str, list[str]]:
    index: dict[str, list[tuple[bool, int, str]]] = {}
    for name, version in listing:
        file_id = name_id = parse_file_name(name)[1]
        with suppress(OSError, ValueError, LookupError, pa.ArrowException):
            file_id = _read_id(f"{directory}/{name}", id_column, version)
        index.setdefault(file_id, []).append((file_id != name_id, len(name), name))
    return {file_id: [name for *_, name in sorted(ranked_names)] for file_id, ranked_names in index.items()}


@lru_cache(maxsize=2**17)
def _read_id(path: str, id_column: str, cache_key: object) -> str:
    with Path(path).open("rb") as stream:
        file = pq.ParquetFile(stream, page_checksum_verification=True)
        return str(file.read([id_column], use_threads=False)[id_column][0].as_py())
