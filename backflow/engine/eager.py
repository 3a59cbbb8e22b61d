"""The eager engine: one repeat at a time, one operator at a time, for any model and optimizer."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from backflow.engine.optimizer_state import OptimizerStateEditor
from backflow.engine.snapshots import Snapshot, StateManager
from backflow.engine.trainer import Batch, Step, compute_weight_distance
from backflow.engine.witness import Witness
from backflow.protocol.breaks import NO_BREAK, Break
from backflow.protocol.engine import RepeatDistances, RepeatRequest
from backflow.protocol.rng import seed_global_rngs
from backflow.protocol.state import find_modal_optimizers, find_optimizers


@dataclass
class EagerTrainer:
    """A `Trainer` on the caller's own model and optimizers."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    update: Callable[[Batch], object]
    manager: StateManager
    editor: OptimizerStateEditor
    start: Snapshot

    def advance(
        self,
        state: Snapshot,
        steps: Sequence[Step],
        state_break: Break = NO_BREAK,
        other: Snapshot | None = None,
        keep_states: bool = True,
    ) -> Snapshot:
        if state_break == NO_BREAK:
            self.load_state(state)
        else:
            self.editor.load_with_break(state, other or state, state_break)
        with self.editor.observe_steps():
            for batch, seed in steps:
                seed_global_rngs(seed)
                self.update(batch)
                torch.clear_autocast_cache()  # a caller's autocast block would keep the casts of the old weights
        return self.manager.capture_snapshot(keep_states)

    def load_model(self, state: Snapshot) -> None:
        self.manager.load_snapshot(state, for_training=False)
        for optimizer in self._modal_optimizers:
            optimizer.eval()

    def load_state(self, state: Snapshot) -> None:
        self.manager.load_snapshot(state)

    def compute_update_norm(self, before: Snapshot, after: Snapshot) -> Tensor:
        first, second = ([self.manager.get_value(state, x) for x in self._weights] for state in (before, after))
        pairs = [pair for pair in zip(first, second, strict=True) if pair[0].shape == pair[1].shape]  # unless pruned
        return compute_weight_distance([x for x, _ in pairs], [y for _, y in pairs])

    @cached_property
    def _weights(self) -> list[Tensor]:
        return [x for x in self.model.parameters() if x.requires_grad and id(x) in self.manager.baseline]

    @cached_property
    def _modal_optimizers(self) -> list[Any]:
        return find_modal_optimizers(self.optimizers)

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


@dataclass(frozen=True)
class EagerEngine:
    witness: Witness
    optimizers: Sequence[Optimizer]

    def measure_repeats(self, requests: Iterable[RepeatRequest]) -> Iterator[RepeatDistances]:
        for index, names, lr_scale in requests:
            with _scale_learning_rates(self.optimizers, lr_scale) if lr_scale != 1 else nullcontext():
                # A user's loss may raise on NaN inputs, so a diverged branch is not trained further.
                readings = self.witness.run_repeat(index, names, lr_scale == 1, lambda tv: math.isfinite(tv.item()))
            yield self.witness.read_distances(readings)

    @contextmanager
    def activate_witness(self) -> Iterator[Witness]:
        yield self.witness


@contextmanager
def _scale_learning_rates(optimizers: Sequence[Optimizer], scale: float) -> Iterator[None]:
    """Scale the rate only inside `optimizer.step`, so that a scheduler neither reads nor overwrites the change."""
    # A wrapper uses the rate of the optimizer inside it.
    innermost = {id(optimizer) for optimizer in find_optimizers(optimizers) if len(find_optimizers([optimizer])) == 1}
    rates: dict[int, list[Any]] = {}

    def scale_rates(optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) in innermost and id(optimizer) not in rates:  # a subclass's step may call its parent's
            rates[id(optimizer)] = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * scale

    def restore_rates(optimizer: Optimizer, *_: object) -> None:
        for group, rate in zip(optimizer.param_groups, rates.pop(id(optimizer), ()), strict=False):
            group["lr"] = rate

    # Global hooks, because loading a snapshot would remove those of an instance.
    with register_optimizer_step_pre_hook(scale_rates), register_optimizer_step_post_hook(restore_rates):
        yield
