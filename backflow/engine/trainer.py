"""Training as a function from one snapshot to the next: the operations from which a repeat is composed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from backflow.protocol.breaks import NO_BREAK, Break
from backflow.protocol.lazy_sequence import LazySequence
from backflow.protocol.rng import derive_seed
from backflow.protocol.state import list_parameters

Batch = Any
Loss = Callable[[nn.Module, Batch], Tensor]
Step = tuple[Batch, int]  # a batch, and the seed of its dropout masks
BranchState = Any  # a snapshot in the format of the trainer that returned it


def attach_seeds(batches: Sequence[Batch], *key: int | str) -> Sequence[Step]:
    return LazySequence(range(len(batches)), lambda index: (batches[index], derive_seed(*key, index)))


def compute_weight_distance(first: list[Tensor], second: list[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(torch._foreach_sub(first, second) if first else []).double()


class Trainer(Protocol):
    """Runs every branch in place on one model."""

    model: nn.Module

    @property
    def update(self) -> Callable[[Batch], object]:
        """One optimizer step on `model`."""

    def advance(
        self,
        state: BranchState,
        steps: Sequence[Step],
        state_break: Break = NO_BREAK,
        other: BranchState = None,
        keep_states: bool = True,
    ) -> BranchState:
        """The snapshot after `state_break` and `steps`. `other` is the other branch, by default `state` itself.

        With `keep_states=False` the result omits the optimizer state and can only be used for predictions.
        """

    def load_model(self, state: BranchState) -> None:
        """Load the part of `state` that predictions depend on."""

    def load_state(self, state: BranchState) -> None:
        """Load the model and the optimizer state."""

    def compute_update_norm(self, before: BranchState, after: BranchState) -> Tensor:
        """The Euclidean distance between the trainable weights of two snapshots."""

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, which the trainer may capture and replay."""


@dataclass
class GradientStep:
    """The default update: backpropagate the loss, clip the gradient's global norm, step."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    loss: Loss
    clip: float | None = None
    amp: bool = False
    schedulers: Sequence[Any] = ()

    @cached_property
    def parameters(self) -> list[Tensor]:
        return list_parameters(self.optimizers)

    def __call__(self, batch: Batch) -> None:
        self.compute_gradients(batch)
        for stepper in (*self.optimizers, *self.schedulers):
            stepper.step()
        self.clear_gradients()

    def compute_gradients(self, batch: Batch) -> None:
        if self.amp:
            # bfloat16 needs no loss scaling, whose state would also carry history.
            with torch.autocast(self.parameters[0].device.type, torch.bfloat16):
                loss = self.loss(self.model, batch)
        else:
            loss = self.loss(self.model, batch)
        loss.backward()
        if self.clip is not None:
            nn.utils.clip_grad_norm_(self.parameters, self.clip, foreach=True)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
