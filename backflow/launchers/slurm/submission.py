"""Submitting a sweep to SLURM: prerequisites first, then the jobs, then the report. It does not wait for them."""

import shlex
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from backflow.errors import BackflowError
from backflow.jobs.job import Job, collect_prerequisites
from backflow.launchers.slurm.options import describe_gpus, get_report_options, resolve_slurm_options
from backflow.launchers.slurm.sbatch import SubmissionError, format_afterany, submit_array
from backflow.launchers.slurm.tasks import ReportTask, SlurmTask
from backflow.logs import get_logger
from backflow.monitoring import slurm_client
from backflow.monitoring.job_status import ACTIVE_STATES, JobStatus, JobStatusReader
from backflow.store.filesystem import get_lock
from backflow.store.sweeps import REPORT_JOB_ID, Submission, Sweep, write_record, write_sweep

logger = get_logger(__name__)
COMPLETING_TIMEOUT_S = 90


def submit_jobs(sweep: Sweep, jobs: Sequence[Job], options: dict[str, Any]) -> None:
    """Record the sweep, and submit those of its jobs that are neither done, running nor queued."""
    out, options = jobs[0].out, resolve_slurm_options(options, jobs)
    write_sweep(out, sweep)
    with get_lock(out, "submit"):
        # Statuses are read before progress, so that a job that ends in between is done and is not resubmitted.
        statuses = _wait_for_statuses(out, [REPORT_JOB_ID, *(job.id for job in (*collect_prerequisites(jobs), *jobs))])
        unfinished = [job for job in jobs if not job.is_done()]
        # A job whose pilot has just ended has new prerequisites, which it runs itself.
        bases = [job for job in collect_prerequisites(unfinished) if job.id in statuses]
        new_jobs = [job for job in unfinished if statuses[job.id].state not in ACTIVE_STATES]
        new_bases = [job for job in bases if not statuses[job.id].submission]

        def get_queued_ids(candidates: Sequence[Job]) -> list[str]:
            return _get_array_ids(submission for job in candidates if (submission := statuses[job.id].submission))

        base_ids = _submit_arrays(new_bases, options, after=[])
        for job in unfinished if base_ids else ():
            if statuses[job.id].state == "queued" and (submission := statuses[job.id].submission):
                _add_dependencies(job, submission, base_ids)
        job_ids = _submit_arrays(new_jobs, options, after=[*get_queued_ids(bases), *base_ids])
        logger.info("Jobs: %d done, %d running or queued", len(jobs) - len(unfinished), len(unfinished) - len(new_jobs))
        if new_jobs or new_bases:
            gpus = describe_gpus(options)
            logger.info("Submitted %d jobs and %d base checkpoints, with %s.", len(new_jobs), len(new_bases), gpus)
        report = _ensure_report(out, options, statuses[REPORT_JOB_ID], after=[*get_queued_ids(unfinished), *job_ids])
    logger.info("SLURM job %s writes %s once they have ended.", report.slurm_id, out / "report.html")
    logger.info("Monitor them with: python -m backflow.status %s", shlex.quote(f"out={out}"))


def _wait_for_statuses(out: Path, job_ids: list[str]) -> dict[str, JobStatus]:
    """Poll while a job is COMPLETING, as just after `scancel`: SLURM does not yet report whether it is requeued."""
    deadline = time.monotonic() + COMPLETING_TIMEOUT_S
    while True:
        reader = JobStatusReader(out)
        statuses = {job_id: reader.get_status(job_id) for job_id in job_ids}
        if reader.slurm_error:
            raise BackflowError(reader.slurm_error)
        entries = [reader.get_queue_entry(status.submission) for status in statuses.values() if status.submission]
        if time.monotonic() > deadline or not any(entry and entry.state == "COMPLETING" for entry in entries):
            return statuses
        time.sleep(1)


def _get_array_ids(submissions: Iterable[Submission]) -> list[str]:
    """In a dependency, an array's id stands for all its tasks."""
    return list(dict.fromkeys(submission.slurm_id.partition("_")[0] for submission in submissions))


def _submit_arrays(jobs: Sequence[Job], options: dict[str, Any], after: list[str]) -> list[str]:
    """Split the jobs to fit MaxArraySize. Later arrays depend on earlier ones, so that `array_parallelism` holds."""
    size, array_ids = slurm_client.query_max_array_size(), list[str]()
    concurrency = max(1, options["array_parallelism"] // size)
    for first in range(0, len(jobs), size):
        chunk = jobs[first : first + size]
        tasks = [SlurmTask(job.serialize(), job.out, Path.cwd()) for job in chunk]
        dependencies = after if len(array_ids) < concurrency else [*after, array_ids[-concurrency]]
        submissions = submit_array(tasks, chunk[0].out, options, dependencies)
        for job, submission in zip(chunk, submissions, strict=True):
            write_record(job.out, job.id, submission)
        array_ids += _get_array_ids(submissions)
    return array_ids


def _add_dependencies(job: Job, submission: Submission, slurm_ids: list[str]) -> None:
    """Make a queued job wait also for prerequisites that were resubmitted."""
    after, job_id = [*submission.after, *slurm_ids], submission.slurm_id
    with suppress(BackflowError):  # the job has just started
        slurm_client.run_command("scontrol", "update", f"JobId={job_id}", f"Dependency={format_afterany(after)}")
        write_record(job.out, job.id, submission.model_copy(update={"after": after}))


def _ensure_report(out: Path, options: dict[str, Any], previous: JobStatus, after: list[str]) -> Submission:
    if previous.submission and previous.state == "queued" and set(after) <= set(previous.submission.after):
        return previous.submission
    options = options | {"name": f"{options['name']}-report"}
    try:
        (submission,) = submit_array([ReportTask(out)], out, get_report_options(options), after)
    except SubmissionError:  # some GPU partitions reject jobs without a GPU
        (submission,) = submit_array([ReportTask(out)], out, options, after)
    write_record(out, REPORT_JOB_ID, submission)
    return submission
