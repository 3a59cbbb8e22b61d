"""The self-check: a branch that is replayed from the snapshot must give the same predictions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from backflow.engine.eager import EagerTrainer
from backflow.engine.trainer import BranchState, Step
from backflow.engine.witness import Witness, WitnessEngine
from backflow.errors import BackflowError
from backflow.logs import get_logger
from backflow.protocol.engine import STOPPING_METRIC, Reading, RepeatDistances, RepeatRequest

logger = get_logger(__name__)
MAX_NOISE_RATIO = 0.01  # of D1; also the margin within which a verdict is `negligible`


@dataclass
class ReplayCheckedEngine:
    """Runs phase A before and after the first repeat, so that state which the snapshot lacks has time to change."""

    engine: WitnessEngine
    witness: Witness  # on the eager trainer
    noise_floor: float | None = None  # the distance between the two runs
    _reference: tuple[BranchState, Sequence[Step], float] | None = None  # the first run, its steps, and D1

    def measure_repeats(self, requests: Iterable[RepeatRequest]) -> Iterator[RepeatDistances]:
        pending = iter(requests)
        # Retries are excluded from the statistics, and the replay would not use their learning rate.
        while self.noise_floor is None and (request := next(pending, None)):
            if request.lr_scale == 1:
                yield self._measure_and_replay(request)
            else:
                yield from self.engine.measure_repeats([request])
        yield from self.engine.measure_repeats(pending)

    def activate_witness(self) -> AbstractContextManager[Witness]:
        return self.engine.activate_witness()

    def _measure_and_replay(self, request: RepeatRequest) -> RepeatDistances:
        trainer, steps = self.witness.trainer, self.witness.sample_phases(request.repeat)[0]
        assert isinstance(trainer, EagerTrainer)
        first_run = trainer.advance(self.witness.start, steps, keep_states=False)
        (distances,) = self.engine.measure_repeats([request])
        if math.isfinite(d1 := distances[Reading(request.break_names[0], "d1")][STOPPING_METRIC]):
            self._reference = first_run, steps, d1  # otherwise the next repeat is checked
            self.check_replay()
            trainer.manager.suspend_constants()
        return distances

    def check_replay(self) -> None:
        """Run the first repeat's phase A again, and compare. A later call finds state that changes slowly."""
        if self._reference is None:
            return
        first_run, steps, d1 = self._reference
        replay = self.witness.trainer.advance(self.witness.start, steps, keep_states=False)
        if not (noise := self.witness.compute_primary_distance((first_run, replay))) <= MAX_NOISE_RATIO * d1:
            raise BackflowError(
                f"Replaying phase A from the snapshot changes the predictions by {noise:.2g}, and D1 is {d1:.2g}, so "
                "Δ would be unreliable. The likely cause is state that cannot be restored: an iterator or generator, "
                "a file, an object of a C extension, a global inside an installed package, an unseeded random "
                "source, or an object that `draw` changes too. On a GPU, the cause may be a nondeterministic kernel."
            )
        if noise > (self.noise_floor or 0):
            logger.info("The noise floor, the distance between a branch and its replay, is %.2g.", noise)
        self.noise_floor = max(noise, self.noise_floor or 0)
