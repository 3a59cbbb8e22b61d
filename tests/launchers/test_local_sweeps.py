"""Local sweeps, and their state in `status`, a dry run and the report."""

import re
import signal
import subprocess
import sys

import pytest

from backflow import status
from backflow.cli import run_main
from backflow.jobs.job import get_thread_count
from backflow.jobs.witness_job import WitnessJob
from backflow.monitoring.sweep_status import read_requests, read_sweep_status
from backflow.report.sweep import build_sweep_part


def test_failed_jobs_do_not_stop_others_and_report_lists_them_first(harness):
    harness.set_faults("kill", "raise", None)
    result = harness.run_sweep(3, "workers=2", "aggregate=true", check=False)
    assert result.exit_code == 1
    assert "regime.k=1, batch_size=8, probe.size=16 [none]: its process was killed by SIGKILL" in result.stderr
    assert "RuntimeError: injected metric error" in result.stderr
    assert harness.read_states() == ["failed", "failed", "done"]
    header, _, body = harness.read_report().partition('<section id="answer">')
    assert "The sweep is unfinished in 2 of its 3 groups." in header
    assert all(text in header for text in ("SIGKILL", "injected metric error", "To finish it: cd "))
    assert "There are no results yet" not in body
    assert "Jobs: 2 failed, 1 done" in harness.run_sweep(3, "dry_run=true").stdout

    harness.set_faults()
    assert "1 of 3 jobs are already done" in harness.run_sweep(3).stdout
    assert "Report: older than the results" in harness.get_status()
    harness.assert_rows_match_serial_run(3)


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL], ids=lambda signal_number: signal_number.name)
def test_workers_run_concurrently_and_save_when_command_is_killed(harness, signal_number):
    harness.set_faults("hang", "hang")
    command = harness.start_sweep(3, "workers=2", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    assert harness.wait_until_hanging(1) != harness.wait_until_hanging(2)
    assert harness.read_states() == ["running", "running", "queued"]
    assert "To finish" not in harness.get_status()
    command.send_signal(signal_number)
    command.communicate(timeout=60)  # returns once the workers have also closed the pipes
    assert harness.read_states() == ["stopped", "stopped", "missing"]
    assert list(harness.read_groups().done) == [2, 2, 0]


def test_submitit_local_waits_for_all_jobs_and_gives_same_rows(harness):
    harness.set_faults("raise")
    result = harness.run_sweep(2, "hydra/launcher=submitit_local", check=False)
    assert result.exit_code == 1
    assert "RuntimeError: injected metric error" in result.stderr
    assert result.stderr.count("in faulty_tv") == 1  # the traceback of the user's metric
    assert harness.read_states() == ["failed", "done"]
    harness.set_faults()
    harness.run_sweep(2)
    harness.assert_rows_match_serial_run(2)


def test_dry_run_lists_jobs_and_sums_estimates(run_job, monkeypatch):
    sweep = ("-m", "regime.k=1,2,4", "dry_run=true")
    monkeypatch.setattr("backflow.jobs.pretrain_job.PretrainJob.estimate_cost", lambda job, context: None)
    monkeypatch.setattr(WitnessJob, "estimate_cost", lambda job, context: None)
    run_job("regime.k=2")
    stdout = run_job(*sweep).stdout
    assert re.findall(r"^(\w+) +(\d+/\d+)", stdout, re.M) == [("missing", "0/6"), ("done", "6/6"), ("missing", "0/6")]
    assert "Groups: 9\nBase checkpoints to train: 0" in stdout
    assert "Estimate" not in stdout

    monkeypatch.setattr(
        WitnessJob, "estimate_cost", lambda job, _: (3600 * job.common.regime.k, 1e9 * job.common.regime.k)
    )
    assert "5 hours, 4.0 GB at the peak" in run_job(*sweep).stdout
    result = run_job(*sweep, "workers=2")
    assert "4 hours, 5.0 GB at the peak" in result.stdout  # the longest job is a lower bound
    assert len(read_requests(result.out)[0]) == 1


def test_workers_get_fixed_share_of_threads(run_job, monkeypatch):
    (request,), _ = read_requests(run_job("threads=null", "repeats=1").out)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    assert [get_thread_count(request.job, workers) for workers in (1, 3, 9)] == [8, 2, 1]
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert get_thread_count(request.job, 3) == 5


def test_status_imports_no_torch_and_handles_corrupt_shard_in_moved_directory(run_job, tmp_path):
    run_job("regime.k=1")
    out = run_job("regime.k=2", "break=none").out.rename(tmp_path / "moved")
    shard = min(out.glob("shards/*-reset-*"))
    shard.write_bytes(b"not parquet")
    command = [sys.executable, "-X", "importtime", "-m", "backflow.status", f"out={out}"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Groups: 1 failed, 1 done" in result.stdout
    assert f"cause: {shard} is corrupt" in result.stdout
    assert not re.search(r"\| +torch$", result.stderr, re.M)


@pytest.mark.parametrize(
    "content", ['{"comm', '{"format_version": 1}', '{"format_version": 1, "command": "", "jobs": [{"kind": "base"}]}']
)
def test_corrupt_record_is_reported_and_hides_no_result(run_job, capsys, content):
    out = run_job("break=none").out
    (record := out / "sweeps" / "truncated.json").write_text(content)
    assert run_main(status.main, [f"out={out}"]) == 1
    captured = capsys.readouterr()
    assert "Groups: 1 done" in captured.out and f"{record} is corrupt" in captured.err

    max(out.glob("jobs/*.attempt.json")).write_text(content)
    part = build_sweep_part(read_sweep_status(out))
    assert [problem.partition(" (")[0] for problem in part.problems] == [f"{record} is corrupt"]
    assert "attempt.json is corrupt" in part.cautions[1]
