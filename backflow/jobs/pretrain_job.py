"""The base class of jobs that belong to a set-up, and the job that trains one base checkpoint. Imports no torch."""

from typing import Any, ClassVar

from backflow.config.checkpoint_id import hash_checkpoint
from backflow.config.schema import Config
from backflow.jobs.job import GroupProgress, Job
from backflow.store.checkpoints import Checkpoint
from backflow.store.dataset_cache import DataInfo


class SetupJob(Job):
    common: Config
    data: DataInfo
    names: dict[str, str]
    settings: dict[str, Any]  # as in `Group`

    @property
    def setup_label(self) -> str:
        names = self.names
        extra = [names[key] for key, default in (("stage", "early"), ("optimizer", "sgd")) if names[key] != default]
        return " ".join(filter(None, [names["dataset"], names["model"], names["regime"], *extra, names["variant"]]))

    def get_setup_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SetupJob.model_fields}

    def get_pretrain_job(self, seed: int) -> "PretrainJob":
        return PretrainJob(**self.get_setup_fields(), seed=seed)

    def get_unfinished_seeds(self) -> list[int]:
        return []

    def get_prerequisites(self) -> list["PretrainJob"]:
        return [job for job in map(self.get_pretrain_job, self.get_unfinished_seeds()) if not job.is_done()]


class PretrainJob(SetupJob):
    kind: ClassVar[str] = "base"
    seed: int

    @property
    def id(self) -> str:
        return hash_checkpoint(self.settings, self.seed)

    @property
    def label(self) -> str:
        return f"{self.names['dataset']} {self.names['model']} {self.names['stage']} base, seed {self.seed}"

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.out, self.id)

    def get_progress(self) -> list[GroupProgress]:
        is_done = self.checkpoint.path.exists()
        return [GroupProgress(self.id, self.label, int(is_done), 1, is_done)]
