"""Back-flow between the stages of a curriculum, the orders that it suggests, and training in those orders."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import pandas as pd
import torch

from backflow.engine.probe import Probe
from backflow.engine.trainer import BranchState
from backflow.engine.witness import sample_seeded
from backflow.errors import BackflowError
from backflow.protocol.breaks import Break, none
from backflow.protocol.rng import derive_seed, make_generator
from backflow.stats.curricula import compute_flows
from backflow.store.studies import ORDERS, TRANSITIONS
from backflow.store.tables import ParquetTable
from backflow.studies.jobs import CurriculumJob
from backflow.studies.study import Rows, Study
from backflow.studies.two_time_map import compute_two_time_map

CHUNK_STEPS = 16  # limits the number of batches in memory
EVAL_BATCH_SIZE = 250

Flow = Mapping[tuple[str, str], float]  # from one stage to the next


def sum_flow(order: Sequence[str], flow: Flow) -> float:
    return sum(flow[transition] for transition in itertools.pairwise(order))


def find_extreme_orders(stages: Sequence[str], flow: Flow) -> tuple[Sequence[str], Sequence[str]]:
    """Return the orders with the largest and the smallest total back-flow over their transitions.

    >>> find_extreme_orders("ab", {("a", "b"): -1.0, ("b", "a"): 2.0})
    (('b', 'a'), ('a', 'b'))
    """
    ranked = sorted(itertools.permutations(stages), key=partial(sum_flow, flow=flow))
    return ranked[-1], ranked[0]


class CurriculumStudy(Study[CurriculumJob]):
    def compute_unit(self, table: ParquetTable, index: int) -> list[tuple[ParquetTable, Rows]]:
        return [(table, self._measure_transitions(index) if table is TRANSITIONS else self._train_order(index))]

    def _measure_transitions(self, repeat: int) -> Rows:
        stages, sampler = self.job.options.stages, self.task.build_sampler(self.job.common.regime.k)
        slices = compute_two_time_map(self.witness, sampler, repeat, stages, stages, {"none": Break(none)})
        return [row for map_slice in slices for row in map_slice.compute_distances(self.metric)]

    @cached_property
    def _flow(self) -> Flow:
        """Computed from this seed's rows alone, so that seeds stay independent."""
        rows: pd.DataFrame = TRANSITIONS.read_rows(self.job.out, self.job.group.id)
        rows = rows[rows["seed"] == self.witness.seed]
        if not all(map(math.isfinite, rows["delta"])):
            seed, advice = self.witness.seed, f"Lower regime.lr, which is {self.job.common.regime.lr:g}."
            raise BackflowError(f"The transitions of seed {seed} are not finite, so no order can be derived. {advice}")
        return compute_flows(rows).groupby(["stage", "next"])["value"].mean().to_dict()

    def _get_order(self, index: int) -> Sequence[str]:
        stages = self.job.options.stages
        if index < 2:
            return find_extreme_orders(stages, self._flow)[index]
        permutation = torch.randperm(len(stages), generator=make_generator(self.witness.seed, "order", index))
        return [stages[position] for position in permutation]

    def _train_order(self, index: int) -> Rows:
        """Train order `index` under each break. Every order and break has the same examples and draws at a step."""
        witness, steps, order = self.witness, self.job.options.steps, self._get_order(index)
        sampler = self.task.build_sampler(1)
        states = dict.fromkeys(witness.breaks, witness.start)
        for position, stage in enumerate(order):
            if position:
                states = {name: witness.trainer.advance(own, [], witness.breaks[name]) for name, own in states.items()}
            source, stop = partial(sampler.sample_batch, name=stage), (position + 1) * steps
            for first in range(stop - steps, stop, CHUNK_STEPS):
                keys = [(witness.seed, "curriculum", step) for step in range(first, min(first + CHUNK_STEPS, stop))]
                batches = [(sample_seeded(source, *key), derive_seed(*key, "masks")) for key in keys]
                states = {name: witness.trainer.advance(state, batches) for name, state in states.items()}
        common = {"order": ORDERS[min(index, 2)], "stages": " → ".join(order), "flow": sum_flow(order, self._flow)}
        common["start_accuracy"] = self._start_accuracy
        return [common | {"condition": name, "accuracy": self._compute_accuracy(end)} for name, end in states.items()]

    @cached_property
    def _start_accuracy(self) -> float:
        return self._compute_accuracy(self.witness.start)

    def _compute_accuracy(self, state: BranchState) -> float:
        """Return the accuracy on the held-out examples outside the probe, or NaN if training diverged."""
        images = self.task.images
        rows = images.get_probe_order()[self.job.common.probe.size :]
        inputs = images.get_held_out(rows, self.task.dtype).split(EVAL_BATCH_SIZE)
        probabilities = Probe(inputs, self.witness.probe.predict).predict_proba(self.witness.trainer, state).cpu()
        if not probabilities.isfinite().all():
            return math.nan
        return (probabilities.argmax(-1) == images.test_y.cpu()[rows]).double().mean().item()
