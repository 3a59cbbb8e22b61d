"""The assignment of each requested group to a family of tests. See docs/statistics.md."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from backflow.errors import BackflowError
from backflow.jobs.job import Job
from backflow.jobs.witness_job import WitnessJob
from backflow.store.shards import hash_family
from backflow.store.sweeps import read_sweep, read_sweep_times


def assign_families(jobs: Sequence[Job]) -> list[Job]:
    """Return one command's jobs with their `families`. A group that an earlier command requested keeps its family."""
    witness_jobs = [job for job in jobs if isinstance(job, WitnessJob)]
    experiments = {group.id: job.names["experiment"] for job in witness_jobs for group in job.groups.values()}
    command_family = hash_family(experiments)
    families = {group_id: name or command_family for group_id, name in experiments.items()}
    families |= _read_families(jobs[0].out)
    return [
        job.model_copy(update={"families": {group.id: families[group.id] for group in job.groups.values()}})
        if isinstance(job, WitnessJob)
        else job
        for job in jobs
    ]


def _read_families(out: Path) -> dict[str, str]:
    families: dict[str, str] = {}
    for sweep_id in read_sweep_times(out):
        with suppress(BackflowError, OSError):  # `status` and the report name an unreadable record
            for record in read_sweep(out, sweep_id).jobs:
                families |= record.get("families", {})
    return families
