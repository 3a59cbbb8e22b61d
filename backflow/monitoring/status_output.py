"""The output of `status` and of a dry run."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from backflow.errors import BackflowError
from backflow.jobs.job import Job, RunContext, collect_prerequisites, deduplicate_jobs, get_thread_count
from backflow.logs import make_console
from backflow.monitoring.job_status import ACTIVE_STATES, JobStatusReader
from backflow.monitoring.sweep_status import JobRequest, tabulate_status
from backflow.store.shards import NAME_COLUMNS, SHARDS
from backflow.store.sweeps import REPORT_JOB_ID, list_attempt_files, read_submission


def print_status(out: Path, requests: Sequence[JobRequest]) -> None:
    console, reader = make_console(), JobStatusReader(out)
    groups = tabulate_status(requests, reader)
    console.print(f"{_format_states(groups)}\n\nGroups: {_format_counts(groups)}")
    prerequisites: list[Job] = []
    for request in requests if (groups.state != "done").any() else ():
        with suppress(BackflowError):  # a corrupt file, which its group's row already names
            prerequisites += () if request.outdated_record else request.job.get_prerequisites()
    bases = tabulate_status([JobRequest(job) for job in deduplicate_jobs(prerequisites)], reader)
    if not bases.empty:
        console.print(f"Base checkpoints to train: {_format_counts(bases)}")
    console.print(f"Report: {_describe_report(reader)}")
    if reader.is_disk_full:
        console.print(f"The disk of {out} is full.")
    for table in (bases, groups):
        for (state, cause, log), rows in table[table.cause != ""].groupby(["state", "cause", "log"], sort=False):
            console.print(f"\n{state}: {'; '.join(rows.label)}\n  cause: {cause}" + (f"\n  log: {log}" if log else ""))
    for command in groups[~groups.state.isin(["done", "outdated", *ACTIVE_STATES])].command.unique():
        console.print(f"\nTo finish, run:\n  {command}")


def describe_unrecorded_groups(out: Path, recorded_ids: set[str]) -> list[str]:
    """Return a line for each shard that no sweep requests, such as a copied file or a library result."""
    lines = []
    for group_id in sorted(SHARDS.index_files(out).keys() - recorded_ids):
        with suppress(BackflowError):  # `find_file_problems` names the file
            rows = SHARDS.read_rows(out, group_id)
            label = " ".join(filter(None, rows.loc[0, list(NAME_COLUMNS)].dropna()))
            lines.append(f"stored   {len(rows.drop_duplicates(['run', 'seed', 'repeat']))}  {label}")
    return lines


def _describe_report(reader: JobStatusReader) -> str:
    page, submission = reader.out / "report.html", read_submission(reader.out, REPORT_JOB_ID)
    status, page_time = reader.get_status(REPORT_JOB_ID), page.stat().st_mtime if page.exists() else 0
    if submission and (status.state in ACTIVE_STATES or page_time < submission.time):
        return f"{status.state} as SLURM job {submission.slurm_id}" + (f" ({status.cause})" if status.cause else "")
    if page_time and all(page_time >= path.stat().st_mtime for path in list_attempt_files(reader.out)):
        return str(page)
    return f"{'older than the results' if page_time else 'none yet'}; python -m backflow.aggregate writes it"


def print_dry_run(jobs: Sequence[Job], is_local: bool) -> None:
    console, reader, rows = make_console(), JobStatusReader(jobs[0].out), []
    for job in jobs:
        status, groups = reader.get_status(job.id), job.get_progress()
        state = "done" if all(group.complete for group in groups) else status.state
        counts = sum(group.done_count for group in groups), sum(group.expected_count for group in groups)
        rows.append((state, *counts, job.label, len(groups)))
    table = pd.DataFrame(rows, columns=["state", "done", "wanted", "label", "groups"])
    unfinished = [job for job, state in zip(jobs, table.state, strict=True) if state != "done"]
    bases = collect_prerequisites(unfinished)
    console.print(f"{_format_states(table)}\n\nJobs: {_format_counts(table)}\nGroups: {table.groups.sum()}")
    console.print(f"Base checkpoints to train: {len(bases)}")
    if is_local and (estimate := _format_estimate([*bases, *unfinished])):  # a login node's speed is irrelevant
        console.print(estimate)


def _format_estimate(jobs: Sequence[Job]) -> str:
    contexts = ((job, RunContext(job.common.device, get_thread_count(job, job.common.workers))) for job in jobs)
    if not (estimates := [cost for job, context in contexts if (cost := job.estimate_cost(context))]):
        return ""
    seconds, peak_bytes = zip(*estimates, strict=True)
    concurrency = min(jobs[0].common.workers, len(estimates))
    hours, peak = max(sum(seconds) / concurrency, *seconds) / 3600, sum(sorted(peak_bytes)[-concurrency:])
    coverage = f" It covers {len(estimates)} of {len(jobs)} jobs and checkpoints." * (len(estimates) < len(jobs))
    duration = f"{hours:,.0f}" if hours >= 100 else f"{hours:.2g}"
    return f"Estimate for this machine: {duration} hours, {peak / 1e9:.1f} GB at the peak.{coverage}"


def _format_states(rows: pd.DataFrame) -> str:
    counts = [f"{done}/{expected}" for done, expected in zip(rows["done"], rows["wanted"], strict=True)]
    width, columns = max(map(len, counts)), zip(rows.state, counts, rows.label, strict=True)
    return "\n".join(f"{state:8} {count:>{width}}  {label}" for state, count, label in columns)


def _format_counts(rows: pd.DataFrame) -> str:
    return ", ".join(f"{count} {state}" for state, count in rows.state.value_counts().items())
