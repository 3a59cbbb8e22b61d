"""The jobs that are submitted to a real SLURM's queue. The jobs are held, and never run."""

import re
import shutil

import pytest

from backflow.monitoring.slurm_client import run_command

HOLD_FLAG = "+hydra.launcher.additional_parameters.hold=true"


def query_job(job):
    return dict(re.findall(r"(\S+?)=(\S*)", run_command("scontrol", "show", "job", job)))


def query_dependencies(job):
    return set(re.findall(r"afterany:(\d+)", query_job(job)["Dependency"]))


def get_array_id(job):
    return job.partition("_")[0]


def test_rerun_submits_only_jobs_that_left_queue(slurm, monkeypatch):
    monkeypatch.setenv("SQUEUE_NAMES", "another-project")
    slurm.submit_sweep(3, HOLD_FLAG)
    first, queue = slurm.read_slurm_ids(), slurm.query_queue()
    assert len(queue) == 5
    assert slurm.read_states() == ["queued"] * 3
    assert "cause: JobHeldUser" in slurm.get_status()
    assert "Jobs: 3 queued" in slurm.submit_sweep(3, "dry_run=true").stdout
    assert "Jobs: 0 done, 3 running or queued" in slurm.submit_sweep(3, HOLD_FLAG).stdout
    assert slurm.query_queue() == queue

    run_command("scancel", first[1])
    assert slurm.read_states() == ["queued", "stopped", "queued"]
    assert "Submitted 1 jobs and 0 base checkpoints" in slurm.submit_sweep(3, HOLD_FLAG).stdout
    second, (base,) = slurm.read_slurm_ids(), set(queue) - set(first)
    assert [old == new for old, new in zip(first, second, strict=True)] == [True, False, True, False]
    assert query_dependencies(second[1]) == {base}
    assert query_dependencies(second[3]) == {get_array_id(first[0]), second[1]}

    run_command("scancel", second[3])
    assert "Submitted" not in slurm.submit_sweep(3, HOLD_FLAG).stdout
    assert slurm.query_queue()[slurm.read_slurm_ids()[3]] == "PENDING"


def test_queued_jobs_depend_on_resubmitted_base(slurm):
    slurm.submit_sweep(2, HOLD_FLAG)
    jobs, before = slurm.read_slurm_ids(), set(slurm.query_queue())
    run_command("scancel", *before - set(jobs))
    assert "Submitted 0 jobs and 1 base checkpoints" in slurm.submit_sweep(2, HOLD_FLAG).stdout
    (base,) = set(slurm.query_queue()) - before
    assert all(base in query_dependencies(job) for job in jobs[:2])


def test_copied_output_directory_ignores_original_jobs(slurm, run_job_in):
    slurm.submit_sweep(1, HOLD_FLAG)
    copy = shutil.copytree(slurm.out, slurm.directory / "copy", symlinks=True)
    assert "Jobs: 1 stopped" in run_job_in(copy, *slurm.make_arguments(1, "dry_run=true")).stdout


def test_unavailable_slurm_gives_unknown_states_and_submits_nothing(slurm):
    slurm.submit_sweep(1, HOLD_FLAG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(slurm.directory))
        assert slurm.read_states() == ["unknown"]
        assert "`squeue` is not on the PATH" in slurm.get_status()
        assert "is not on the PATH" in slurm.submit_sweep(1, check=False).stderr
    assert len(slurm.query_queue()) == 3


def test_jobs_respect_cluster_array_time_and_gpu_limits(restricted_slurm, monkeypatch):
    slurm = restricted_slurm
    monkeypatch.setenv("SBATCH_PARTITION", "short")
    monkeypatch.setenv("SBATCH_ACCOUNT", "not-this-one")
    slurm.submit_sweep(7, HOLD_FLAG, "device=auto", "hydra.launcher.account=lab", "hydra.launcher.array_parallelism=6")
    *jobs, report = slurm.read_slurm_ids()
    (base,) = set(slurm.query_queue()) - {*jobs, report}
    arrays = list(dict.fromkeys(map(get_array_id, jobs)))
    assert [sum(get_array_id(job) == array for job in jobs) for array in arrays] == [3, 3, 1]
    assert [query_dependencies(array) for array in arrays] == [{base}, {base}, {base, arrays[0]}]
    assert query_dependencies(report) == set(arrays)
    expected = {"Partition": "short", "Account": "lab", "TimeLimit": "00:10:00", "MinMemoryNode": "1G"}
    assert query_job(jobs[0]).items() >= expected.items()
    assert "gpu" in query_job(base)["TresPerNode"] and "gpu" in query_job(jobs[0])["TresPerNode"]
    assert "TresPerNode" not in query_job(report)

    assert "with no GPU" in slurm.submit_sweep(8, HOLD_FLAG, "device=cpu").stdout
    assert "with no GPU" in slurm.submit_sweep(9, HOLD_FLAG, "device=auto", "hydra.launcher.gpus_per_node=0").stdout
    assert "with gres=gpu:1." in slurm.submit_sweep(10, HOLD_FLAG, "device=auto", "hydra.launcher.gres=gpu:1").stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hydra.launcher.partition=gpus", "partition=gpus is unknown. Choose from debug."),
        ("hydra.launcher.timeout_min=0", "timeout_min=0: it must be at least 1"),
        ("hydra.launcher.nodes=2", "a job is one process"),
        ("hydra.launcher.mem_gb=9999999", "SLURM rejected the jobs: Memory specification can not be satisfied"),
        ("hydra.launcher.comment='x\ntouch owned'", "comment must be one line"),
        ("+hydra.launcher.additional_parameters.output=x", "sets --output itself"),
        ("workers=2", "array_parallelism"),
    ],
)
def test_invalid_launcher_setting_submits_nothing(slurm, override, message):
    result = slurm.submit_sweep(2, override, check=False)
    assert result.exit_code == 1
    assert result.stderr.count(message) == 1
    assert "PENDING" not in slurm.query_queue().values()
