"""Signals, a full disk, out of memory, a missing GPU, divergence, and jobs that share files."""

import resource
import signal
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fault_injection
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

import backflow
from backflow.jobs import witness_runner
from backflow.monitoring.sweep_status import read_sweep_status
from backflow.store.sweeps import DISK_FULL_CAUSE

JOB_ARGUMENTS = (
    "model._target_=fault_injection.build_faulty_model",
    "+metrics.own._target_=fault_injection.faulty_metric",
    "repeats=6",
)
PYTHONPATH_ENV = {"PYTHONPATH": str(Path(__file__).parent)}
MID_REPEATS, THIRD_EPOCH = "metric,12", "training,3"


@pytest.fixture(scope="module")
def expected_rows(run_job_in, tmp_path_factory):
    return run_job_in(tmp_path_factory.mktemp("reference"), *JOB_ARGUMENTS).rows


@contextmanager
def inject_fault(specification):
    fault_injection.call_counts.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAULT", specification)
        yield


@contextmanager
def limit_file_size(size):
    """Writes fail part of the way through, as on a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def assert_resumes(run, out, expected_rows):
    saved_count = pd.read_parquet(out / "shards").repeat.nunique()
    assert 0 < saved_count < 6
    result = run(*JOB_ARGUMENTS)
    assert f"repeats: {6 - saved_count} in" in result.stdout
    assert_frame_equal(result.rows, expected_rows, check_exact=True)


def test_job_resumes_after_sigkill_with_same_rows(run_job, run_process, expected_rows):
    killed = run_process(
        *JOB_ARGUMENTS, "save_every=0", env=PYTHONPATH_ENV | {"FAULT": f"{MID_REPEATS},SIGKILL"}, check=False
    )
    assert killed.exit_code == -signal.SIGKILL
    assert_resumes(run_job, killed.out, expected_rows)


def test_sigint_saves_finished_repeats(run_job, expected_rows):
    with inject_fault(f"{MID_REPEATS},SIGINT"):
        stopped = run_job(*JOB_ARGUMENTS, check=False)
    assert stopped.exit_code == 130 and "the same command continues" in stopped.stderr
    assert_resumes(run_job, stopped.out, expected_rows)


def test_sigterm_saves_finished_repeats(run_job, expected_rows, tmp_path):
    with inject_fault(f"{MID_REPEATS},SIGTERM"), pytest.raises(SystemExit, match="143"):
        run_job(*JOB_ARGUMENTS)
    assert_resumes(run_job, tmp_path / "out", expected_rows)


def test_out_of_memory_is_reported_and_saves_finished_repeats(run_job, expected_rows):
    with inject_fault(f"{MID_REPEATS},memory"):
        failed = run_job(*JOB_ARGUMENTS, check=False)
    assert failed.exit_code == 1 and "Out of memory. Lower batch_size" in failed.stderr
    assert_resumes(run_job, failed.out, expected_rows)


def test_waiting_job_resumes_killed_training_from_last_epoch(start_job, expected_rows, tmp_path):
    trainer = start_job(*JOB_ARGUMENTS, "break=none", env=PYTHONPATH_ENV | {"FAULT": f"{THIRD_EPOCH},block"})
    while not (tmp_path / "blocked").exists():
        assert trainer.poll() is None, trainer.communicate()
        time.sleep(0.05)
    waiter = start_job(*JOB_ARGUMENTS, env=PYTHONPATH_ENV)
    assert any("Waiting for another job to train" in line for line in waiter.stdout)
    assert not list((tmp_path / "out/checkpoints").glob("[!.]*"))
    trainer.kill()
    assert "base, seed 0, steps: 1 in" in waiter.stdout.read()
    assert waiter.wait() == 0
    assert_frame_equal(backflow.load(tmp_path / "out"), expected_rows, check_exact=True)
    assert len(list((tmp_path / "out/checkpoints").iterdir())) == 1


@pytest.mark.slow
def test_concurrent_jobs_train_once_and_store_no_duplicate_row(start_job, expected_rows, tmp_path):
    jobs = [
        start_job(*JOB_ARGUMENTS, "save_every=0", f"break={names}", env=PYTHONPATH_ENV)
        for names in ("[none,reset]", "[mean,none]")
    ]
    stdout = "".join(job.communicate()[0] for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0]
    assert stdout.count("Decoding") == stdout.count("held-out accuracy") == 1
    assert len(pd.read_parquet(tmp_path / "out/shards")) == len(expected_rows)
    assert_frame_equal(backflow.load(tmp_path / "out"), expected_rows, check_exact=True)


@pytest.mark.parametrize(("directory_name", "size"), [("data", 100_000), ("checkpoints", 1_000_000)])
def test_full_disk_leaves_no_partial_data_or_checkpoint(run_job, directory_name, size):
    with limit_file_size(size):
        failed = run_job(check=False)
    assert (
        failed.exit_code == 1
        and "File too large" in failed.stderr
        and str(failed.out / directory_name) in failed.stderr
    )
    assert not list((failed.out / directory_name).iterdir())
    assert len(run_job().rows) == 18


def test_full_disk_leaves_shards_unchanged(run_job, expected_rows):
    shards = run_job(*JOB_ARGUMENTS[:-1], "repeats=2").out / "shards"
    before = {path: path.read_bytes() for path in shards.iterdir()}
    with limit_file_size(min(map(len, before.values()))):
        failed = run_job(*JOB_ARGUMENTS, check=False)
    assert failed.exit_code == 1 and "File too large" in failed.stderr and str(shards) in failed.stderr
    assert {path: path.read_bytes() for path in shards.iterdir()} == before
    assert_resumes(run_job, failed.out, expected_rows)


@pytest.mark.parametrize("function_name", ["run_seeds", "run_repeats"])
def test_status_names_full_disk_that_prevented_the_job_record(run_job, monkeypatch, function_name):
    original = getattr(witness_runner, function_name)
    with ExitStack() as stack:

        def fill_disk(*arguments):
            stack.enter_context(limit_file_size(0))
            return original(*arguments)

        monkeypatch.setattr(witness_runner, function_name, fill_disk)
        failed = run_job("break=none", check=False)
    (group,) = read_sweep_status(failed.out).rows.itertuples()
    assert (group.state, group.cause) == ("failed", DISK_FULL_CAUSE) and DISK_FULL_CAUSE in failed.stderr
    monkeypatch.undo()
    assert len(run_job("break=none").rows) == 6


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    ("device", "cause"), [("cuda", "device=cuda asks for a GPU"), ("auto", "SLURM allotted a GPU")]
)
def test_missing_gpu_fails_job_before_training(run_job, monkeypatch, device, cause):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    failed = run_job(f"device={device}", check=False)
    assert failed.exit_code == 1 and f"{cause}, but none is usable" in failed.stderr
    assert not (failed.out / "checkpoints").exists()


def test_diverged_base_is_reported_and_not_cached(run_job):
    failed = run_job("stage.lr=1e12", "seeds=[0,1]", check=False)
    assert failed.exit_code == 1 and "diverged" in failed.stderr and "Lower stage.lr" in failed.stderr
    assert "seed 1" not in failed.stdout + failed.stderr
    assert not list(failed.out.glob("checkpoints/*")) and not (failed.out / "shards").exists()


@pytest.mark.parametrize("directory_name", ["data", "checkpoints", "shards"])
@pytest.mark.parametrize("corruption", ["truncated", "one byte changed"])
def test_corrupt_file_is_reported_and_recreated_after_removal(run_job, expected_rows, directory_name, corruption):
    path = next((run_job(*JOB_ARGUMENTS[:-1], "repeats=1").out / directory_name).iterdir())
    content = bytearray(path.read_bytes())
    content[40 if directory_name == "shards" else -40] ^= 1
    path.write_bytes(content[:1000] if corruption == "truncated" else content)
    failed = run_job(*JOB_ARGUMENTS, check=False)
    assert failed.exit_code == 1 and f"{path} is corrupt" in failed.stderr
    path.unlink()
    assert_frame_equal(run_job(*JOB_ARGUMENTS).rows, expected_rows, check_exact=True)
