"""A row is the same however the work is split, and running a job again computes only what is missing."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from backflow.store.shards import SHARDS

KEY = list(SHARDS.key)
FULL_JOB = ("seeds=[0,1]", "repeats=3", "break=[none,reset,mean,swap]")


def count_computed_repeats(result):
    return {int(seed): int(count) for seed, count in re.findall(r"seed (\d+), repeats: (\d+) in", result.stdout)}


def read_files(directory):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.iterdir()}


@pytest.fixture(scope="module")
def full_run(run_job_in, tmp_path_factory):
    return run_job_in(tmp_path_factory.mktemp("full"), *FULL_JOB)


@pytest.fixture
def copied_output(full_run, tmp_path):
    return shutil.copytree(full_run.out, tmp_path / "out")


def test_job_writes_row_per_break_seed_repeat_and_metric(full_run):
    rows = full_run.rows
    assert len(rows) == len(rows.drop_duplicates(["break", "seed", "repeat", "metric"])) == 4 * 2 * 3 * 3
    assert (rows.delta == rows.d2 - rows.d1).all() and rows.delta.is_unique
    assert (rows.groupby(["seed", "repeat", "metric"]).d1.nunique() == 1).all()
    assert rows.start_hash.nunique() == 2


def test_pandas_reads_shard_directory(full_run):
    assert_frame_equal(pd.read_parquet(full_run.out / "shards").sort_values(KEY, ignore_index=True), full_run.rows)


def test_shard_records_provenance(full_run):
    metadata = json.loads(pq.read_schema(next((full_run.out / "shards").iterdir())).metadata[b"backflow"])
    assert metadata["format_version"] == 2
    assert metadata["configs"][0]["regime"]["k"] == metadata["settings"]["regime.k"] == 3
    assert metadata["environments"][0]["numpy"] == np.__version__
    assert set(zip(full_run.rows.device, full_run.rows.threads, strict=True)) == {("cpu", 1)}


def test_job_prints_table_and_shard_paths(full_run):
    rows = full_run.rows.query("metric == 'tv' and `break` == 'reset'")
    printed = re.search(r"reset +(\S+) +\[\S+, \S+\]", full_run.stdout)[1]
    assert float(printed.replace("−", "-")) == pytest.approx(rows.delta.mean(), rel=0.01)
    assert set(full_run.stdout.splitlines()[-4:]) == set(map(str, (full_run.out / "shards").iterdir()))


def test_separate_jobs_per_break_give_same_rows(full_run, run_job):
    for name in ("swap", "mean", "reset", "none"):
        result = run_job("seeds=[1,0]", "repeats=3", f"break={name}")
    assert_frame_equal(result.rows, full_run.rows, check_exact=True)


def test_finished_job_writes_nothing(full_run, copied_output, run_job):
    before = read_files(copied_output / "shards"), read_files(copied_output / "checkpoints")
    assert "already done" in run_job(*FULL_JOB).stdout
    assert "already done" in run_job("seeds=[1]", "repeats=2", "break=mean", "metric=js").stdout
    assert (read_files(copied_output / "shards"), read_files(copied_output / "checkpoints")) == before


def test_extending_job_computes_only_missing_repeats(full_run, run_job):
    assert count_computed_repeats(run_job("repeats=1", "break=none", "metric=js")) == {0: 1}
    assert count_computed_repeats(run_job("repeats=3", "break=none", "metric=js")) == {0: 2}
    assert count_computed_repeats(run_job("repeats=2", "break=none")) == {0: 2}
    extended = run_job("repeats=3", "break=none", "seeds=[0,1]")
    assert count_computed_repeats(extended) == {0: 1, 1: 3}
    assert "base, seed 0" not in extended.stdout
    before = read_files(extended.out / "shards")
    assert_frame_equal(run_job(*FULL_JOB).rows, full_run.rows, check_exact=True)
    assert before.items() < read_files(extended.out / "shards").items()


def test_adding_diagnostics_and_horizon_changes_no_row(full_run, copied_output, run_job, run_job_in, tmp_path):
    assert count_computed_repeats(run_job("diagnostics=true")) == {}
    assert count_computed_repeats(run_job("diagnostics=true", "horizon=1", "lag=1")) == {0: 2}
    extended = run_job("diagnostics=true", "horizon=2", "lag=1")
    assert "diagnostics:" not in extended.stdout
    assert_frame_equal(extended.rows, full_run.rows, check_exact=True)

    single_run = run_job_in(tmp_path / "single_run", "diagnostics=true", "horizon=2", "lag=1")
    expected = full_run.rows.query("seed == 0 and repeat < 2 and `break` != 'swap'").reset_index(drop=True)
    assert_frame_equal(single_run.rows, expected, check_exact=True)
    for directory in ("curves", "diagnostics"):
        assert_frame_equal(
            pd.read_parquet(extended.out / directory), pd.read_parquet(single_run.out / directory), check_exact=True
        )
    assert "already done" in run_job("diagnostics=true", "horizon=2", "lag=1").stdout


def test_changed_checkpoint_is_reported_and_other_seeds_continue(full_run, copied_output, run_job):
    first, second = (copied_output / "checkpoints").iterdir()
    shutil.copy(first, second)
    result = run_job("seeds=[0,1]", "repeats=4", "break=[none,mean_first_moment]", check=False)
    changed = int(re.search(r"The checkpoint of seed (\d) has changed", result.stderr)[1])
    rows = result.rows
    assert result.exit_code == 1 and str(second) in result.stderr
    assert len(rows[rows.seed == changed]) == len(full_run.rows) / 2 < len(rows[rows.seed != changed])

    second.unlink()  # retraining gives the same checkpoint
    assert run_job("seeds=[0,1]", "repeats=4").rows.groupby("seed").repeat.max().tolist() == [3, 3]


def test_redefined_metric_is_rejected(copied_output, run_job):
    result = run_job("repeats=4", "metrics.tv._target_=backflow.protocol.divergences.js", check=False)
    assert "metric=tv: group" in result.stderr and "already holds a different metric" in result.stderr
    assert result.rows.repeat.max() == 2


def test_early_stopping_applies_per_seed_and_break(run_job, run_job_in, tmp_path):
    job = ("seeds=[0,1]", "repeats=9", "stopping.after=3", "stopping.every=2", "regime.k=2")
    full = run_job_in(tmp_path / "full", *job, "stopping.half_width=null", "metric=tv").rows
    widths = {
        unit: {count: 1.96 * rows.delta[:count].sem() for count in (3, 5, 7)}
        for unit, rows in full.groupby(["break", "seed"])
    }
    limit = np.median([width for unit in widths.values() for width in unit.values()])
    expected = {
        unit: next((n for n, width in by_count.items() if width <= limit), 9) for unit, by_count in widths.items()
    }
    assert len(set(expected.values())) > 1

    stopped = (*job, f"stopping.half_width={limit}", "metric=js")  # TV decides, though it is not stored
    assert run_job(*stopped).rows.groupby(["break", "seed"]).size().to_dict() == expected
    assert "already done" in run_job(*stopped).stdout


@pytest.mark.parametrize(("limit", "status", "lr_scale"), [(0.006, "retried", 0.25), (0.001, "failed", 0.125)])
def test_non_finite_repeats_are_retried_at_half_lr_and_marked(run_job, run_job_in, tmp_path, limit, status, lr_scale):
    unstable = ("optimizer._target_=fault_injection.build_unstable_optimizer", f"+optimizer.limit={limit}")
    result = run_job(*unstable)
    rows = result.rows
    assert set(zip(rows.status, rows.lr_scale, strict=True)) == {(status, lr_scale)}
    assert result.stdout.count("non-finite") == result.stdout.count("non-finite values: 6 repeats") == 1
    assert "already done" in run_job(*unstable).stdout
    if status == "failed":
        assert rows.delta.isna().all()
    else:
        np.testing.assert_allclose(rows.delta, run_job_in(tmp_path / "slow", "regime.lr=0.005").rows.delta, atol=1e-6)
