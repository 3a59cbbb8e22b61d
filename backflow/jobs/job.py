"""The base class of job specifications, and the registry of job kinds. Imports no torch."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

from joblib import cpu_count
from pydantic import BaseModel, ConfigDict, Field

from backflow.config.schema import CommonConfig
from backflow.errors import BackflowError

# For each kind: its class, runner, result printer and cost estimator, relative to `backflow` and imported on use.
# A stored job names only its kind, so this code can move.
_STUDY_FUNCTIONS = ("studies.runner:run_study", "monitoring.results:print_study_results", None)
_WITNESS_FUNCTIONS = ("monitoring.results:print_witness_results", "jobs.cost_estimate:estimate_witness_job")
KINDS: dict[str, tuple[str | None, ...]] = {
    "base": ("jobs.pretrain_job:PretrainJob", "jobs.pretrain_runner:run_job", None, "jobs.cost_estimate:estimate_base"),
    "witness": ("jobs.witness_job:WitnessJob", "jobs.witness_runner:run_witness_job", *_WITNESS_FUNCTIONS),
    "precise": ("jobs.precision_job:PrecisionTargetJob", "jobs.witness_runner:run_precision_job", *_WITNESS_FUNCTIONS),
    "kernel": ("kernel.job:KernelJob", "kernel.runner:run_job", "monitoring.results:print_kernel_results", None),
    "tomography": ("studies.jobs:TomographyJob", *_STUDY_FUNCTIONS),
    "linearised": ("studies.jobs:LinearisedJob", *_STUDY_FUNCTIONS),
    "curriculum": ("studies.jobs:CurriculumJob", *_STUDY_FUNCTIONS),
}
ROLES = ("class", "runner", "printer", "estimator")


def resolve_kind(kind: str, role: str) -> Any:
    """Import the object registered for `kind` in `role`. An unregistered role gives a function that returns None."""
    name = KINDS[kind][ROLES.index(role)]
    return resolve_name(f"backflow.{name}") if name else lambda *_: None


class GroupProgress(NamedTuple):
    group: str
    label: str
    done_count: int
    expected_count: int
    complete: bool


class RunContext(NamedTuple):
    device: str
    threads: int
    runs_prerequisites: bool = True  # false if they were submitted as separate jobs


class Job(BaseModel):
    """An immutable, validated unit of work. Running it again computes only what is missing."""

    model_config = ConfigDict(frozen=True)
    kind: ClassVar[str]
    out: Path = Field(exclude=True)  # not stored, so that the output directory can be moved
    common: CommonConfig
    python_path: list[str] = Field(default_factory=list)

    @property
    def id(self) -> str:
        """Equal for two jobs that have the same work."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        raise NotImplementedError

    def get_progress(self) -> list[GroupProgress]:
        raise NotImplementedError

    def get_prerequisites(self) -> Sequence["Job"]:
        """Return the unfinished jobs that this job depends on. Other jobs may share them."""
        return ()

    def list_group_ids(self) -> list[str]:
        return []

    def list_warnings(self) -> list[str]:
        """Return what the user must know of the stored results before this job starts."""
        return []

    def is_done(self) -> bool:
        return all(progress.complete for progress in self.get_progress())

    def serialize(self) -> dict[str, Any]:
        return {"kind": self.kind, **self.model_dump(mode="json")}

    def run(self, context: RunContext) -> None:
        resolve_kind(self.kind, "runner")(self, context)

    def estimate_cost(self, context: RunContext) -> tuple[float, float] | None:
        """Return the seconds and peak bytes of the missing work on this machine, if this kind has an estimator."""
        return resolve_kind(self.kind, "estimator")(self, context)


def deserialize_job(record: dict[str, Any], out: Path) -> Job:
    if record.get("kind") not in KINDS:
        raise BackflowError(f"{out / 'sweeps'} has a job of the unknown kind {record.get('kind')}. Upgrade backflow.")
    return resolve_kind(record["kind"], "class").model_validate(record | {"out": out})


def deduplicate_jobs(jobs: Sequence[Job]) -> list[Job]:
    return list({job.id: job for job in jobs}.values())


def collect_prerequisites(jobs: Sequence[Job]) -> list[Job]:
    return deduplicate_jobs([prerequisite for job in jobs for prerequisite in job.get_prerequisites()])


def get_thread_count(job: Job, worker_count: int = 1) -> int:
    """The count is independent of how many jobs remain, because a result's rounding depends on it."""
    if job.common.threads:
        return job.common.threads
    if value := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip():
        if not value.isdecimal() or not int(value):
            raise BackflowError(f"OMP_NUM_THREADS={value}: expected a positive integer.")
        return int(value)
    core_count = int(os.environ.get("SLURM_CPUS_PER_TASK") or cpu_count(only_physical_cores=True))
    return max(1, core_count // worker_count)


def check_unchanged(name: str, planned: Any, actual: Any) -> None:
    if planned != actual and re.sub(r"\+\w+", "", str(actual)) == str(planned):  # see `Target.hash_source`
        raise BackflowError(
            f"{name} was planned without a hash of the modules that it imports, so it cannot be checked. Run the "
            "original command again, with the current `out`."
        )
    if planned != actual:
        raise BackflowError(f"{name} has changed since this job was planned. Run the original command again.")
