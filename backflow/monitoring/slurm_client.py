"""Queries to SLURM. None requires `sacct`."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from backflow.errors import BackflowError

TERMINAL_STATES = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"
}  # fmt: skip
# Messages that slurmstepd writes to a job's log, which remains after the controller has purged the job.
LOG_STATE_PATTERNS = {
    r"oom[-_]kill event": "OUT_OF_MEMORY",
    r"CANCELLED AT \S+ DUE TO TIME LIMIT": "TIMEOUT",
    r"CANCELLED AT \S+ DUE TO PREEMPTION": "PREEMPTED",
    r"CANCELLED AT \S+ DUE TO NODE FAILURE": "NODE_FAIL",
    r"CANCELLED AT ": "CANCELLED",
}


class QueueEntry(NamedTuple):
    state: str
    reason: str  # why it is pending


class Partition(NamedTuple):
    has_gpus: bool
    time_limit_min: int | None


def run_command(*command: str) -> str:
    if not shutil.which(command[0]):
        raise BackflowError(f"`{command[0]}` is not on the PATH. Run this on a machine with SLURM's commands.")
    # The user's filter and format variables would hide jobs from the output.
    env = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SINFO_"))}
    result = subprocess.run(command, capture_output=True, check=False, env=env)
    if result.returncode:
        raise BackflowError(f"SLURM's `{command[0]}` failed: {get_last_line(os.fsdecode(result.stderr))}")
    return os.fsdecode(result.stdout)


def get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def query_queue(user: str, out: Path) -> dict[str, QueueEntry]:
    """Return the user's jobs for `out` that the controller has not purged, including those that just ended.

    Jobs are filtered by `out` because ids repeat across clusters, and records are copied with the results.
    """
    flags = ("--noheader", "--all", "--array", "--states=all", f"--user={user}")
    listing = run_command("squeue", *flags, "-o", "%i|%T|%r|%Z")
    rows = re.findall(rf"^(\w+)\|(\w+)\|([^|\n]*)\|{re.escape(str(out))}$", listing, re.MULTILINE)
    return {slurm_id: QueueEntry(state, reason) for slurm_id, state, reason in rows}


def parse_final_state(log: str) -> str | None:
    """Return the state in which SLURM terminated the last run in a job's log, or None if it did not.

    >>> parse_final_state("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***")
    'TIMEOUT'
    """
    last_run = log.rpartition("Starting with JobEnvironment")[2]
    return next((state for pattern, state in LOG_STATE_PATTERNS.items() if re.search(pattern, last_run)), None)


def query_max_array_size() -> int:
    config = run_command("scontrol", "show", "config")
    return max(1, min(map(int, re.findall(r"(?:^MaxArraySize\s*= |max_array_tasks=)(\d+)", config, re.MULTILINE))))


def query_partition(names: str | None) -> Partition:
    """Return the resources of the comma-separated partitions `names`, or of the default partition."""
    listing = run_command("sinfo", "--noheader", "--all", "-o", "%P|%l|%G")
    rows = re.findall(r"^([^|*\n]+)(\*?)\|(.*?)\|(.*)$", listing, re.MULTILINE)
    known = dict.fromkeys(name for name, *_ in rows)
    chosen = names.split(",") if names else [name for name, default, *_ in rows if default]
    if unknown := [name for name in chosen if name not in known]:
        raise BackflowError(f"hydra.launcher.partition={unknown[0]} is unknown. Choose from {', '.join(known)}.")
    has_gpus = any("gpu" in resources for name, _, _, resources in rows if name in chosen)
    limits = [_parse_minutes(limit) for name, _, limit, _ in rows if name in chosen]
    return Partition(has_gpus, min(filter(None, limits), default=None))


def _parse_minutes(limit: str) -> int | None:
    """Parse a SLURM time limit. Return None if it is unlimited.

    >>> [_parse_minutes(limit) for limit in ("30:00", "4:00:00", "2-00:00:00", "infinite")]
    [30, 240, 2880, None]
    """
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)):
        return None
    days, hours, minutes = map(int, match.groups("0"))
    return (days * 24 + hours) * 60 + minutes


def was_preempted(job_id: str) -> bool:
    """Return whether SLURM is terminating this job to run one of higher priority."""
    return bool(re.search(r"\bPreemptTime=\d", run_command("scontrol", "show", "job", job_id)))
