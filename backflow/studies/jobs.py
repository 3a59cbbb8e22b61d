"""The job specifications of the studies: their validation, ids and units of work. Imports no torch."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from backflow.config.schema import Config, flatten_dict
from backflow.errors import BackflowError, to_user_error
from backflow.jobs.job import GroupProgress
from backflow.jobs.pretrain_job import SetupJob
from backflow.settings import Settings
from backflow.store.filesystem import hash_json
from backflow.store.shards import Group
from backflow.store.studies import CURRICULA, MAPS, PREDICTIONS, TRANSITIONS
from backflow.store.tables import ParquetTable
from backflow.studies.settings import Curriculum, Linearised, Tomography

SINGLE_BRANCH_BREAKS = ("backflow.protocol.breaks.none", "backflow.protocol.breaks.reset")

Unit = tuple[ParquetTable, int]  # the table that records it, and its `repeat` there


def hash_code(config: Config) -> str:
    """Return a hash of the definitions of the breaks and the metric."""
    targets = config.breaks, config.metrics
    return hash_json([{name: target.get_identity() for name, target in group.items()} for group in targets])


class StudyJob(SetupJob):
    """One study of one set-up. Each seed's work is a list of units, and each unit is saved as it finishes."""

    study_class: ClassVar[str]  # the dotted name of the `Study` that computes the units
    is_single_branch: ClassVar[bool] = True  # if true, a break cannot read a second branch
    options: Settings
    code: str

    @classmethod
    def from_setup(cls, setup: SetupJob, options: Any) -> Self:
        try:
            validated = cls.model_fields["options"].annotation.model_validate(options)  # type: ignore[union-attr]
        except ValidationError as error:
            raise to_user_error(error, f"{cls.kind}." if isinstance(options, dict) else cls.kind) from None
        job = cls(**setup.get_setup_fields(), options=validated, code=hash_code(setup.common))
        if messages := list(job.find_config_errors()):
            raise BackflowError("\n".join(f"experiment={cls.kind}: {message}" for message in messages))
        return job

    def find_config_errors(self) -> Iterator[str]:
        config = self.common
        if config.dataset.task != "vision":
            yield f"dataset.task must be vision, got {config.dataset.task}."
        if config.precision:
            yield "precision, which `fast` sets, is unsupported in studies. Set seeds, repeats and probe.part instead."
        if config.horizon:
            yield f"horizon must be 0, because a study has no curves; got {config.horizon}."
        if not config.shared_dropout:
            yield "shared_dropout must be true, because a study applies the same steps to every branch."
        if len(config.metrics) > 1:
            yield f"expected one metric, got {len(config.metrics)}. Set metric=tv, or sweep with -m metric=tv,js."
        for name, target in config.breaks.items():
            if self.is_single_branch and target.target not in SINGLE_BRANCH_BREAKS:
                yield f"break={name} is unsupported in single-branch studies. Choose from none, reset."

    def get_study_settings(self) -> dict[str, Any]:
        """Return the study-specific settings that change its results."""
        return flatten_dict({self.kind: self.options.model_dump()})

    @property
    def metric(self) -> str:
        return next(iter(self.common.metrics))

    @property
    def group(self) -> Group:
        chosen = {"break": sorted(self.common.breaks), "metric": self.metric, "study.code": self.code}
        settings = self.settings | self.get_study_settings() | chosen
        return Group(names=self.names | {"break": self.kind}, settings=settings, break_settings={})

    @property
    def id(self) -> str:
        return hash_json([self.group.id, self.common.seeds, len(self.list_units())])

    @property
    def label(self) -> str:
        return f"{self.setup_label} [{self.kind}]"

    def list_units(self) -> list[Unit]:
        """Return one seed's units in execution order."""
        raise NotImplementedError

    def list_group_ids(self) -> list[str]:
        return [self.group.id]

    def find_missing_units(self) -> dict[int, list[Unit]]:
        """Return the missing units of each unfinished seed."""
        units, group_id = self.list_units(), self.group.id
        tables = {table.directory_name: table for table, _ in units}
        stored = {name: set(table.read_columns(self.out, group_id, "seed", "repeat")) for name, table in tables.items()}
        return {
            seed: missing
            for seed in self.common.seeds
            if (missing := [(table, i) for table, i in units if (seed, i) not in stored[table.directory_name]])
        }

    def get_unfinished_seeds(self) -> list[int]:
        return list(self.find_missing_units())

    def get_progress(self) -> list[GroupProgress]:
        total = len(self.list_units()) * len(self.common.seeds)
        missing = sum(map(len, self.find_missing_units().values()))
        return [GroupProgress(self.group.id, f"{self.setup_label} {self.kind}", total - missing, total, not missing)]


class TomographyJob(StudyJob):
    kind: ClassVar[str] = "tomography"
    study_class: ClassVar[str] = "backflow.studies.tomography:TomographyStudy"
    options: Tomography

    def find_config_errors(self) -> Iterator[str]:
        yield from super().find_config_errors()
        if (size := min(self.settings["probe.size"], self.common.probe.part or 2)) < 2:
            yield f"the probe needs at least 2 examples, to fit the channel and to test it; got {size}."

    def list_units(self) -> list[Unit]:
        return [(MAPS, repeat) for repeat in range(self.common.repeats)]


class LinearisedJob(StudyJob):
    kind: ClassVar[str] = "linearised"
    study_class: ClassVar[str] = "backflow.studies.linearised:LinearisedStudy"
    is_single_branch: ClassVar[bool] = False
    options: Linearised

    def find_config_errors(self) -> Iterator[str]:
        yield from super().find_config_errors()
        if self.common.optimizer.target != "backflow.protocol.optimizers.sgd":
            yield f"the linearisation requires SGD, got optimizer={self.names['optimizer']}. Choose from sgd, nesterov."
        if self.common.amp:
            yield "amp must be false, because rounding to bfloat16 has no derivative."

    def list_units(self) -> list[Unit]:
        return [(PREDICTIONS, repeat) for repeat in range(self.common.repeats)]


class CurriculumJob(StudyJob):
    kind: ClassVar[str] = "curriculum"
    study_class: ClassVar[str] = "backflow.studies.curriculum:CurriculumStudy"
    options: Curriculum

    def find_config_errors(self) -> Iterator[str]:
        yield from super().find_config_errors()
        if (size := self.common.probe.size) >= (count := self.data.test_size):
            yield f"probe.size={size} leaves none of the {count} held-out examples for the accuracy. Try {count // 2}."

    def get_study_settings(self) -> dict[str, Any]:
        """The orders are derived from all the repeats, so `repeats` is part of the group id."""
        options = self.options.model_dump(exclude={"random_orders"})
        return flatten_dict({self.kind: options, "repeats": self.common.repeats})

    def list_units(self) -> list[Unit]:
        orders = [(CURRICULA, index) for index in range(2 + self.options.random_orders)]
        return [*((TRANSITIONS, repeat) for repeat in range(self.common.repeats)), *orders]
