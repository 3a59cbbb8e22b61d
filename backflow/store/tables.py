"""A flat directory of parquet files that concurrent jobs can write: one file per id, and any copied files."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from backflow.errors import BackflowError, collect_errors
from backflow.store.conflicts import LABEL_COLUMNS, TableFile, check_files_agree
from backflow.store.file_index import index_files
from backflow.store.filesystem import add_format_version, check_version, get_lock, remove_temp_files, write_atomically
from backflow.store.migrations import Migration, apply_migrations, get_previous_schema
from backflow.store.start_hashes import drop_replaced_rows, select_matching_rows

METADATA_KEY = b"backflow"

Metadata = dict[str, Any]
# Maps (stored rows, stored metadata, new rows) to the rows to add. It raises if the new rows conflict.
Reconcile = Callable[[pd.DataFrame, Metadata, pd.DataFrame], pd.DataFrame]


@dataclass
class TableContents:
    """The rows of a directory. `problems` has an error message for each file that could not be read."""

    rows: pd.DataFrame
    metadata: dict[str, Metadata] = field(default_factory=dict)  # by id
    problems: list[str] = field(default_factory=list)
    paths: dict[str, Path] = field(default_factory=dict)  # by id
    stale_counts: dict[str, int] = field(default_factory=dict)  # the number of omitted stale rows, by id


@dataclass(frozen=True)
class ParquetTable:
    directory_name: str
    schema: pa.Schema
    key: tuple[str, ...]  # the first column is the file's id; the key is unique
    migrations: tuple[Migration, ...] = ()  # from format version 1 to 2, from 2 to 3, and so on
    # The table that records each seed's checkpoint. A row from any other checkpoint is stale, and is never read.
    parent: "ParquetTable | None" = None

    @property
    def format_version(self) -> int:
        return len(self.migrations) + 1

    def make_empty_frame(self) -> pd.DataFrame:
        return self.schema.empty_table().to_pandas()

    def index_files(self, out: Path) -> dict[str, list[str]]:
        return index_files(out / self.directory_name, self.key[0])

    def find_files(self, out: Path, file_id: str) -> list[Path]:
        return [out / self.directory_name / name for name in self.index_files(out).get(file_id, ())]

    def find_file(self, out: Path, file_id: str) -> Path | None:
        """Return the file to which new rows of `file_id` are added."""
        return next(iter(self.find_files(out, file_id)), None)

    def read_group(self, file_id: str, *output_directories: Path) -> TableFile | None:
        """Return the union of one id's files under the path of the first, or raise if any two of them conflict."""
        paths = [path for out in output_directories for path in self.find_files(out, file_id)]
        files = [TableFile(path, *self.read_file(path)) for path in paths]
        return self._join_files(self._drop_stale_rows(files, file_id, output_directories))

    def read_rows(self, out: Path, file_id: str) -> pd.DataFrame:
        stored = self.read_group(file_id, out)
        return stored.rows.to_pandas() if stored else self.make_empty_frame()

    def read_columns(self, out: Path, file_id: str, *names: str) -> Iterator[tuple[Any, ...]]:
        """Yield the columns `names` of one id's rows as tuples, which is much faster than building a data frame."""
        if stored := self.read_group(file_id, out):
            yield from zip(*stored.rows.select(names).to_pydict().values(), strict=True)

    def read_file(self, path: Path) -> tuple[pa.Table, Metadata]:
        """Validate a file's checksums, version and schema. Return its rows, in the current schema, and its metadata."""
        try:
            with path.open("rb") as stream:
                table = pq.ParquetFile(stream, page_checksum_verification=True).read(use_threads=False)
            metadata = json.loads((table.schema.metadata or {}).get(METADATA_KEY, "{}"))
        except (OSError, ValueError, pa.ArrowException) as error:
            raise BackflowError(f"{path} is corrupt or is not parquet ({error}). Move it elsewhere.") from error
        version = check_version(path, metadata, self.format_version)["format_version"]
        migrations = self.migrations[version - 1 :]
        expected = get_previous_schema(self.schema, migrations)
        if not table.schema.equals(expected) or not table.num_rows:
            raise BackflowError(
                f"{path} has invalid contents: expected at least 1 row of ({_format_schema(expected)}), "
                f"found {table.num_rows} of ({_format_schema(table.schema)}). Move it elsewhere."
            )
        if (id_count := len(table[self.key[0]].unique())) > 1:
            raise BackflowError(f"{path} has rows of {id_count} groups, expected 1. Move it elsewhere.")
        return apply_migrations(table.replace_schema_metadata(), self.schema, migrations), metadata

    def read_all(self, out: Path) -> TableContents:
        """Read every file. A row that several files have is returned once. An id whose files conflict is omitted."""
        tables, contents = [self.schema.empty_table()], TableContents(self.make_empty_frame())
        for file_id, names in sorted(self.index_files(out).items(), key=lambda item: (len(item[1][0]), item[1][0])):
            files = []
            for path in (out / self.directory_name / name for name in names):
                with collect_errors(contents.problems):
                    files.append(TableFile(path, *self.read_file(path)))
            with collect_errors(contents.problems):
                current_files = self._drop_stale_rows(files, file_id, [out])
                if stale_count := sum(len(f.rows) for f in files) - sum(len(f.rows) for f in current_files):
                    contents.stale_counts[file_id] = stale_count
                if group := self._join_files(current_files):
                    tables.append(group.rows)
                    contents.metadata[file_id], contents.paths[file_id] = group.metadata, group.path
        return replace(contents, rows=pa.concat_tables(tables).to_pandas())

    def _drop_stale_rows(self, files: list[TableFile], file_id: str, directories: Sequence[Path]) -> list[TableFile]:
        if not (files and self.parent):
            return files
        parent = None
        with suppress(BackflowError):  # reading the parent table reports it
            parent = self.parent.read_group(file_id, *directories)
        if not parent:
            return []
        files = [file._replace(rows=select_matching_rows(file.rows, parent.rows)) for file in files]
        return [file for file in files if file.rows.num_rows]

    def _join_files(self, files: list[TableFile]) -> TableFile | None:
        if len(files) < 2:
            return next(iter(files), None)
        check_files_agree(files, self.key)
        rows = pa.concat_tables(file.rows for file in files).to_pandas()
        rows = rows.assign(**{name: rows[name][0] for name in LABEL_COLUMNS if name in rows and len(rows)})
        return TableFile(files[0].path, self._sort_unique(rows), reduce(_merge_metadata, (f.metadata for f in files)))

    def _sort_unique(self, rows: pd.DataFrame) -> pa.Table:
        unique_rows = rows.drop_duplicates(list(self.key)).sort_values(list(self.key))
        return pa.Table.from_pandas(unique_rows, self.schema, preserve_index=False).replace_schema_metadata()

    def merge_rows(
        self, out: Path, stem: str, rows: pd.DataFrame, metadata: Metadata, reconcile: Reconcile | None = None
    ) -> Path:
        """Add the rows that no file of their id has to its first file, or else to a new `<stem>-<id>.parquet`.

        That file is written in the current format version. Stored rows and metadata values are kept, except stale rows
        of the seeds in `rows`. Top-level lists and dicts in the metadata gain the new items.
        """
        file_id, key = rows[self.key[0]].iloc[0], list(self.key)
        with get_lock(out, f"{self.directory_name}-{file_id}"):
            files = [TableFile(path, *self.read_file(path)) for path in self.find_files(out, file_id)]
            path = files[0].path if files else out / self.directory_name / f"{stem}-{file_id}.parquet"
            if self.parent:
                files = [file._replace(rows=drop_replaced_rows(file.rows, rows)) for file in files]
            if stored := self._join_files(files):
                stored_rows = stored.rows.to_pandas()
                rows = reconcile(stored_rows, stored.metadata, rows) if reconcile else rows
                rows = rows[~pd.MultiIndex.from_frame(rows[key]).isin(pd.MultiIndex.from_frame(stored_rows[key]))]
                metadata = _merge_metadata(stored.metadata, metadata)
            parts = [*(file.rows for file in files[:1]), pa.Table.from_pandas(rows, self.schema, preserve_index=False)]
            if not (table := self._sort_unique(pa.concat_tables(parts).to_pandas())).num_rows:
                return path  # all its rows are stale, and other files have the new ones
            encoded = {METADATA_KEY: json.dumps(add_format_version(metadata, self.format_version))}
            remove_temp_files(path)
            with write_atomically(path) as temp_path, temp_path.open("wb") as stream:
                pq.write_table(table.replace_schema_metadata(encoded), stream, write_page_checksum=True)
        return path


def _format_schema(schema: pa.Schema) -> str:
    return ", ".join(f"{column.name}: {column.type}" for column in schema)


def _merge_metadata(stored: Metadata, new: Metadata) -> Metadata:
    merged = {key: value for key, value in new.items() if key != "family"} | stored  # a group keeps its family
    for key in stored.keys() & new.keys():
        if isinstance(stored[key], list):
            merged[key] = stored[key] + [item for item in new[key] if item not in stored[key]]
        elif isinstance(stored[key], dict):
            merged[key] = new[key] | stored[key]
    if "metrics" in stored and "metrics" in new:  # a longer hash also covers the imported modules
        merged["metrics"] |= {
            name: value for name, value in new["metrics"].items() if value.startswith(merged["metrics"][name])
        }
    return merged
