import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import backflow
from backflow import BackflowError
from backflow.store.checkpoints import Checkpoint
from backflow.store.filesystem import hash_json
from backflow.store.shards import NAME_COLUMNS, SHARDS, Group, GroupWriter
from backflow.store.start_hashes import check_start_hashes


def write_shard(out, repeats, delta=0.5, start_hash="first", name="x", k=1):
    group = Group(names=dict.fromkeys(NAME_COLUMNS, name), settings={"k": k}, break_settings={})
    rows = pd.DataFrame({"repeat": repeats}).assign(run="", seed=0, metric="tv", status="ok", start_hash=start_hash)
    rows = rows.assign(
        **dict.fromkeys(["d1", "d2", "delta", "tv_delta", "lr_scale", "update_ratio", "base_accuracy"], delta)
    )
    return GroupWriter(out, group, {}).write(SHARDS, rows.assign(base_quality="ok", device="cpu", threads=1))


def update_metadata(path, **changes):
    table = pq.read_table(path)
    metadata = json.loads(table.schema.metadata[b"backflow"]) | changes
    pq.write_table(table.replace_schema_metadata({"backflow": json.dumps(metadata)}), path)


def test_merge_keeps_stored_rows_and_names(tmp_path):
    assert write_shard(tmp_path, [0, 1]) == write_shard(tmp_path, [1, 2], delta=0.25, name="renamed")
    rows = backflow.load(tmp_path)
    assert rows.delta.tolist() == [0.5, 0.5, 0.25] and set(rows.model) == {"x"}


def test_concurrent_writes_are_atomic_and_store_each_row_once(tmp_path):
    write_shard(tmp_path, [0])
    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write_shard, tmp_path, [repeat, repeat + 1]) for repeat in range(16)]
        while not all(writer.done() for writer in writers):
            assert backflow.load(tmp_path).repeat.is_unique
    assert len({writer.result() for writer in writers}) == 1
    assert pd.read_parquet(tmp_path / "shards").repeat.tolist() == list(range(17))


def test_rows_from_two_checkpoints_are_rejected(tmp_path):
    write_shard(tmp_path, [0])
    with pytest.raises(BackflowError, match="never mixed"):
        write_shard(tmp_path, [1], start_hash="second")
    shutil.copy(
        write_shard(tmp_path / "other", [1], start_hash="second"), tmp_path / "shards" / f"{'long name ' * 5}.parquet"
    )
    with pytest.raises(BackflowError, match="from a different checkpoint"):
        backflow.load(tmp_path)


def test_start_hash_error_names_unit_hashes_and_source():
    check_start_hashes({"seed 0": "a"}, {"seed 0": "a", "seed 1": "b"}, "base.safetensors", "Use other seeds.")
    expected = r"seed 0 has changed: expected start_hash=a, .* found b in base.safetensors. Use other seeds."
    with pytest.raises(BackflowError, match=expected):
        check_start_hashes({"seed 0": "a"}, {"seed 0": "b"}, "base.safetensors", "Use other seeds.")


def test_copied_shard_adds_no_rows(tmp_path):
    path = write_shard(tmp_path, [0, 1])
    shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    assert len(backflow.load(tmp_path)) == 2


def test_temp_file_of_killed_writer_is_ignored_then_removed(tmp_path):
    path = write_shard(tmp_path, [0])
    path.with_name(f".1234abcd.{path.name}").write_bytes(path.read_bytes()[:999])
    assert len(pd.read_parquet(path.parent)) == len(backflow.load(tmp_path)) == 1
    write_shard(tmp_path, [1])
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["_hidden", ".hidden", "../../up", "猫", "a" * 300])
def test_group_name_gives_visible_file_in_shards_directory(tmp_path, name):
    assert write_shard(tmp_path, [0], name=name).parent == tmp_path / "shards"
    assert pd.read_parquet(tmp_path / "shards").model.tolist() == [name]


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "is corrupt or is not parquet"),
        (lambda path: path.write_text("plain text"), "is corrupt or is not parquet"),
        (lambda path: (path.unlink(), path.mkdir()), "is corrupt or is not parquet"),
        (lambda path: pq.write_table(pa.table({"a": [1]}), path), "was not written by backflow"),
        (lambda path: update_metadata(path, format_version=0), "was not written by backflow"),
        (
            lambda path: pq.write_table(pq.read_table(path).drop(["d1"]), path),
            r"has invalid contents: expected at least 1 row of .* d1: double, .* found 1 of",
        ),
        (lambda path: update_metadata(path, format_version=3), "has format version 3, and this release reads up to 2"),
    ],
)
def test_invalid_file_is_reported_and_not_overwritten(tmp_path, corrupt, cause):
    write_shard(tmp_path, [0], k=2)
    corrupt(path := write_shard(tmp_path, [0]))
    for operation in (backflow.load, lambda out: write_shard(out, [1])):
        with pytest.raises(BackflowError, match=f"{path.name} {cause}"):
            operation(tmp_path)


def test_load_without_shards_raises(tmp_path):
    with pytest.raises(BackflowError, match="No shards in"):
        backflow.load(tmp_path)


def test_file_permissions_follow_umask(tmp_path):
    previous_umask, checkpoint = os.umask(0o002), Checkpoint(tmp_path, "id")
    try:
        shard = write_shard(tmp_path, [0])
        checkpoint.write({"weight": np.ones(2)}, {})
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (shard, checkpoint.path)} == {0o664}


def test_hash_json_ignores_key_order_and_number_format():
    assert hash_json({"a": 1, "b": [2.0]}) == hash_json({"b": [2], "a": 1.0})
    assert len({hash_json(value) for value in (1, True, "1", [1], None, 2**60, 2**60 + 1)}) == 7
