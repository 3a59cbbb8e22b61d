"""Copied shards, `backflow merge`, moved directories and replaced checkpoints."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import backflow
from backflow import BackflowError
from backflow.__main__ import main
from backflow.monitoring.sweep_status import read_sweep_status
from backflow.store import kernel, shards, studies
from backflow.store.catalog import TABLES
from backflow.store.checkpoints import Checkpoint
from backflow.store.shards import CURVES, DIAGNOSTICS, SHARDS
from backflow.store.tables import ParquetTable

RELEASED_OUTPUT = Path(__file__).parents[1] / "compatibility" / "fixture" / "output"
JOB = ("break=none", "metric=tv", "stage=init")


@pytest.fixture(scope="module")
def original_outputs(run_job_in, tmp_path_factory):
    root = tmp_path_factory.mktemp("outputs")
    for name, seeds in {"first": "[0]", "second": "[1]", "both": "[0,1]"}.items():
        run_job_in(root / name, *JOB, f"seeds={seeds}")
    return root


@pytest.fixture
def outputs(original_outputs, tmp_path):
    """The output directories of seed 0, of seed 1 and of both."""
    return [shutil.copytree(original_outputs / name, tmp_path / name) for name in ("first", "second", "both")]


def get_shard(out):
    return next((out / "shards").iterdir())


def edit_file(path, edit=lambda rows: rows, old_text=b"", new_text=b""):
    table = pq.read_table(path)
    edited = pa.Table.from_pandas(edit(table.to_pandas()), table.schema, preserve_index=False)
    metadata = {"backflow": table.schema.metadata[b"backflow"].replace(old_text, new_text)}
    pq.write_table(edited.replace_schema_metadata(metadata), path)


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.parent.name != "locks"]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def run_merge(*sources, out):
    return main(["merge", *map(str, sources), f"out={out}"])


@pytest.mark.parametrize("name", ["a.parquet", "copy-{}", "{} (1)", "_x [1].PARQUET", "x-000000000000000000.parquet"])
def test_copied_shard_counts_for_load_status_and_jobs(outputs, run_job_in, name):
    first, second, both = outputs
    shutil.copy(get_shard(second), first / "shards" / name.format(get_shard(second).name))
    shutil.copytree(both / "sweeps", first / "sweeps", dirs_exist_ok=True)
    assert_frame_equal(backflow.load(first), backflow.load(both))
    assert read_sweep_status(first).rows[["state", "done"]].to_numpy().tolist() == [["done", 4]]
    assert "already done" in run_job_in(first, *JOB, "seeds=[0,1]").stdout

    assert run_job_in(first, *JOB, "seeds=[0,1]", "repeats=3").stdout.count("repeats: 1 in") == 2
    assert sum(pq.read_metadata(path).num_rows for path in (first / "shards").iterdir()) == 6


def test_status_lists_copied_shard_without_sweep_record(outputs, capsys):
    shutil.rmtree(outputs[2] / "sweeps")
    assert main(["status", f"out={outputs[2]}"]) == 0
    assert "stored   4  custom mlp standard" in capsys.readouterr().out


def test_rounding_and_labels_are_no_conflict(outputs):
    first, _, both = outputs
    expected = backflow.load(both)
    edit_file(
        get_shard(both),
        lambda rows: rows.assign(
            d2=rows.d2.mask(rows.seed == 0, rows.d2 * (1.0005 + 0.008 * rows.repeat)),
            delta=rows.delta.mask(rows.seed == 0, rows.delta + rows.d2 * 0.0005),
            threads=rows.threads.mask(rows.seed == 0, 8),
            regime="renamed",
        ),
    )
    shutil.copy(get_shard(both), first / "shards" / "a.parquet")
    assert_frame_equal(backflow.load(first), expected, check_exact=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edit": lambda rows: rows.assign(d2=rows.d2 * 1.003)}, "conflicting rows: d2 is"),
        ({"edit": lambda rows: rows.assign(d2=rows.d2 * (1 + 0.02 * rows.repeat))}, "at seed=0, repeat=1"),
        ({"edit": lambda rows: rows.assign(delta=rows.delta + rows.d2 * 0.01)}, "conflicting rows: delta is"),
        ({"edit": lambda rows: rows.assign(d1=np.nan)}, "conflicting rows: d1 is"),
        ({"edit": lambda rows: rows.assign(d1=np.inf)}, "conflicting rows: d1 is"),
        ({"edit": lambda rows: rows.assign(status="retried")}, "status is ok and retried at seed=0, repeat=0"),
        ({"edit": lambda rows: rows.assign(start_hash="other", repeat=rows.repeat + 2)}, "a different checkpoint"),
        ({"old_text": b'"tv": "', "new_text": b'"tv": "0'}, "define metric=tv differently"),
    ],
)
def test_conflict_names_both_files_everywhere(outputs, run_job_in, tmp_path, capsys, changes, message):
    first, _, both = outputs
    first_path, other_path = get_shard(first), get_shard(both)
    edit_file(other_path, **changes)
    assert run_merge(first, both, out=tmp_path / "merged") == 1 and not (tmp_path / "merged").exists()
    error = capsys.readouterr().err
    assert all(str(text) in error for text in (first_path, other_path, message))

    copy_path = shutil.copy(other_path, first / "shards" / "a.parquet")
    with pytest.raises(BackflowError) as load_error:
        backflow.load(first)
    assert main(["status", f"out={first}"]) == 1
    for error in (str(load_error.value), capsys.readouterr().err, run_job_in(first, *JOB, check=False).stderr):
        assert all(str(text) in error for text in (first_path, copy_path, message))


def test_metric_that_differs_between_breaks_stops_merge_and_warns_in_load(outputs, tmp_path, capsys, caplog):
    first, second, _ = outputs
    edit_file(get_shard(second), lambda rows: rows.assign(group=rows.setup + "0" * 6), b'"tv": "', b'"tv": "0')
    assert run_merge(first, second, out=tmp_path / "merged") == 1
    assert "define metric=tv differently" in capsys.readouterr().err
    shutil.copy(get_shard(second), first / "shards" / "a.parquet")
    assert len(backflow.load(first)) == 4 and "define metric=tv differently" in caplog.text


def test_merge_equals_one_run_and_is_idempotent(outputs, run_job_in, tmp_path):
    first, second, both = outputs
    merged, before = tmp_path / "merged", (read_files(first), read_files(second))
    assert run_merge(first, second, out=merged) == 0
    assert (read_files(first), read_files(second)) == before
    assert_frame_equal(pd.read_parquet(merged / "shards"), pd.read_parquet(both / "shards"), check_exact=True)
    assert all(read_files(merged / name).keys() == read_files(both / name).keys() for name in ("checkpoints", "data"))
    assert len(read_files(merged / "sweeps")) == 2
    files = read_files(merged)
    assert run_merge(second, first, merged, out=merged) == 0 and read_files(merged) == files
    assert "held-out accuracy" not in run_job_in(merged, *JOB, "seeds=[0,1]", "repeats=3").stdout


def test_merge_joins_every_table(tmp_path):
    defined = [value for module in (shards, studies, kernel) for value in vars(module).values()]
    assert {t.directory_name for t in defined if isinstance(t, ParquetTable)} == {t.directory_name for t in TABLES}
    even, odd = (shutil.copytree(RELEASED_OUTPUT, tmp_path / name) for name in ("even", "odd"))
    for remainder, out in enumerate((even, odd)):
        for path in out.glob("*/*.parquet"):
            edit_file(path, lambda rows, remainder=remainder: rows[rows.seed % 2 == remainder])
            if not pq.read_metadata(path).num_rows:
                path.unlink()
    assert run_merge(odd, out=even) == 0
    for table in TABLES:
        actual, expected = (table.read_all(out).rows for out in (even, RELEASED_OUTPUT))
        assert len(expected)
        assert_frame_equal(actual, expected, check_exact=True)


@pytest.mark.parametrize("fault", ["checkpoint", "shards/notes.txt", "sweeps/0.json", "data/x.safetensors"])
def test_merge_writes_nothing_if_any_file_is_unusable(outputs, capsys, fault):
    first, second, both = outputs
    path, before = both / fault, read_files(second)
    if fault == "checkpoint":
        checkpoint = Checkpoint(both, next((first / "checkpoints").iterdir()).stem)
        arrays, metadata = checkpoint.read()
        checkpoint.write({name: array + 1 for name, array in arrays.items()}, metadata)
        path = f"{first / 'checkpoints' / checkpoint.path.name} and {checkpoint.path} differ"
    else:
        path.write_text("text")
    assert run_merge(first, both, out=second) == 1
    assert str(path) in capsys.readouterr().err and read_files(second) == before


@pytest.mark.parametrize("arguments", [[], ["a"], ["out=a"], ["a", "out="], ["absent", "out=a"]])
def test_merge_refuses_invalid_arguments(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert main(["merge", *arguments]) == 1 and not list(tmp_path.iterdir())


def test_moved_project_is_finished_by_printed_command_without_original_data(run_process, toy_data, tmp_path, capsys):
    project, moved = tmp_path / "project", tmp_path / "it's moved"
    (project / "conf" / "model").mkdir(parents=True)
    (project / "conf" / "model" / "own.yaml").write_text("_target_: moved_model.mlp")
    (project / "conf" / "moved_model.py").write_text("from backflow.vision.backbones import mlp")
    data_path = shutil.copy(toy_data, tmp_path)
    arguments = ("--config-dir=conf", "model=own", "stage=init", f"dataset.path={data_path}")
    run_process(*arguments, out="results", cwd=project)
    expected = backflow.load(project / "results")
    next(project.glob("results/shards/*mean*")).unlink()
    Path(data_path).unlink()
    project.rename(moved)

    assert main(["status", f"out={moved / 'results'}"]) == 0
    command = capsys.readouterr().out.partition("To finish, run:")[2]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-c", command], cwd="/", env=env, check=True)
    assert_frame_equal(backflow.load(moved / "results"), expected, check_exact=True)
    assert not project.exists()


def test_resume_accepts_only_keys_that_change_no_work(outputs, capsys):
    first = outputs[0]
    get_shard(first).unlink()
    (command,) = read_sweep_status(first).rows.command
    arguments = ["run", *shlex.split(command.partition("backflow.run")[2])]
    assert main([*arguments, "repeats=9"]) == 1 and "repeats: --resume accepts only" in capsys.readouterr().err
    assert main([*arguments, "workers=0"]) == 1 and "workers=0" in capsys.readouterr().err
    assert main([*arguments, "dry_run=true"]) == 0 and "missing  0/2" in capsys.readouterr().out


def test_job_that_its_command_no_longer_plans_is_outdated(run_job, tmp_path):
    (tmp_path / "regime").mkdir()
    for k in (1, 2):
        (tmp_path / "regime" / "own.yaml").write_text(f"defaults: [standard, _self_]\nk: {k}")
        out = run_job(*JOB, f"--config-dir={tmp_path}", "regime=own").out
        get_shard(out).unlink()
    groups = read_sweep_status(out).rows
    assert list(groups.state) == ["outdated", "missing"] and list(groups.command != "") == [False, True]


def test_diagnostics_and_curves_of_replaced_checkpoint_are_measured_again(run_job):
    arguments = (*JOB, "diagnostics=true", "horizon=2", "lag=1")
    out = run_job(*arguments).out
    checkpoint_path = next((out / "checkpoints").iterdir())
    expected = [table.read_all(out).rows for table in (SHARDS, DIAGNOSTICS, CURVES)]
    for table in (DIAGNOSTICS, CURVES):
        (path,) = (out / table.directory_name).iterdir()
        edit_file(path, lambda rows: rows.assign(start_hash="replaced", value=7.0))
        shutil.copy(path, path.with_name("copy.parquet"))
        assert list(read_sweep_status(out).rows.state) == ["missing"]
    checkpoint_path.unlink()
    run_job(*arguments)
    assert list(read_sweep_status(out).rows.state) == ["done"]
    for table, rows in zip((SHARDS, DIAGNOSTICS, CURVES), expected, strict=True):
        assert_frame_equal(table.read_all(out).rows, rows, check_exact=True)


@pytest.mark.parametrize("command", ["run", "status", "aggregate", "kernel", "merge"])
def test_console_script_has_command(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([command, "--help"])
    assert exit_info.value.code == 0 and command in capsys.readouterr().out.partition("\n")[0]
