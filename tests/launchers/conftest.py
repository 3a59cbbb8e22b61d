"""A sweep harness with fault injection, and fixtures for the test SLURM cluster."""

import contextlib
import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import pytest

import backflow
from backflow import status
from backflow.errors import BackflowError
from backflow.monitoring import slurm_client
from backflow.monitoring.sweep_status import read_requests, read_sweep_status
from backflow.store.sweeps import REPORT_JOB_ID, read_submission

LOCAL_SLURM = Path(__file__).parents[2] / ".ci" / "local-slurm"
SPECIAL_CHARACTER_NAME = 'it\'s 50%j "off" #1 $HOME é'
REPEATS = 6
# A cluster with small arrays, a GPU that does not work, and partitions that pre-empt or allow little time.
RESTRICTED_CONFIG = """MaxArraySize=3
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=short Nodes=ALL MaxTime=10
PartitionName=requeues Nodes=ALL PreemptMode=REQUEUE
PartitionName=cancels Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=10
NodeName=DEFAULT Gres=gpu:1"""


class SweepHarness:
    """A toy sweep over `regime.k`, with a user config directory. Job k can be given a fault."""

    def __init__(self, directory, run_job_in, start):
        self.directory, self.out, self._run_in, self._start = directory, directory / "out", run_job_in, start
        self.write_file(
            "metric/faulty.yaml", "# @package metrics.faulty\n_target_: users_metric.faulty_tv\njob: ${regime.k}\n"
        )
        self.write_file(
            "hydra/launcher/site.yaml", "defaults: [slurm]\ncpus_per_task: 1\nmem_gb: 1\narray_parallelism: 1\n"
        )
        shutil.copy(Path(__file__).with_name("sweep_faults.py"), directory / "users_metric.py")

    def write_file(self, name, text):
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (self.directory / name).write_text(text)

    def make_arguments(self, job_count, *overrides):
        k_values = ",".join(str(k) for k in range(1, job_count + 1))
        toy = [
            "stage=init",
            "break=none",
            "metric=faulty",
            f"repeats={REPEATS}",
            "save_every=60",
            f"regime.k={k_values}",
        ]
        return ["-m", f"--config-dir={self.directory}", *toy, *overrides]

    def run_sweep(self, job_count, *overrides, check=True):
        return self._run_in(self.out, *self.make_arguments(job_count, *overrides), check=check)

    def start_sweep(self, job_count, *overrides, **options):
        return self._start(*self.make_arguments(job_count, *overrides), out=self.out, **options)

    def submit_sweep(self, job_count, *overrides, check=True):
        return self.run_sweep(job_count, "hydra/launcher=site", *overrides, check=check)

    def set_faults(self, *actions):
        """Set the fault of each job in order: "raise", "kill", "hang" or None. Other jobs have no fault."""
        for stale in list(self.directory.glob("fault-*")):
            stale.unlink()
        for k, action in enumerate(actions, start=1):
            if action:
                self.write_file(f"fault-{k}", action)

    def wait_until(self, condition, timeout_s=240):
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            assert time.monotonic() < deadline, self.get_status()
            time.sleep(0.25)
        return value

    def wait_until_hanging(self, k):
        """Return the process id of job `k` once it hangs."""
        marker = self.directory / f"fault-{k}.reached"
        pid = int(self.wait_until(lambda: marker.exists() and marker.read_text()))
        marker.unlink()
        return pid

    def query_queue(self):
        return {
            slurm_id: entry.state for slurm_id, entry in slurm_client.query_queue(str(os.getuid()), self.out).items()
        }

    def wait_for_empty_queue(self, timeout_s=240):
        self.wait_until(lambda: set(self.query_queue().values()) <= slurm_client.TERMINAL_STATES, timeout_s)

    def read_groups(self):
        return read_sweep_status(self.out).rows

    def read_states(self):
        return list(self.read_groups().state)

    def read_slurm_ids(self):
        """Return the SLURM ids of the jobs in order, then that of the report."""
        names = [*(request.job.id for request in read_requests(self.out)[0]), REPORT_JOB_ID]
        return [read_submission(self.out, name).slurm_id for name in names]

    def get_status(self):
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            assert status.main([f"out={self.out}"]) == 0
        return stdout.getvalue()

    def read_report(self):
        return (self.out / "report.html").read_text(encoding="utf-8")

    def assert_rows_match_serial_run(self, job_count):
        """Compare the rows with those of each job run separately in this process."""
        serial_out = self.directory / "serial"
        for k in range(1, job_count + 1):
            self._run_in(serial_out, *self.make_arguments(job_count)[:-1], f"regime.k={k}")
        rows = backflow.load(self.out)
        assert len(rows) == len(pd.read_parquet(self.out / "shards")) == job_count * REPEATS
        pd.testing.assert_frame_equal(rows, backflow.load(serial_out), check_exact=True)


@pytest.fixture
def harness(tmp_path, run_job_in, start_job, monkeypatch):
    monkeypatch.setenv("FAULT_EXEMPT_PID", str(os.getpid()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    sweep_harness = SweepHarness(tmp_path / SPECIAL_CHARACTER_NAME, run_job_in, start_job)
    yield sweep_harness
    sweep_harness.set_faults()
    sys.modules.pop("users_metric", None)


@pytest.fixture(scope="session")
def slurm_available():
    """Require the test cluster, because the nodes of a real one cannot access these temporary directories."""
    try:
        config = slurm_client.run_command("scontrol", "show", "config") if "SLURM_CONF" in os.environ else ""
    except BackflowError:
        config = ""
    if "ClusterName = local " not in " ".join(config.split()):
        abort_test = pytest.fail if os.environ.get("BACKFLOW_REQUIRE_SLURM") else pytest.skip
        abort_test('the test SLURM is not running; start one with: eval "$(.ci/local-slurm up)"')


@pytest.fixture
def slurm(slurm_available, harness):
    """`harness`, with SLURM available. Remaining jobs are cancelled at teardown."""
    yield harness
    if active_ids := [
        slurm_id for slurm_id, state in harness.query_queue().items() if state not in slurm_client.TERMINAL_STATES
    ]:
        subprocess.run(["scancel", *active_ids], check=False)


@pytest.fixture
def restricted_slurm(slurm_available, harness, monkeypatch):
    """`harness`, on a separate SLURM with the settings of RESTRICTED_CONFIG."""
    if os.geteuid():
        pytest.skip("only root can start another SLURM")
    with tempfile.TemporaryDirectory(prefix="slurm.", dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        Path(directory, "gres.conf").write_text("Name=gpu File=/dev/null\n")
        settings = {"DIR": directory, "PORT": str(_find_free_ports()), "EXTRA": RESTRICTED_CONFIG, "ACCOUNTING": "0"}
        env = os.environ | {f"LOCAL_SLURM_{key}": value for key, value in settings.items()}
        try:
            subprocess.run([LOCAL_SLURM, "up"], env=env, check=True)
            monkeypatch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
            yield harness
        finally:
            subprocess.run([LOCAL_SLURM, "down"], env=env, check=True)


def _find_free_ports():
    """Return the first of two consecutive free ports."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", first.getsockname()[1] + 1)).close()
            return first.getsockname()[1]
