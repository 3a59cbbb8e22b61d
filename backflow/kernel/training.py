"""The network of docs/kernel.md, trained by backpropagation or by feedback alignment on the loss Σr²/(2N)."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from backflow.kernel.factors import Kernel
from backflow.kernel.sequential import build_mlp_kernel
from backflow.protocol.rng import make_generator


def sample_normal(shape: Sequence[int], seed: int, *purpose: int | str) -> Tensor:
    return torch.randn(shape, generator=make_generator(seed, "kernel", *purpose), dtype=torch.float64)


def compute_loss(residual: Tensor) -> float:
    return residual.square().sum().item() / (2 * len(residual))


@dataclass(frozen=True)
class Perceptron:
    """A bias-free ReLU network and its training inputs. It has no access to the targets."""

    weights: Sequence[Tensor]
    feedback: Sequence[Tensor] | None  # for each layer except the first; None means backpropagation
    x: Tensor

    @classmethod
    def from_seed(cls, x: Tensor, width: int, depth: int, output_count: int, seed: int) -> Self:
        """`depth` hidden layers. Variances: 2/fan-in, but 1/fan-in in the last layer, and 2/width for the feedback."""
        sizes = [x.shape[1], *[width] * depth, output_count]
        shapes = [(fan_out, fan_in) for fan_in, fan_out in itertools.pairwise(sizes)]

        def sample_matrix(purpose: str, layer: int, variance: float) -> Tensor:
            return (sample_normal(shapes[layer], seed, purpose, layer) * math.sqrt(variance)).to(x)

        gains = [2] * depth + [1]
        weights = [sample_matrix("weight", layer, gain / shapes[layer][1]) for layer, gain in enumerate(gains)]
        return cls(weights, [sample_matrix("feedback", layer, 2 / width) for layer in range(1, depth + 1)], x)

    def drop_feedback(self) -> Self:
        return replace(self, feedback=None)

    def linearise(self) -> tuple[Tensor, Kernel]:
        """Return the outputs and the learning rule's kernel."""
        inputs = [self.x]
        for weight in self.weights[:-1]:
            inputs.append((inputs[-1] @ weight.T).relu_())
        gates = [hidden.sign() for hidden in inputs[1:]]
        return inputs[-1] @ self.weights[-1].T, build_mlp_kernel(inputs, gates, self.weights, self.feedback)


@dataclass(frozen=True)
class StepState:
    """A training run after `step` updates."""

    step: int
    net: Perceptron
    residual: Tensor  # outputs − targets, N × C
    kernel: Kernel


def train_network(net: Perceptron, y: Tensor, lr: float) -> Iterator[StepState]:
    """Yield the state before each full-batch update, from step 0 on. Updates are computed lazily."""
    for step in itertools.count():
        outputs, kernel = net.linearise()
        yield StepState(step, net, outputs - y, kernel)
        pairs = zip(net.weights, kernel.vjp(outputs - y), strict=True)
        net = replace(net, weights=[weight - lr / len(y) * gradient for weight, gradient in pairs])
