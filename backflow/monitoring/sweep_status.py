"""The state of every group that the sweeps of an output directory request. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from backflow.errors import BackflowError
from backflow.jobs.job import GroupProgress, Job, deserialize_job
from backflow.monitoring.finish_command import format_finish_command
from backflow.monitoring.job_status import ACTIVE_STATES, JobStatus, JobStatusReader
from backflow.store import sweeps
from backflow.store.tables import TableContents

COLUMNS = ["group", "label", "state", "done", "wanted", "cause", "log", "command"]  # as in summary/unfinished.csv
OUTDATED_CAUSE = "its command now plans other jobs, because code, data or options changed; delete {} to abandon it"


class JobRequest(NamedTuple):
    """A job, and the last command that requested it."""

    job: Job
    command: str = ""
    pending_since: float | None = None  # that command's start time, if it is still running
    outdated_record: Path | None = None  # its record, if that command has since been run again with other jobs


def read_requests(out: Path) -> tuple[list[JobRequest], list[str]]:
    """Return the requests, oldest first, and an error message for each sweep record that cannot be read."""
    latest, problems = dict[str, JobRequest](), []
    requests_by_command: dict[str, tuple[Path, list[str]]] = {}  # the last record, and the ids of its jobs
    for sweep_id, start_time in sweeps.read_sweep_times(out).items():
        try:
            sweep = sweeps.read_sweep(out, sweep_id)
            with sweeps.wrap_parse_errors(sweeps.get_sweep_path(out, sweep_id)):
                jobs = [deserialize_job(record, out) for record in sweep.jobs]
                command = format_finish_command(sweep, sweep_id, out)
        except (BackflowError, OSError) as error:
            problems.append(str(error))
            continue
        since = start_time if sweeps.is_locked(sweeps.get_sweep_lock(out, sweep_id)) else None
        job_ids = [job.id for job in jobs]
        previous_path, previous_ids = requests_by_command.get(command, (None, []))
        for job_id in previous_ids:
            if latest[job_id].command == command:
                latest[job_id] = latest[job_id]._replace(outdated_record=previous_path)
        requests_by_command[command] = sweeps.get_sweep_path(out, sweep_id), job_ids
        for job_id, job in zip(job_ids, jobs, strict=True):
            previous = latest.pop(job_id, None)
            latest[job_id] = JobRequest(job, command, since or (previous.pending_since if previous else None))
    return list(latest.values()), problems


def tabulate_status(requests: Sequence[JobRequest], reader: JobStatusReader) -> pd.DataFrame:
    """Return one row per group. Among a group's jobs, an active one takes precedence, then the newest unfinished."""
    rows = dict[str, tuple[tuple[int, int], list[object]]]()
    for job, command, pending_since, outdated_record in requests:
        try:
            # The status is read first, so that a job that ends between the two reads is done and not failed.
            job_status, groups = reader.get_status(job.id, pending_since), job.get_progress()
        except BackflowError as error:  # one corrupt file must not hide the other groups
            job_status, groups = JobStatus("failed", str(error)), [GroupProgress(job.id, job.label, 0, 0, False)]
        if outdated_record and job_status.state not in ACTIVE_STATES:
            job_status, command = JobStatus("outdated", OUTDATED_CAUSE.format(outdated_record)), ""
        for group, label, done_count, expected_count, complete in groups:
            state, cause, log, _ = JobStatus("done") if complete else job_status
            rank = (0, expected_count) if complete else (2 if state in ACTIVE_STATES else 1, 0)
            rank = (-1, 0) if state == "outdated" else rank
            if group not in rows or rank >= rows[group][0]:
                rows[group] = rank, [group, label, state, done_count, expected_count, cause, log, command]
    return pd.DataFrame([row for _, row in rows.values()], columns=COLUMNS)


def read_sweep_status(out: Path) -> TableContents:
    requests, problems = read_requests(out)
    return TableContents(tabulate_status(requests, JobStatusReader(out)), problems=problems)
