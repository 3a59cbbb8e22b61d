"""The two-time map of the paper's §3.1: the predictions after each first instrument, and after each second one."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from backflow.engine.trainer import attach_seeds
from backflow.engine.witness import Witness
from backflow.protocol.breaks import Break
from backflow.protocol.divergences import Divergence
from backflow.protocol.rng import derive_seed
from backflow.studies.study import Rows
from backflow.vision.sampler import PhaseSampler


class MapSlice(NamedTuple):
    """One realised second phase under one break: (examples, classes) probabilities for each first instrument."""

    condition: str
    second: str
    before: dict[str, Tensor]
    after: dict[str, Tensor]

    def compute_distances(self, metric: Divergence) -> Rows:
        """Return a row for each pair of first instruments."""
        rows = []
        for first, other in itertools.combinations(self.before, 2):
            d1, d2 = (metric(time[first], time[other]).mean().item() for time in (self.before, self.after))
            key = {"condition": self.condition, "second": self.second, "first": first, "other": other}
            rows.append(key | {"d1": d1, "d2": d2, "delta": d2 - d1})
        return rows


def compute_two_time_map(
    witness: Witness,
    sampler: PhaseSampler,
    repeat: int,
    first_names: Sequence[str],
    second_names: Sequence[str],
    breaks: Mapping[str, Break],
) -> Iterator[MapSlice]:
    """Each first phase is computed once. The regime's own A, A′ and B have the draws of the witness's `repeat`."""
    trainer, seed, regime = witness.trainer, witness.seed, sampler.regime
    key, probe = derive_seed(seed, repeat, "draw"), witness.probe.subsample(seed, repeat, "probe")
    rows_a, rows_b = sampler.sample_rows(key)
    phase_keys: dict[str, str] = {regime.aug_a_prime: "a_prime", regime.aug_a: "a"}
    states = {}
    for name in first_names:
        batches = sampler.sample_first(key, rows_a, name, phase_keys.get(name, name))
        states[name] = trainer.advance(witness.start, attach_seeds(batches, seed, repeat, "a"))
    before = {name: probe.predict_proba(trainer, state).cpu() for name, state in states.items()}
    for second in second_names:
        steps = attach_seeds(sampler.sample_second(key, rows_b, second), seed, repeat, "b")
        for condition, state_break in breaks.items():
            ends = ((name, trainer.advance(own, steps, state_break, keep_states=False)) for name, own in states.items())
            after = {name: probe.predict_proba(trainer, end).cpu() for name, end in ends}
            yield MapSlice(condition, second, before, after)
