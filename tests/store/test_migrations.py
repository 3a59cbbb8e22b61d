"""Format migrations, tested with tables that add columns to the released files in tests/compatibility/fixture."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import backflow
from backflow import BackflowError
from backflow.store import kernel, shards, studies
from backflow.store.tables import ParquetTable

RELEASED_OUTPUT = Path(__file__).parents[1] / "compatibility" / "fixture" / "output"
TABLES = {
    table.directory_name: table
    for module in (shards, studies, kernel)
    for table in vars(module).values()
    if isinstance(table, ParquetTable)
}


def add_column(table, name, dtype, value):
    """Return the next format version of `table`, with the new column before the existing ones."""
    schema = table.schema.insert(0, pa.field(name, dtype))
    return replace(table, schema=schema, migrations=(*table.migrations, {name: value}))


CURRENT = shards.SHARDS
NEXT = add_column(CURRENT, "weight", pa.float64(), 2.0)
AFTER_NEXT = add_column(NEXT, "weighted_d1", pa.float64(), lambda rows: pc.multiply(rows["weight"], rows["d1"]))


@pytest.fixture
def output_directory(tmp_path):
    shutil.copytree(RELEASED_OUTPUT / "shards", tmp_path / "shards")
    return tmp_path


def list_shards(output_directory):
    return sorted((output_directory / "shards").iterdir())


def append_row(table, path, repeat=99, **columns):
    """Merge a copy of the first row of the shard at `path` into it, under a new repeat index."""
    row = table.read_file(path)[0].to_pandas().head(1).assign(repeat=repeat, **columns)
    assert table.merge_rows(path.parents[1], "unused", row, {}) == path


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("value", ["default", None])
def test_released_files_of_every_table_gain_added_column(name, value):
    table = TABLES[name]
    current = table.read_all(RELEASED_OUTPUT)
    migrated = add_column(table, "added", pa.string(), value).read_all(RELEASED_OUTPUT)
    assert current.problems == migrated.problems == []
    assert len(current.rows) == len(pd.read_parquet(RELEASED_OUTPUT / name))
    assert pa.array(migrated.rows["added"]).to_pylist() == [value] * len(current.rows)
    pd.testing.assert_frame_equal(migrated.rows.drop(columns="added"), current.rows, check_exact=True)


def test_every_read_path_applies_migrations_without_modifying_files(output_directory, monkeypatch):
    contents = {path: path.read_bytes() for path in list_shards(output_directory)}
    table, _ = AFTER_NEXT.read_file(min(contents))
    group, expected = table["group"][0].as_py(), [2 * d1 for d1 in table["d1"].to_pylist()]
    assert table.schema.equals(AFTER_NEXT.schema)
    assert table["weighted_d1"].to_pylist() == expected
    assert AFTER_NEXT.read_rows(output_directory, group)["weighted_d1"].tolist() == expected
    assert [value for (value,) in AFTER_NEXT.read_columns(output_directory, group, "weighted_d1")] == expected
    monkeypatch.setattr(shards, "SHARDS", AFTER_NEXT)
    rows = backflow.load(output_directory)
    assert rows["weighted_d1"].equals(2 * rows["d1"])
    assert {path: path.read_bytes() for path in list_shards(output_directory)} == contents


def test_merge_writes_current_version_and_keeps_stored_values(output_directory):
    path = list_shards(output_directory)[0]
    stored_rows, stored_metadata = CURRENT.read_file(path)
    append_row(NEXT, path, weight=3.0)
    assert pq.read_schema(path).equals(NEXT.schema)
    table, metadata = NEXT.read_file(path)
    assert metadata == stored_metadata | {"format_version": CURRENT.format_version + 1}
    old_rows = table.filter(pc.field("repeat") != 99)
    assert old_rows.select(stored_rows.column_names).equals(stored_rows)
    assert set(old_rows["weight"].to_pylist()) == {2.0}
    assert table.filter(pc.field("repeat") == 99)["weight"].to_pylist() == [3.0]


def test_intermediate_version_gets_only_later_migrations(output_directory):
    append_row(NEXT, list_shards(output_directory)[0], weight=3.0)
    rows = AFTER_NEXT.read_all(output_directory).rows
    assert rows["weight"].tolist() == [3.0 if repeat == 99 else 2.0 for repeat in rows["repeat"]]
    assert rows["weighted_d1"].equals(rows["weight"] * rows["d1"])


@pytest.mark.parametrize("file_index", [0, -1])
def test_pandas_reads_directory_of_mixed_versions(output_directory, file_index):
    paths = list_shards(output_directory)
    append_row(AFTER_NEXT, paths[file_index])
    append_row(NEXT, paths[1])
    columns, key = pq.read_schema(paths[2]).names, list(CURRENT.key)
    expected = AFTER_NEXT.read_all(output_directory).rows[columns].sort_values(key, ignore_index=True)
    actual = pd.read_parquet(output_directory / "shards")[columns].sort_values(key, ignore_index=True)
    assert len(actual) == len(pd.read_parquet(RELEASED_OUTPUT / "shards")) + 2
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_copy_in_earlier_version_adds_no_rows(output_directory):
    path = list_shards(output_directory)[0]
    shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    append_row(NEXT, path)
    contents = NEXT.read_all(output_directory)
    assert contents.problems == []
    assert len(contents.rows) == len(pd.read_parquet(RELEASED_OUTPUT / "shards")) + 1


def test_newer_version_is_rejected_and_not_overwritten(output_directory):
    path = list_shards(output_directory)[0]
    rows = CURRENT.read_file(path)[0].to_pandas()
    append_row(NEXT, path)
    contents, version = path.read_bytes(), CURRENT.format_version
    message = f"{path.name} has format version {version + 1}, and this release reads up to {version}"
    with pytest.raises(BackflowError, match=message):
        backflow.load(output_directory)
    with pytest.raises(BackflowError, match=message):
        CURRENT.merge_rows(output_directory, "unused", rows, {})
    assert path.read_bytes() == contents


def test_added_column_without_migration_rejects_stored_files(output_directory):
    table = replace(NEXT, migrations=CURRENT.migrations)
    with pytest.raises(BackflowError, match=r"expected at least 1 row of \(weight: double, .* found \d+ of \(group"):
        table.read_file(list_shards(output_directory)[0])
