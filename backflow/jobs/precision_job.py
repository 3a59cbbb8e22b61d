"""A job with a `precision` target: a pilot fixes its seed and repeat counts before any reported row is measured.

The pilot has separate seeds and its rows enter no estimate, so the choice cannot bias the result or its interval.
"""

from typing import TYPE_CHECKING, Any, ClassVar

from backflow.config.schema import FIRST_PILOT_SEED
from backflow.jobs.cost_model import STEP_COST, UnitCosts
from backflow.jobs.job import GroupProgress
from backflow.jobs.witness_job import WitnessJob
from backflow.protocol.horizon import Horizon
from backflow.store.filesystem import hash_json
from backflow.store.shards import PILOTS
from backflow.store.tables import ParquetTable

if TYPE_CHECKING:
    from backflow.stats.sample_size import SampleSize


class PilotJob(WitnessJob):
    table: ClassVar[ParquetTable] = PILOTS


class PrecisionTargetJob(WitnessJob):
    kind: ClassVar[str] = "precise"

    @property
    def id(self) -> str:
        return hash_json([super().id, self.common.model_dump(include={"precision", "pilot"})])

    def _derive_job(self, job_class: type[WitnessJob], **overrides: Any) -> WitnessJob:
        return job_class.model_validate(dict(self) | {"common": self.common.model_copy(update=overrides)})

    @property
    def pilot(self) -> WitnessJob:
        size = self.common.pilot
        seeds = [FIRST_PILOT_SEED + index for index in range(size.seeds)]
        overrides = {"diagnostics": False, "horizon": 0, "precision": None}
        return self._derive_job(PilotJob, seeds=seeds, repeats=size.repeats, **overrides)

    def choose_sample_size(self) -> "SampleSize":
        """Use the finished pilot's rows and operation counts, never timings, so a resumed job chooses the same size."""
        from backflow.stats.sample_size import Variances, optimise_sample_size  # SciPy is slow to import

        config, pilot, variances = self.common, self.pilot, []
        for group in self.groups.values():
            rows = pilot.table.read_rows(self.out, group.id).drop_duplicates(["seed", "repeat"])
            is_pilot_row = rows.seed.isin(pilot.common.seeds) & (rows.repeat < config.pilot.repeats)
            rows = rows[is_pilot_row & (rows.status == "ok")]
            variances.append(Variances.from_pilot(rows.tv_delta, rows.seed))
        costs = UnitCosts(step=STEP_COST * config.batch_size, batch=0, prediction=1, base_forward=1)
        repeat_cost = costs.estimate_repeat(config.regime.k, self.repeat_probe_size, len(variances), Horizon())
        base_cost = costs.estimate_pretraining(self) / repeat_cost
        return optimise_sample_size(variances, config.precision or 0, len(config.seeds), config.repeats, base_cost)

    def get_current_job(self) -> WitnessJob:
        """Return the pilot until it is done, and then the job of the size that it chose."""
        if not self.pilot.is_done():
            return self.pilot
        size = self.choose_sample_size()
        return self._derive_job(WitnessJob, seeds=self.common.seeds[: size.seeds], repeats=size.repeats)

    def get_progress(self) -> list[GroupProgress]:
        if isinstance(job := self.get_current_job(), PilotJob):
            return [group._replace(label=f"{group.label} (pilot)", complete=False) for group in job.get_progress()]
        return job.get_progress()
