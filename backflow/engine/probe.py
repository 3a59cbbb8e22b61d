"""Predictions on the probe, and the distance between the predictions of two branches, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backflow.engine.trainer import Batch, BranchState, Trainer
from backflow.errors import BackflowError
from backflow.protocol.divergences import Divergence, tv
from backflow.protocol.rng import derive_seed, make_generator, seed_global_rngs

Predict = Callable[[nn.Module, Batch], Tensor]  # returns (outputs, classes) logits, or (outputs, values)

MAX_BUFFERED_LOGITS = 2**25  # of one branch, before the other is loaded
CPU_CHUNK_LOGITS = 2**16  # compared at once in float64, which then fit in the CPU's cache


@dataclass(frozen=True)
class Probe:
    batches: Sequence[Batch]
    predict: Predict
    sample_subset: Callable[[torch.Generator], Sequence[Batch]] | None = None
    primary_metric: Divergence = tv  # always computed: it decides stopping, retries and the replay check
    applies_softmax: bool = True  # False to compare raw outputs

    def subsample(self, *key: int | str) -> "Probe":
        """The probe of one repeat: all of it, or a uniform sample, whose mean distance is unbiased."""
        return replace(self, batches=self.sample_subset(make_generator(*key))) if self.sample_subset else self

    def _iterate_logits(
        self, trainer: Trainer, state: BranchState, predict: Predict, first_index: int = 0
    ) -> Iterator[Tensor]:
        """Each batch's logits in eval mode, from batch `first_index` on."""
        trainer.load_model(state)
        trainer.model.eval()
        seed_global_rngs(derive_seed("probe", first_index))  # for models that are random in eval mode too
        for index in range(first_index, len(self.batches)):
            with torch.no_grad():
                logits = predict(trainer.model, self.batches[index])
            yield logits

    def predict_proba(self, trainer: Trainer, state: BranchState) -> Tensor:
        """All predictions at once, for small probes. The pass is never captured, so forward hooks run."""
        return torch.cat(list(self._iterate_logits(trainer, state, self.predict))).double().softmax(-1)

    def compute_distances(
        self, trainer: Trainer, first: BranchState, second: BranchState, divergences: tuple[Divergence, ...]
    ) -> Tensor:
        """Each divergence between the two branches' predictions, in float64, averaged over the outputs."""
        predict = partial(trainer.call_function, self.predict)
        sums: Any = 0.0
        output_count = batch_count = 0
        while batch_count < len(self.batches):
            buffered, buffered_size = [], 0
            for logits in self._iterate_logits(trainer, first, predict, batch_count):
                buffered.append(logits)
                buffered_size += logits.numel()
                if buffered_size >= MAX_BUFFERED_LOGITS:
                    break
            for pair in zip(buffered, self._iterate_logits(trainer, second, predict, batch_count), strict=False):
                sums += trainer.call_function(_sum_divergences, *pair, divergences, self.applies_softmax)
                output_count += len(pair[0])
            batch_count += len(buffered)
        if not output_count:
            raise BackflowError("probe: there is nothing to compare; it is empty, or its mask hides every output.")
        return sums / output_count


def _sum_divergences(first: Tensor, second: Tensor, divergences: Sequence[Divergence], applies_softmax: bool) -> Tensor:
    row_count = max(1, CPU_CHUNK_LOGITS // first.shape[-1] if first.is_cpu else len(first))
    sums: Any = 0.0
    for chunks in zip(first.split(row_count), second.split(row_count), strict=True):
        p, q = (chunk.softmax(-1, torch.float64) if applies_softmax else chunk.double() for chunk in chunks)
        sums += torch.stack([divergence(p, q).sum() for divergence in divergences])
    return sums
