"""Predictions of the loss at step T from the first s steps, by the recursion r ← (I − ηK̂_t/N)·r.

K_s is the kernel after s updates, and update t = 0 … T−1 uses K̂_t. A predictor receives only a `Window`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from backflow.kernel.training import StepState


@dataclass(frozen=True)
class Window:
    """The observations from steps 0 … s."""

    rate: float  # η/N
    start: StepState
    middle: StepState
    end: StepState
    checkpoints: dict[int, Sequence[Tensor]]  # the weights at s/2, 3s/4 and s, by step
    gradient_norms: list[float]  # ‖J_bᵀr‖ of each update: the norm of the weights' change, divided by η/N
    kernel_norms: list[float]  # √|rᵀKr| of each update; equal to `gradient_norms` for backpropagation

    @classmethod
    def from_snapshots(cls, run: Iterator[StepState], window_size: int, rate: float) -> "Window":
        quarter = max(1, window_size // 4)
        states, checkpoints, gradient_norms, kernel_norms = {}, {}, [], []
        for state in itertools.islice(run, window_size + 1):
            if state.step in (0, window_size // 2, window_size):
                states[state.step] = state
            if state.step in (window_size - 2 * quarter, window_size - quarter, window_size):
                checkpoints[state.step] = state.net.weights
            if state.step < window_size:
                gradients = state.kernel.vjp(state.residual)
                gradient_norms.append(_compute_norm(gradients))
                kernel_norms.append(_compute_kernel_norm(state.residual, state.kernel.jvp(gradients)))
        start, middle, end = states[0], states[window_size // 2], states[window_size]
        return cls(rate, start, middle, end, checkpoints, gradient_norms, kernel_norms)

    def run_recursion(self, start: StepState, horizon: int, apply_kernel: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Return the residual at `horizon`, where `apply_kernel(t, r)` is K̂_t·r."""
        residual = start.residual
        for step in range(start.step, horizon):
            residual = residual - self.rate * apply_kernel(step, residual)
        return residual

    def apply_linear_kernel(self, step: int, residual: Tensor) -> Tensor:
        return (self.start.kernel @ residual).lerp(self.end.kernel @ residual, step / self.end.step)


def predict_fixed(window: Window, horizon: int) -> Tensor:
    """K̂_t = K_0, from the residual at 0."""
    return window.run_recursion(window.start, horizon, lambda _, residual: window.start.kernel @ residual)


def predict_retangent(window: Window, horizon: int) -> Tensor:
    """K̂_t = K_s, from the residual at s."""
    return window.run_recursion(window.end, horizon, lambda _, residual: window.end.kernel @ residual)


def predict_linear(window: Window, horizon: int) -> Tensor:
    """K̂_t = K_0 + (t/s)·(K_s − K_0), from the residual at 0."""
    return window.run_recursion(window.start, horizon, window.apply_linear_kernel)


def predict_path(window: Window, horizon: int) -> Tensor:
    """K̂_t = K_s + τ·(K_s − K_{s/2}), from the residual at s. τ is Σ√|rᵀKr| since s, divided by that from s/2 to s."""
    window_length, length = sum(window.kernel_norms[window.middle.step :]), 0.0

    def apply_kernel(_: int, residual: Tensor) -> Tensor:
        nonlocal length
        tau = length / (window_length or math.inf)
        product = (window.end.kernel @ residual).lerp(window.middle.kernel @ residual, -tau)
        length += _compute_kernel_norm(residual, product)
        return product

    return window.run_recursion(window.end, horizon, apply_kernel)


def predict_curvature(window: Window, horizon: int) -> Tensor:
    """K̂_t = K(θ̂(ℓ_t)), from the residual at s.

    θ̂(ℓ) is the parabola in arc length through the weights at s/2, 3s/4 and s, and ℓ_t the length Σ‖J_bᵀr‖ that the
    predicted residuals imply. The weights' path is smooth, while the kernel jumps whenever a ReLU switches, so the
    weights are extrapolated. The window determines the curve, and the recursion only the arc length along it.
    """
    (step_0, weights_0), (step_1, weights_1), (_, weights_2) = window.checkpoints.items()
    arc_1, arc_2 = sum(window.gradient_norms[step_0:step_1]), sum(window.gradient_norms[step_1:])
    if not (arc_1 and arc_2):  # the weights did not change
        return predict_retangent(window, horizon)
    # Newton's first and second divided differences.
    first = [(c - b) / arc_2 for b, c in zip(weights_1, weights_2, strict=True)]
    second = [(v - (b - a) / arc_1) / (arc_1 + arc_2) for a, b, v in zip(weights_0, weights_1, first, strict=True)]
    length = 0.0

    def apply_kernel(_: int, residual: Tensor) -> Tensor:
        nonlocal length
        weights = [w + length * (v + (length + arc_2) * b) for w, v, b in zip(weights_2, first, second, strict=True)]
        kernel = replace(window.end.net, weights=weights).linearise()[1]
        gradients = kernel.vjp(residual)
        length += _compute_norm(gradients)
        return kernel.jvp(gradients)

    return window.run_recursion(window.end, horizon, apply_kernel)


_FUNCTIONS = (predict_fixed, predict_retangent, predict_linear, predict_path, predict_curvature)
EARLY_PREDICTORS = {function.__name__.removeprefix("predict_"): function for function in _FUNCTIONS}  # keys are stored


def _compute_norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(tensor.norm().item() for tensor in tensors))


def _compute_kernel_norm(residual: Tensor, product: Tensor) -> float:
    return (residual * product).sum().abs().sqrt().item()
