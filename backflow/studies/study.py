"""The base class of a running study, which computes units of work from one seed's witness."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from backflow.engine.witness import Witness
from backflow.protocol.divergences import Divergence
from backflow.store.tables import ParquetTable
from backflow.studies.jobs import StudyJob
from backflow.vision.task import VisionTask

Job = TypeVar("Job", bound=StudyJob)
Rows = list[dict[str, Any]]


@dataclass
class Study(Generic[Job]):
    job: Job
    task: VisionTask
    witness: Witness

    needs_torch_layers = False  # true if it cannot use the tuned CPU layers

    @property
    def metric(self) -> Divergence:
        return self.witness.metrics[self.job.metric]

    def compute_unit(self, table: ParquetTable, index: int) -> list[tuple[ParquetTable, Rows]]:
        """Return one unit's rows by table. Those of `table` come last, because they mark the unit as done."""
        raise NotImplementedError
