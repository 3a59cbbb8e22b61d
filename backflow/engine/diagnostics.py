"""The four diagnostics of the paper's §4.2. They use separate random draws, so they do not change Δ."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from backflow.engine.trainer import Batch, BranchState, GradientStep, Step
from backflow.engine.witness import Witness
from backflow.protocol.breaks import STATE_PARTS, none
from backflow.protocol.divergences import tv
from backflow.protocol.rng import seed_global_rngs

MAX_DEPTH = 6
PROBE_SIZE = 512

DiagnosticRow = tuple[str, str, int, float]  # diagnostic, label, k, value
Outputs = tuple[Tensor, Tensor | None]  # probabilities, and the features before the last linear layer


def linear_cka(x: Tensor, y: Tensor) -> float:
    """‖XᵀY‖² / (‖XᵀX‖‖YᵀY‖) in Frobenius norms, for centred (examples, features) matrices (Kornblith et al., 2019).

    >>> x = torch.tensor([[1.0, 0.0], [0.0, 2.0], [3.0, 1.0]])
    >>> round(linear_cka(x, 5 * x.flip(1)), 9)
    1.0
    """
    x, y = (features.double() - features.double().mean(0) for features in (x, y))
    return float((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()))


def cosine(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """The cosine between two vectors, each given as a sequence of tensors."""

    def dot(us: Sequence[Tensor], vs: Sequence[Tensor]) -> Tensor:
        return torch.stack([(u.double() * v).sum() for u, v in zip(us, vs, strict=True)]).sum()

    return float(dot(first, second) / (dot(first, first) * dot(second, second)).sqrt())


def principal_coordinates(predictions: Sequence[Tensor]) -> Tensor:
    """The coordinates of each (examples, classes) prediction along the first two principal axes of all of them.

    The unit is the root-mean-square distance per example. Each axis points from the first prediction to the last.
    """
    points = torch.stack([p.flatten().cpu() for p in predictions]) / math.sqrt(len(predictions[0]))
    left_vectors, singular_values, _ = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    coordinates = left_vectors[:, :2] * singular_values[:2]
    return torch.where(coordinates[-1] < coordinates[0], -coordinates, coordinates)


def run_diagnostics(
    witness: Witness, k: int, break_names: Sequence[str], on_progress: Callable[[], None]
) -> dict[str, list[dict[str, Any]]]:
    """The diagnostic rows of each break, for a regime of `k` steps. An undefined value is NaN.

    The witness must draw max(k, MAX_DEPTH) steps per phase. `on_progress` is called MAX_DEPTH + 1 times.
    """
    a, a_prime, b = witness.sample_phases("diagnostics")
    rows = _measure_noncommutation(witness, a[:MAX_DEPTH], b[:MAX_DEPTH], break_names, on_progress)
    pair = (witness.trainer.advance(witness.start, a[:k]), witness.trainer.advance(witness.start, a_prime[:k]))
    before = [_compute_outputs(witness, state) for state in pair]
    for name in break_names:
        after_b = witness.run_branches(pair, b[:k], witness.breaks[name], keep_states=False)
        rows[name] += _measure_geometry(before, [_compute_outputs(witness, state) for state in after_b])
        if witness.breaks[name].rule is none:
            for label, state in zip(("a", "a_prime"), pair, strict=True):
                rows[name].append(("alignment", label, 0, _measure_alignment(witness, state, b[0])))
    on_progress()
    columns = ("diagnostic", "label", "k", "value")
    return {name: [dict(zip(columns, row, strict=True)) for row in rows[name]] for name in break_names}


def _measure_noncommutation(
    witness: Witness, a: Sequence[Step], b: Sequence[Step], break_names: Sequence[str], on_progress: Callable[[], None]
) -> dict[str, list[DiagnosticRow]]:
    """TV(AB, BA) with the break between the phases. Dropout masks follow the step index, not the batch."""
    b_first = [(batch, seed) for (batch, _), (_, seed) in zip(b, a, strict=True)]
    a_second = [(batch, seed) for (batch, _), (_, seed) in zip(a, b, strict=True)]
    trainer, rows = witness.trainer, {name: list[DiagnosticRow]() for name in break_names}
    after_a = after_b = witness.start
    for k in range(1, MAX_DEPTH + 1):
        after_a, after_b = trainer.advance(after_a, a[k - 1 : k]), trainer.advance(after_b, b_first[k - 1 : k])
        for name in break_names:
            ab, ba = (
                trainer.advance(own, steps[:k], witness.breaks[name], other, keep_states=False)
                for own, other, steps in ((after_a, after_b, b), (after_b, after_a, a_second))
            )
            rows[name].append(("noncommutation", "", k, witness.probe.compute_distances(trainer, ab, ba, (tv,)).item()))
        on_progress()
    return rows


def _measure_alignment(witness: Witness, state: BranchState, step: Step) -> float:
    """The cosine between the gradient of `step` and the momentum that the optimizer holds before it."""
    update = witness.trainer.update
    assert isinstance(update, GradientStep)
    witness.trainer.load_state(state)
    seed_global_rngs(step[1])
    update.compute_gradients(step[0])
    pairs = [
        (parameter.grad, parameter_state[name])
        for optimizer in update.optimizers
        for parameter, parameter_state in optimizer.state.items()
        for name in STATE_PARTS["first_moment"]
        if parameter_state.get(name) is not None and parameter.grad is not None
    ]
    update.clear_gradients()
    return cosine(*zip(*pairs, strict=True)) if pairs else math.nan


def _compute_outputs(witness: Witness, state: BranchState) -> Outputs:
    last_input, features = deque[Tensor](maxlen=1), list[Tensor]()

    def predict_with_hooks(model: nn.Module, batch: Batch) -> Tensor:
        with ExitStack() as hooks:  # registered here, because loading a snapshot would remove them
            for module in model.modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, x: last_input.append(x[0])))
            logits = witness.probe.predict(model, batch)
        features.extend(last_input)
        return logits

    probabilities = replace(witness.probe, predict=predict_with_hooks).predict_proba(witness.trainer, state)
    return probabilities, torch.cat(features).flatten(1) if features else None


def _measure_geometry(before: Sequence[Outputs], after: Sequence[Outputs]) -> Iterator[DiagnosticRow]:
    for label, ((_, x), (_, y)) in (("before", before), ("after", after)):
        yield "cka", label, 0, math.nan if x is None or y is None else linear_cka(x, y)
    predictions = [probabilities for probabilities, _ in (*before, *after)]
    if all(probabilities.isfinite().all() for probabilities in predictions):
        for label, point in zip(("a", "a_prime", "ab", "a_prime_b"), principal_coordinates(predictions), strict=True):
            yield from (("pca", label, axis, value) for axis, value in enumerate(point.tolist(), 1))
