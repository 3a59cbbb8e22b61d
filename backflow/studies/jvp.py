"""The first-order theory of the paper's §3.5: a difference between branches, propagated through SGD along one branch.

A step is g ← clip(∇L(θ)), v ← μv + g + λθ, θ ← θ − ηv. Its Jacobian–vector product has three factors: the Hessian's
product with δθ, the clip's derivative, and the update, which is linear and so is its own derivative.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backflow.engine.eager import EagerTrainer
from backflow.engine.snapshots import Snapshot
from backflow.engine.trainer import GradientStep, Step
from backflow.protocol.rng import seed_global_rngs
from backflow.protocol.state import list_parameters

MOMENTUM_KEY = "momentum_buffer"
CLIP_EPSILON = 1e-6  # what torch's clip_grad_norm_ adds to the norm

ByWeight = dict[Tensor, Tensor]  # keyed by the model's parameters


class StateDifference(NamedTuple):
    weights: ByWeight
    momenta: ByWeight  # empty where the optimizer keeps none

    @classmethod
    def from_snapshots(cls, trainer: EagerTrainer, start: Snapshot, end: Snapshot) -> "StateDifference":
        before, after = (_copy_state(trainer, state) for state in (start, end))
        return cls(*({key: new[key] - old[key] for key in old} for old, new in zip(before, after, strict=True)))

    @torch.no_grad()
    def add_to(self, trainer: EagerTrainer, state: Snapshot, scale: float) -> Snapshot:
        for tensors, changes in zip(_load_state(trainer, state), self, strict=True):
            for weight, change in changes.items():
                tensors[weight].add_(change, alpha=scale)
        return trainer.manager.capture_snapshot()


def _load_state(trainer: EagerTrainer, state: Snapshot) -> tuple[ByWeight, ByWeight]:
    """The live weights and momentum buffers, after loading `state`."""
    trainer.load_state(state)
    momenta = {weight: entry.get(MOMENTUM_KEY) for weight, entry in trainer.optimizers[0].state.items()}
    weights = {weight: weight for weight in list_parameters(trainer.optimizers) if weight.requires_grad}
    return weights, {weight: buffer for weight, buffer in momenta.items() if buffer is not None}


def _copy_state(trainer: EagerTrainer, state: Snapshot) -> list[ByWeight]:
    return [{key: value.detach().clone() for key, value in part.items()} for part in _load_state(trainer, state)]


class Tangent:
    """A state difference that is propagated through B. Without `curvature`, it does not affect the gradients."""

    def __init__(self, difference: StateDifference, template: torch.optim.Optimizer, curvature: bool = True) -> None:
        self.weights = {weight: change.clone() for weight, change in difference.weights.items()}
        self.curvature = curvature
        # The fused kernel needs a gradient in its weight's memory layout, which a Hessian–vector product may lack.
        options: dict[str, Any] = template.defaults | {"fused": None}
        self.optimizer = torch.optim.SGD(list(self.weights.values()), **options)
        for weight, change in difference.momenta.items():
            self.optimizer.state[self.weights[weight]][MOMENTUM_KEY] = change.clone()

    def step(self, gradients: ByWeight, clip: float | None) -> None:
        """`gradients` are those of the branch, before clipping, with their autograd graph."""
        changes = [torch.zeros_like(weight) for weight in gradients]
        if self.curvature:
            product = torch.stack([(gradients[weight] * self.weights[weight]).sum() for weight in gradients]).sum()
            changes = list(torch.autograd.grad(product, list(gradients), retain_graph=True, materialize_grads=True))
            if clip is not None:
                changes = _differentiate_clip([gradient.detach() for gradient in gradients.values()], changes, clip)
        for weight, change in zip(gradients, changes, strict=True):
            self.weights[weight].grad = change
        self.optimizer.step()


def _differentiate_clip(gradients: list[Tensor], changes: list[Tensor], clip: float) -> list[Tensor]:
    """Apply the derivative of g ↦ g·min(1, clip/‖g‖): where the clip is active, it removes the part along g."""
    norm = torch.nn.utils.get_total_norm(gradients)
    if (factor := clip / (norm + CLIP_EPSILON)) >= 1:
        return changes
    pairs = list(zip(gradients, changes, strict=True))
    radial = sum((gradient * change).sum() for gradient, change in pairs) / (norm * (norm + CLIP_EPSILON))
    return [factor * (change - radial * gradient) for gradient, change in pairs]


def propagate_tangents(
    trainer: EagerTrainer, state: Snapshot, steps: Sequence[Step], tangents: Sequence[Tangent]
) -> tuple[Snapshot, int]:
    """Advance the branch and its tangents together. Return its final state and its number of clipped steps."""
    update, clipped = trainer.update, 0
    assert isinstance(update, GradientStep)
    weights = list(tangents[0].weights)
    for batch, key in steps:
        trainer.load_state(state)
        seed_global_rngs(key)
        with sdpa_kernel(SDPBackend.MATH):  # the fused attention has no second derivative
            loss = update.loss(trainer.model, batch)
            grads = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)
        # SGD skips a parameter without a gradient, including its weight decay.
        gradients = {weight: gradient for weight, gradient in zip(weights, grads, strict=True) if gradient is not None}
        clipped += bool(update.clip and torch.nn.utils.get_total_norm(gradients.values()) > update.clip)
        for tangent in tangents:
            tangent.optimizer.zero_grad()
            tangent.step(gradients, update.clip)
        del loss, grads, gradients
        state = trainer.advance(state, [(batch, key)])
    return state, clipped
