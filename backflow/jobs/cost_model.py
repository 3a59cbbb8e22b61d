"""The cost of a repeat and of base training, from the costs of single operations. Imports no torch."""

from typing import NamedTuple

from backflow.jobs.pretrain_job import SetupJob
from backflow.protocol.horizon import Horizon

STEP_COST = 3  # of a training step, in forward passes


class UnitCosts(NamedTuple):
    """In seconds for a dry run, and in forward passes of one example for choosing a sample size."""

    step: float
    batch: float  # sampling and augmenting one batch
    prediction: float  # of one example in one branch
    base_forward: float  # of one example in base training

    def estimate_repeat(self, k: int, probe_size: int, break_count: int, horizon: Horizon) -> float:
        probe_cost = probe_size * self.prediction
        cost = 3 * k * self.batch + 2 * (1 + break_count) * (k * self.step + probe_cost)
        if horizon.steps:
            step_count = break_count * horizon.steps + (len(horizon.grid) + 1) * horizon.lag
            reading_count = (break_count + 2) * len(horizon.grid) - break_count
            cost += horizon.length * self.batch + 2 * (step_count * self.step + reading_count * probe_cost)
        return cost

    def estimate_pretraining(self, job: SetupJob) -> float:
        """With zero epochs, one forward pass over the data sets BatchNorm's statistics."""
        stage = job.common.stage
        return 0 if stage.checkpoint else max(1, STEP_COST * stage.epochs) * job.data.train_size * self.base_forward
