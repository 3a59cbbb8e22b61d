"""Running one job in this process, and recording its outcome."""

import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from backflow.config.targets import extend_sys_path
from backflow.errors import BackflowError, TargetError, format_user_traceback
from backflow.jobs.job import Job, RunContext, get_thread_count, resolve_kind
from backflow.launchers.signals import describe_signal, raise_on_signals
from backflow.logs import get_logger, route_logs
from backflow.store.filesystem import is_disk_full_error, slugify
from backflow.store.sweeps import (
    DISK_FULL_CAUSE,
    Attempt,
    AttemptState,
    get_job_lock,
    get_log_path,
    is_locked,
    write_attempt,
)

logger = get_logger(__name__)
Failure = tuple[Job, str]  # a job and its error message


def build_report_command(out: Path) -> list[str]:
    return [sys.executable, "-P", "-m", "backflow.aggregate", f"out={out}"]


def get_slurm_id() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def record_attempt(job: Job, state: AttemptState, cause: str = "") -> None:
    attempt = Attempt(state=state, log=_get_log_name(job), cause=cause, slurm_id=get_slurm_id())
    write_attempt(job.out, job.id, attempt)


def execute_job(job: Job, worker_count: int = 1, runs_prerequisites: bool = True) -> str | None:
    """Run the job, and return its error message with any traceback of user code. A signal is recorded and re-raised."""
    log_path, lock = job.out / _get_log_name(job), get_job_lock(job.out, job.id)
    with suppress(OSError):  # a job fails at a result file, and not at its log
        log_path.parent.mkdir(parents=True, exist_ok=True)
    with route_logs(log_path, job.label if worker_count > 1 else ""):
        if is_locked(lock):
            logger.info("Waiting for another process, which is running the same job")
        with raise_on_signals(), lock:
            try:
                record_attempt(job, "running")
                extend_sys_path(job.python_path)
                job.run(RunContext(job.common.device, get_thread_count(job, worker_count), runs_prerequisites))
                if worker_count > 1:  # this line names the job, because its result table has no prefix
                    logger.info("finished")
                resolve_kind(job.kind, "printer")(job)
            except Exception as error:
                logger.debug(traceback.format_exc())
                record_attempt(job, "failed", cause := _describe_error(error))
                hint = "" if isinstance(error, BackflowError | OSError) else f" (the full traceback is in {log_path})"
                return cause + hint + format_user_traceback(error)
            except (KeyboardInterrupt, SystemExit) as interruption:
                record_attempt(job, "stopped", describe_signal(interruption))
                raise
            record_attempt(job, "done")
    return None


def _get_log_name(job: Job) -> str:
    return get_log_path(f"{slugify(*job.label.split()[:3])}-{job.id}")


def _describe_error(error: Exception) -> str:
    text = str(error)
    if is_disk_full_error(error):
        return f"{DISK_FULL_CAUSE} ({text})"
    if isinstance(error, BackflowError | TargetError):
        return text
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return f"Out of memory. Lower batch_size, or request more memory. ({text.splitlines()[0] if text else 'host'})"
    return text if isinstance(error, OSError) else f"{type(error).__name__}: {text}"
