"""The callables that SLURM jobs run. Each is pickled at submission, so later config edits do not affect it."""

import os
import signal
import sys
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from submitit.core.utils import UncompletedJobError
from submitit.helpers import Checkpointable

from backflow.errors import BackflowError
from backflow.jobs.job import deserialize_job
from backflow.launchers.execution import build_report_command, execute_job, get_slurm_id, record_attempt
from backflow.launchers.signals import Terminated, raise_on_signals
from backflow.logs import get_logger, route_logs
from backflow.monitoring import slurm_client

logger = get_logger(__name__)
REQUEUE_LIMIT = "reached its time limit too often; raise hydra.launcher.timeout_min or hydra.launcher.max_num_timeout"


@dataclass
class SlurmTask(Checkpointable):
    job_record: dict[str, Any]
    out: Path
    working_directory: Path

    @route_logs()
    def __call__(self) -> None:
        # submitit's handler counts the requeues and requeues immediately, so it is deferred until the job has saved.
        count_and_requeue: Any = signal.getsignal(signal.SIGUSR2)
        job = deserialize_job(self.job_record, self.out)
        with raise_on_signals(signal.SIGUSR2):
            try:
                with chdir(self.working_directory if self.working_directory.is_dir() else self.out):
                    message = execute_job(job, runs_prerequisites=False)
            except Terminated as termination:
                try:
                    if termination.signal == signal.SIGUSR2:
                        count_and_requeue(termination.signal)
                except UncompletedJobError:
                    record_attempt(job, "failed", REQUEUE_LIMIT)
                    logger.error("error: %s", REQUEUE_LIMIT)
                    sys.exit(1)
                with suppress(BackflowError):  # scontrol fails if SLURM is requeueing the job itself
                    # Not SLURM_JOB_ID: for an array's last task, that names the whole array.
                    if (job_id := get_slurm_id()) and slurm_client.was_preempted(job_id):
                        slurm_client.run_command("scontrol", "requeue", job_id)
                raise
        if message:
            logger.error("error: %s", message)
            sys.exit(1)


@dataclass
class ReportTask:
    out: Path

    def __call__(self) -> None:
        os.execv(sys.executable, build_report_command(self.out))
