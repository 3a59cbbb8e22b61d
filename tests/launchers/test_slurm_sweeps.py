"""Sweeps on a real SLURM, in which jobs run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import backflow
from backflow.monitoring import slurm_client
from backflow.monitoring.slurm_client import run_command
from backflow.monitoring.sweep_status import read_requests
from backflow.store.sweeps import read_attempt


def purge_ended_jobs(monkeypatch):
    """Hide ended jobs, as the controller does after MinJobAge, five minutes by default."""
    queue = slurm_client.query_queue
    monkeypatch.setattr(
        slurm_client,
        "query_queue",
        lambda *key: {
            job: entry for job, entry in queue(*key).items() if entry.state not in slurm_client.TERMINAL_STATES
        },
    )


@pytest.mark.slow
def test_rerun_finishes_sweep_after_exception_sigkill_and_scancel(slurm, monkeypatch):
    slurm.set_faults(None, "raise", "kill", "hang")
    shell = slurm.start_sweep(4, "hydra/launcher=site", start_new_session=True)
    stdout, stderr = shell.communicate(timeout=120)
    assert "Submitted 4 jobs and 1 base checkpoints, with no GPU." in stdout, stderr
    with pytest.raises(ProcessLookupError):  # no process of the submitting shell remains
        os.killpg(shell.pid, signal.SIGHUP)
    metric = (slurm.directory / "metric/faulty.yaml").read_text()
    slurm.write_file("metric/faulty.yaml", "edited: [after the submission")

    slurm.wait_until_hanging(4)
    slurm.wait_until(lambda: slurm.read_states() == ["done", "failed", "failed", "running"])
    assert "Report: queued" in slurm.get_status()
    ids = slurm.read_slurm_ids()
    run_command("scancel", ids[3])
    slurm.wait_for_empty_queue()
    assert [slurm.query_queue()[job] for job in ids] == ["COMPLETED", "FAILED", "FAILED", "CANCELLED", "COMPLETED"]

    groups = slurm.read_groups()
    assert list(groups.state) == ["done", "failed", "failed", "stopped"]
    assert list(groups.done) == [6, 2, 0, 2]  # only SIGKILL loses what is not yet saved
    assert list(groups.cause[[1, 3]]) == ["RuntimeError: injected metric error", "cancelled"]
    assert "SIGKILL" in groups.cause[2]
    assert "in faulty_tv" in Path(groups.log[1]).read_text()
    assert all(text in slurm.get_status() for text in (*groups.cause, *groups.log, groups.command[1]))
    assert "The sweep is unfinished in 3 of its 4 groups." in slurm.read_report()
    purge_ended_jobs(monkeypatch)
    assert slurm.read_groups().equals(groups)

    slurm.set_faults()
    slurm.write_file("metric/faulty.yaml", metric)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    rerun_stdout = subprocess.check_output(
        ["bash", "-c", groups.command[1]], env=os.environ | {"PATH": path}, text=True
    )
    assert "Submitted 3 jobs and 0 base checkpoints" in rerun_stdout
    slurm.wait_for_empty_queue()
    assert slurm.read_states() == ["done"] * 4
    assert "unfinished" not in slurm.read_report()
    assert f"Report: {slurm.out / 'report.html'}" in slurm.get_status()
    slurm.assert_rows_match_serial_run(4)


def test_startup_failure_reports_last_log_line(slurm):
    slurm.write_file("env.sh", "echo 'module: no such module'; exit 3")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(slurm.directory)
        slurm.submit_sweep(1, "hydra.launcher.setup=['source env.sh']")
    slurm.wait_for_empty_queue()
    assert slurm.read_groups()[["state", "cause"]].to_numpy().tolist() == [["failed", "module: no such module"]]
    assert "Report: failed" in slurm.get_status()


@pytest.mark.slow
def test_time_limit_saves_and_requeues_up_to_requeue_limit(slurm):
    slurm.set_faults("hang")
    slurm.submit_sweep(1, "hydra.launcher.timeout_min=1", "hydra.launcher.max_num_timeout=1")
    job, report = slurm.read_slurm_ids()
    slurm.wait_until_hanging(1)
    assert list(slurm.read_groups().done) == [0]
    slurm.wait_until(lambda: slurm.read_states() == ["queued"])
    assert list(slurm.read_groups().done) == [2]
    assert slurm.query_queue()[report] == "PENDING"
    assert "Submitted" not in slurm.submit_sweep(1).stdout

    run_command("scontrol", "update", f"JobId={job}", "StartTime=now")
    slurm.wait_for_empty_queue()
    assert slurm.query_queue()[job] == "FAILED"
    (group,) = slurm.read_groups().itertuples()
    assert (group.state, group.done) == ("failed", 4)
    assert "time limit too often" in group.cause

    slurm.set_faults()
    slurm.submit_sweep(1)
    slurm.wait_for_empty_queue()
    slurm.assert_rows_match_serial_run(1)


@pytest.mark.slow
@pytest.mark.parametrize("partition", ["requeues", "cancels"])
def test_preemption_saves_and_requeues_and_scancel_still_cancels(restricted_slurm, partition):
    slurm = restricted_slurm
    slurm.set_faults(None, "hang")
    slurm.submit_sweep(2, f"hydra.launcher.partition={partition}")
    other, job, report = slurm.read_slurm_ids()
    slurm.wait_until_hanging(2)
    run_command("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")
    slurm.wait_until(lambda: slurm.read_states() == ["done", "queued"], timeout_s=60)
    assert slurm.read_groups().done[1] == 2
    assert [slurm.query_queue()[slurm_id] for slurm_id in (other, job, report)] == ["COMPLETED", "PENDING", "PENDING"]

    run_command("scontrol", "update", f"JobId={job}", "StartTime=now")
    slurm.wait_until_hanging(2)
    run_command("scancel", job)
    slurm.set_faults()
    assert "Submitted 1 jobs" in slurm.submit_sweep(2).stdout  # while the cancelled job is still COMPLETING
    slurm.wait_for_empty_queue()
    assert slurm.query_queue()[job] == "CANCELLED"
    slurm.assert_rows_match_serial_run(2)


@pytest.mark.slow
def test_unusable_gpu_fails_job_with_cause(restricted_slurm):
    import torch

    if torch.cuda.is_available():
        pytest.skip("this machine has a usable GPU")
    restricted_slurm.submit_sweep(1, "device=auto")
    restricted_slurm.wait_for_empty_queue()
    assert restricted_slurm.read_states() == ["failed"]
    assert "base, seed 0\n  cause: SLURM allotted a GPU, but none is usable" in restricted_slurm.get_status()
    assert "SLURM allotted a GPU" in restricted_slurm.read_report()


@pytest.mark.slow
def test_submitit_slurm_gives_same_rows(slurm):
    overrides = ("hydra/launcher=submitit_slurm", "hydra.launcher.array_parallelism=1", "hydra.launcher.mem_gb=1")
    slurm.set_faults("raise")
    process = slurm.start_sweep(2, *overrides)
    assert "RuntimeError: injected metric error" in process.communicate(timeout=240)[1]
    assert process.returncode == 1
    assert slurm.read_states() == ["failed", "done"]
    failed = read_attempt(slurm.out, read_requests(slurm.out)[0][0].job.id).slurm_id
    slurm.wait_until(
        lambda: run_command("squeue", "-h", "--states=all", f"--jobs={failed}", "-o", "%T") == "FAILED\n", 30
    )
    slurm.set_faults()
    slurm.run_sweep(2, *overrides)
    slurm.assert_rows_match_serial_run(2)


@pytest.mark.slow
def test_precision_job_runs_pilot_and_trains_remaining_bases(slurm, run_job_in):
    fast = ("experiment=fast", "probe.part=8", "seeds=[0,1,2,3]", "pilot.seeds=2", "pilot.repeats=3")
    slurm.set_faults(None, "raise")
    assert "Submitted 2 jobs and 2 base checkpoints" in slurm.submit_sweep(2, *fast).stdout
    assert all(label.endswith("(pilot)") for label in slurm.read_groups().label)
    slurm.wait_for_empty_queue()
    assert slurm.read_states() == ["done", "failed"]
    assert [label.endswith("(pilot)") for label in slurm.read_groups().label] == [False, True]
    assert "The sweep is unfinished in 1 of its 2 groups." in slurm.read_report()

    slurm.set_faults()
    assert "Submitted 1 jobs and 0 base checkpoints" in slurm.submit_sweep(2, *fast).stdout
    slurm.wait_for_empty_queue()
    assert "Groups: 2 done" in slurm.get_status()
    local_run = run_job_in(slurm.directory / "local", *slurm.make_arguments(2, *fast))
    pd.testing.assert_frame_equal(backflow.load(slurm.out), local_run.rows, check_exact=True)
