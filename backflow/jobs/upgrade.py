"""Support for output directories from before `stage.clip` existed, whose base checkpoints are unclipped."""

import shlex
from collections.abc import Sequence

from backflow.jobs.job import Job
from backflow.jobs.pretrain_job import SetupJob
from backflow.logs import get_logger
from backflow.store.shards import SHARDS
from backflow.store.studies import MAPS, PREDICTIONS, TRANSITIONS
from backflow.store.sweeps import Sweep

logger = get_logger(__name__)
# The arms that `experiment=open_choices` did not have then.
ADDED_ARMS = ("epoch_schedule", "no_normalisation", "independent_dropout", "random_head")


def get_resume_command(sweep: Sweep) -> str:
    """Return the sweep's command, with the overrides under which it plans the recorded jobs."""
    if all("clip" in job["common"]["stage"] for job in sweep.jobs if "stage" in job["common"]):
        return sweep.command
    overrides = ["stage.clip=null"]
    experiments = sweep.jobs[0]["names"]["experiment"].split("+")
    if "open_choices" in experiments and "~arms" not in shlex.split(sweep.command):
        overrides += [f"~arms.{name}" for name in ADDED_ARMS]
    return f"{sweep.command} {shlex.join(overrides)}"


def warn_about_unclipped_groups(jobs: Sequence[Job]) -> None:
    """Warn if `out` holds groups that differ from those of `jobs` only in `stage.clip`, and that no job continues."""
    job_ids = {job.id for job in jobs}
    clipped_jobs = {job.id: job for job in jobs if isinstance(job, SetupJob) and "stage.clip" in job.settings}
    unclipped_jobs = [job for job in map(_remove_clip, clipped_jobs.values()) if job.id not in job_ids]
    if stored := [job for job in unclipped_jobs if _has_stored_rows(job)]:
        logger.warning(
            f"{stored[0].out} holds the groups of {len(stored)} of these {len(job_ids)} jobs with unclipped base "
            "training. This command clips it (stage.clip), so its base checkpoints and groups are separate. To "
            "continue the unclipped groups, add stage.clip=null."
        )


def _remove_clip(job: SetupJob) -> SetupJob:
    settings = {key: value for key, value in job.settings.items() if key != "stage.clip"}
    return job.model_copy(update={"settings": settings})


def _has_stored_rows(job: SetupJob) -> bool:
    tables = (SHARDS, MAPS, PREDICTIONS, TRANSITIONS)  # the table that each kind of job writes first
    return any(table.find_file(job.out, group_id) for group_id in job.list_group_ids() for table in tables)
