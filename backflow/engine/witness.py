"""One repeat of the two-step witness (paper §3.3, §4.1): D1 after A and A′, and D2 after a common B."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from backflow.engine.probe import Probe
from backflow.engine.trainer import Batch, BranchState, Step, Trainer, attach_seeds
from backflow.errors import BackflowError
from backflow.protocol.breaks import NO_BREAK, Break, mean, none
from backflow.protocol.divergences import Divergence
from backflow.protocol.engine import STOPPING_METRIC, Engine, Reading, RepeatDistances
from backflow.protocol.horizon import Horizon
from backflow.protocol.lazy_sequence import LazySequence
from backflow.protocol.rng import derive_seed, make_generator, seed_global_rngs

DrawFunction = Callable[[torch.Generator], tuple[Sequence[Batch], Sequence[Batch], Sequence[Batch]]]
BatchSampler = Callable[[torch.Generator], Batch]
BranchPair = tuple[BranchState, BranchState]
Sample = TypeVar("Sample")

CACHED_FRESH_STEPS = 16  # limits the number of batches in memory


def sample_seeded(sampler: Callable[[torch.Generator], Sample], *key: int | str) -> Sample:
    """Call `sampler` with a generator for `key`. The global generators are seeded too, for user transforms."""
    seed_global_rngs(derive_seed(*key, "globals"))
    return sampler(make_generator(*key))


@dataclass(frozen=True)
class Witness:
    trainer: Trainer
    start: BranchState
    draw: DrawFunction
    fresh: BatchSampler
    probe: Probe
    breaks: Mapping[str, Break]
    metrics: Mapping[str, Divergence]
    seed: int
    horizon: Horizon = field(default_factory=Horizon)
    is_fresh_pure: bool = False  # whether `fresh` depends only on its generator, so that a batch can be drawn again
    shared_dropout: bool = True  # whether both branches have the same dropout masks

    def warm_up(self, step_count: int) -> "Witness":
        """A witness that starts after `step_count` steps on fresh batches, which fill the optimizer state."""
        start = self.start
        for first in range(0, step_count, CACHED_FRESH_STEPS):
            indices = range(first, min(first + CACHED_FRESH_STEPS, step_count))
            start = self.trainer.advance(start, self._sample_fresh_steps(indices, "warmup"))
        return replace(self, start=start)

    def sample_phases(self, *key: int | str) -> tuple[Sequence[Step], Sequence[Step], Sequence[Step]]:
        """The steps of A, A′ and B. With `shared_dropout`, A and A′ have the same dropout masks."""
        phases = sample_seeded(self.draw, self.seed, *key, "draw")
        if len(phases) != 3 or not all(isinstance(phase, list | LazySequence) and phase for phase in phases):
            raise BackflowError("draw must return (a, a_prime, b): three non-empty lists of batches, one batch a step.")
        a, a_prime, b = (attach_seeds(phase, self.seed, *key, name) for phase, name in zip(phases, "aab", strict=True))
        return a, self._get_second_branch_steps(a_prime), b

    def _get_second_branch_steps(self, steps: Sequence[Step]) -> Sequence[Step]:
        def reseed_step(index: int) -> Step:
            batch, seed = steps[index]
            return batch, derive_seed(seed, "second branch")

        return steps if self.shared_dropout else LazySequence(range(len(steps)), reseed_step)

    def run_repeat(
        self, repeat: int, break_names: Sequence[str], with_curves: bool, should_continue: Callable[[Tensor], bool]
    ) -> dict[Reading, Tensor]:
        """Each reading's distances, left on the device. `should_continue` receives D1 and each D2."""
        witness = replace(self, probe=self.probe.subsample(self.seed, repeat, "probe"))
        a, a_prime, b = self.sample_phases(repeat)
        horizon_steps = self._sample_fresh_steps(range(self.horizon.length if with_curves else 0), repeat, "horizon")
        pair = self.trainer.advance(self.start, a), self.trainer.advance(self.start, a_prime)
        d1 = witness._compute_distances(pair)
        readings = {Reading(name, "d1"): d1 for name in break_names}
        a_norm = self.trainer.compute_update_norm(self.start, pair[0])
        for name in break_names if should_continue(d1[self._primary_index]) else ():
            after_b = self.run_branches(pair, b, self.breaks[name], keep_states=bool(horizon_steps))
            readings[Reading(name, "d2")] = d2 = witness._compute_distances(after_b)
            b_norm = self.trainer.compute_update_norm(pair[0], after_b[0])
            readings[Reading(name, "update_ratio")] = (b_norm / a_norm).expand_as(d2)
            if horizon_steps and should_continue(d2[self._primary_index]):
                readings.update(witness._compute_curves(name, after_b, d2, horizon_steps))
            del after_b  # before the next break allocates its own pair
        return readings

    def compute_primary_distance(self, pair: BranchPair) -> float:
        return self._compute_distances(pair)[self._primary_index].item()

    def read_distances(self, readings: Mapping[Reading, Tensor]) -> RepeatDistances:
        """Copy the result of `run_repeat` to the host in one transfer."""
        indices = {name: index for index, name in enumerate(self.metrics)} | {STOPPING_METRIC: self._primary_index}
        rows = zip(readings, torch.stack(list(readings.values())).tolist(), strict=True)
        return {reading: {name: row[index] for name, index in indices.items()} for reading, row in rows}

    def run_branches(
        self, pair: BranchPair, steps: Sequence[Step], state_break: Break = NO_BREAK, keep_states: bool = True
    ) -> BranchPair:
        """Both branches after `state_break` and the same `steps`."""
        first = self.trainer.advance(pair[0], steps, state_break, pair[1], keep_states)
        second = self.trainer.advance(pair[1], self._get_second_branch_steps(steps), state_break, pair[0], keep_states)
        return first, second

    def _compute_curves(
        self, name: str, pair: BranchPair, d2: Tensor, steps: Sequence[Step]
    ) -> Iterator[tuple[Reading, Tensor]]:
        """Follow the branches after B. The memory curve forks at each h with `mean` and is read `lag` steps later."""
        grid, lag = self.horizon.grid, self.horizon.lag
        forks = grid if self.breaks[name].rule is none else []
        unbroken, averaged, position = {0: d2}, {}, 0
        for h in sorted({*grid, *(fork + lag for fork in forks)}):
            if h > position:
                pair, position = self.run_branches(pair, steps[position:h]), h
                unbroken[h] = self._compute_distances(pair)
            if h in forks:
                averaged[h] = self._compute_distances(self.run_branches(pair, steps[h : h + lag], Break(mean), False))
        yield from ((Reading(name, "persistence", 0, h), unbroken[h]) for h in grid)
        yield from ((Reading(name, "memory", lag, h), unbroken[h + lag] - averaged[h]) for h in forks)

    def _sample_fresh_steps(self, indices: range, *key: int | str) -> Sequence[Step]:
        @lru_cache(CACHED_FRESH_STEPS)
        def sample_step(index: int) -> Step:
            return sample_seeded(self.fresh, self.seed, *key, index), derive_seed(self.seed, *key, index, "masks")

        steps = LazySequence(indices, sample_step)
        return steps if self.is_fresh_pure else list(steps)

    @property
    def _divergences(self) -> tuple[Divergence, ...]:
        requested, primary = tuple(self.metrics.values()), self.probe.primary_metric
        return requested if primary in requested else (*requested, primary)

    @property
    def _primary_index(self) -> int:
        return self._divergences.index(self.probe.primary_metric)

    def _compute_distances(self, pair: BranchPair) -> Tensor:
        return self.probe.compute_distances(self.trainer, *pair, self._divergences)


class WitnessEngine(Engine, Protocol):
    def activate_witness(self) -> AbstractContextManager[Witness]:
        """The witness on one of the engine's trainers, for diagnostics. All use of it must stay inside the block."""
