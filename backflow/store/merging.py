"""Joining output directories. `OutputMerger` checks every file before it writes any."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from backflow.errors import BackflowError, collect_errors
from backflow.store import sweeps
from backflow.store.arrays import read_arrays, read_metadata
from backflow.store.catalog import TABLES
from backflow.store.file_index import parse_file_name
from backflow.store.filesystem import get_lock, slugify, write_atomically
from backflow.store.shards import SHARDS, find_setup_conflicts
from backflow.store.tables import ParquetTable

LOCK_PREFIX_BY_ARRAY_DIRECTORY = {"data": "data", "checkpoints": "checkpoint"}
LOG_DIRECTORIES = ("logs", "slurm")
MERGED_DIRECTORIES = (*(t.directory_name for t in TABLES), *LOCK_PREFIX_BY_ARRAY_DIRECTORY, "sweeps", "jobs")
CHECKPOINT_ADVICE = (
    "One base was trained twice with different results, as on two machines. Move one of the two files elsewhere; "
    "rows that started from it are still merged, but their seed cannot be extended."
)


class OutputMerger:
    """Adds what `sources` contain to `out`. It modifies no source, and no result that `out` already has."""

    def __init__(self, sources: Sequence[Path], out: Path) -> None:
        for source in sources:
            if not any((source / name).is_dir() for name in MERGED_DIRECTORIES):
                raise BackflowError(f"{source} is not an output directory: expected shards/ or other results in it.")
        self.out, self.directories = out, list(dict.fromkeys([out, *sources]))

    def merge(self) -> dict[str, int]:
        """Return the number of added rows or files, by the name of the subdirectory."""
        if problems := self._find_problems():
            raise BackflowError("\n".join([*problems, f"Nothing was written to {self.out}."]))
        counts = {name: self._copy_arrays(name, prefix) for name, prefix in LOCK_PREFIX_BY_ARRAY_DIRECTORY.items()}
        counts |= {table.directory_name: self._merge_table(table) for table in TABLES}
        for name in LOG_DIRECTORIES:
            self._merge_logs(name)
        return counts | {name: self._copy_newest_records(name) for name in ("jobs", "sweeps")}

    def list_skipped_paths(self) -> list[Path]:
        """Return the entries of the sources that are not merged, such as reports and the user's own files."""
        known_names = {*MERGED_DIRECTORIES, *LOG_DIRECTORIES, "locks", "hydra"}
        paths = [path for source in self.directories[1:] for path in sorted(source.glob("[!.]*"))]
        return [path for path in paths if path.name not in known_names and path not in self.directories]

    def _find_problems(self) -> list[str]:
        problems: list[str] = []
        for table in TABLES:
            for file_id in self._list_ids(table):
                with collect_errors(problems):
                    table.read_group(file_id, *self.directories)
        conflicts = [] if problems else find_setup_conflicts(*map(SHARDS.read_all, self.directories))
        problems += [message for first, second, message in conflicts if first.parent != second.parent]
        for name in LOCK_PREFIX_BY_ARRAY_DIRECTORY:
            for _, paths in self._group_files(name, "*.safetensors"):
                with collect_errors(problems):
                    _check_arrays_equal(paths, CHECKPOINT_ADVICE if name == "checkpoints" else "Delete one of the two.")
        for directory in self.directories:
            for sweep_id in sweeps.read_sweep_times(directory):
                with collect_errors(problems):
                    sweeps.read_sweep(directory, sweep_id)
        return list(dict.fromkeys(problems))

    def _list_ids(self, table: ParquetTable) -> list[str]:
        return sorted({file_id for directory in self.directories for file_id in table.index_files(directory)})

    def _group_files(self, directory_name: str, pattern: str) -> Iterator[tuple[Path, list[Path]]]:
        """Yield each destination and the files of its name, starting with the destination if that exists."""
        paths_by_name: dict[str, list[Path]] = {}
        for directory in self.directories:
            for path in sorted((directory / directory_name).glob(f"[!.]{pattern}")):
                paths_by_name.setdefault(path.name, []).append(path)
        return ((self.out / directory_name / name, paths) for name, paths in paths_by_name.items())

    def _copy_arrays(self, directory_name: str, lock_prefix: str) -> int:
        file_count = 0
        for destination, paths in self._group_files(directory_name, "*.safetensors"):
            if destination not in paths:
                with get_lock(self.out, f"{lock_prefix}-{destination.stem}"):
                    if destination.exists():  # a running job has just written it
                        _check_arrays_equal([destination, paths[0]], "Run the merge again once no job is running.")
                    else:
                        _copy_file(paths[0], destination)
                        file_count += 1
        return file_count

    def _merge_table(self, table: ParquetTable) -> int:
        row_count = 0
        for file_id in self._list_ids(table):
            joined, stored = table.read_group(file_id, *self.directories), table.read_group(file_id, self.out)
            added_count = (len(joined.rows) if joined else 0) - (len(stored.rows) if stored else 0)
            if joined and (added_count or not stored or joined.metadata != stored.metadata):
                stem = "-".join(map(slugify, parse_file_name(joined.path.name)[0].split("-")[:6]))
                table.merge_rows(self.out, stem, joined.rows.to_pandas(), joined.metadata)
                row_count += added_count
        return row_count

    def _merge_logs(self, directory_name: str) -> None:
        for destination, paths in self._group_files(directory_name, "*.log"):
            content = b""
            for text in map(Path.read_bytes, paths):
                content = content if text in content else text if text.startswith(content) else content + text
            if not destination.exists() or content != destination.read_bytes():
                with write_atomically(destination) as temp_path:
                    temp_path.write_bytes(content)

    def _copy_newest_records(self, directory_name: str) -> int:
        file_count = 0
        for destination, paths in self._group_files(directory_name, "*.json"):
            newest = max(paths, key=lambda path: path.stat().st_mtime_ns)
            if newest != destination and not destination.name.startswith(f"{sweeps.REPORT_JOB_ID}."):
                file_count += destination not in paths
                _copy_file(newest, destination)
        return file_count


def _check_arrays_equal(paths: Sequence[Path], advice: str) -> None:
    for path in paths:
        read_metadata(path)  # validates the header, the size and the format version
    expected = read_arrays(paths[0]) if len(paths) > 1 else {}
    for path in paths[1:]:
        actual = read_arrays(path)
        names = sorted(expected.keys() | actual.keys())
        if name := next((n for n in names if not _is_identical(expected.get(n), actual.get(n))), None):
            raise BackflowError(f"{paths[0]} and {path} differ in the array {name}. {advice}")


def _is_identical(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    return first is not None and second is not None and np.array_equal(first, second, equal_nan=True)


def _copy_file(source: Path, destination: Path) -> None:
    """Keep the modification time, which orders the sweep records."""
    with write_atomically(destination) as temp_path:
        shutil.copyfile(source, temp_path)
        os.utime(temp_path, ns=(source.stat().st_atime_ns, source.stat().st_mtime_ns))
