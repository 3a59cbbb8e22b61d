"""A job's status, from its records, its lock and SLURM's queue. Imports no torch."""

from pathlib import Path
from typing import NamedTuple

from backflow.errors import BackflowError
from backflow.monitoring import slurm_client
from backflow.monitoring.slurm_client import QueueEntry, get_last_line, parse_final_state
from backflow.store.filesystem import is_disk_full
from backflow.store.sweeps import (
    DISK_FULL_CAUSE,
    Attempt,
    Submission,
    get_job_lock,
    is_locked,
    read_attempt,
    read_submission,
)

ACTIVE_STATES = ("running", "queued")
KILLED_CAUSE = "killed by SIGKILL or the out-of-memory killer"
STATUS_BY_SLURM_STATE = {
    "CANCELLED": ("stopped", "cancelled"),
    "PREEMPTED": ("stopped", "pre-empted"),
    "TIMEOUT": ("failed", "reached its time limit; raise hydra.launcher.timeout_min"),
    "OUT_OF_MEMORY": ("failed", "out of memory; raise hydra.launcher.mem_gb"),
    "NODE_FAIL": ("failed", "its node failed"),
}
NORMAL_PENDING_REASONS = ("None", "Dependency", "Priority", "Resources", "JobArrayTaskLimit", "BeginTime")


class JobStatus(NamedTuple):
    """The state of a job with incomplete results: running, queued, failed, stopped, missing or unknown."""

    state: str
    cause: str = ""
    log: str = ""
    submission: Submission | None = None  # while SLURM has the job in its queue


class JobStatusReader:
    """Reads the statuses of one output directory's jobs, with one `squeue` call per user."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.slurm_error = ""  # why `squeue` failed, as it does when results are read on another machine
        self.is_disk_full = is_disk_full(out)
        # A full disk also prevents a job from recording why it ended.
        self._unrecorded_cause = DISK_FULL_CAUSE if self.is_disk_full else KILLED_CAUSE
        self._queues: dict[str, dict[str, QueueEntry]] = {}

    def get_queue_entry(self, submission: Submission) -> QueueEntry | None:
        if submission.user not in self._queues:
            try:
                self._queues[submission.user] = slurm_client.query_queue(submission.user, self.out)
            except BackflowError as error:
                self._queues[submission.user], self.slurm_error = {}, str(error)
        return self._queues[submission.user].get(submission.slurm_id)

    def get_status(self, job_id: str, pending_since: float | None = None) -> JobStatus:
        """`pending_since` is the start time of a running command whose sweep includes this job."""
        submission = read_submission(self.out, job_id)
        entry = self.get_queue_entry(submission) if submission else None
        attempt = read_attempt(self.out, job_id)
        if submission and entry and entry.state not in slurm_client.TERMINAL_STATES:
            log = str(self.out / submission.log)
            if entry.state in ("RUNNING", "COMPLETING"):
                return JobStatus("running", "", log, submission)
            return JobStatus("queued", "" if entry.reason in NORMAL_PENDING_REASONS else entry.reason, log, submission)
        may_be_running = attempt and (attempt.state == "running" or attempt.cause == DISK_FULL_CAUSE)
        if attempt and may_be_running and is_locked(get_job_lock(self.out, job_id)):
            return JobStatus("running", log=attempt.log and str(self.out / attempt.log))
        if pending_since and not (attempt and attempt.time >= pending_since):
            return JobStatus("queued")
        if submission and attempt and attempt.slurm_id == submission.slurm_id:
            return self._get_slurm_status(submission, entry, attempt)
        if submission and (not attempt or attempt.time < submission.time):
            return self._get_slurm_status(submission, entry, None)
        return self._get_attempt_status(attempt)

    def _get_attempt_status(self, attempt: Attempt | None) -> JobStatus:
        if not attempt or attempt.state == "done":
            return JobStatus("missing")
        log = attempt.log and str(self.out / attempt.log)
        if attempt.state == "running":
            return JobStatus("failed", self._unrecorded_cause, log)
        return JobStatus(attempt.state, attempt.cause, log)

    def _get_slurm_status(self, submission: Submission, entry: QueueEntry | None, attempt: Attempt | None) -> JobStatus:
        """Return the status of a job that SLURM is no longer running or queueing."""
        if attempt and attempt.state in ("failed", "done"):
            return self._get_attempt_status(attempt)
        log = self.out / submission.log
        text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else None
        final_state = entry.state if entry and entry.state in STATUS_BY_SLURM_STATE else parse_final_state(text or "")
        if self.slurm_error and not final_state:
            return JobStatus("unknown", self.slurm_error)
        if text is None:
            if not entry or entry.state == "CANCELLED":
                return JobStatus("stopped", "it left the queue without starting")
            return JobStatus("failed", f"it left the queue without starting; check that the nodes can write to {log}")
        if final_state:
            return JobStatus(*STATUS_BY_SLURM_STATE[final_state], str(log))
        if attempt:
            return self._get_attempt_status(attempt)
        return JobStatus("failed", get_last_line(text) or self._unrecorded_cause, str(log))
