"""One seed of one setting: training under both learning rules, the predictions, and the probes of docs/kernel.md."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from backflow.errors import BackflowError
from backflow.kernel.config import KernelConfig, KernelSetting
from backflow.kernel.data import ExamplePool
from backflow.kernel.predictors import EARLY_PREDICTORS, Window
from backflow.kernel.training import Perceptron, StepState, compute_loss, sample_normal, train_network
from backflow.protocol.rng import make_generator
from backflow.store.kernel import EMPIRICAL

Scalars = dict[str, float]

DIVERGENCE_FACTOR = 10  # training has diverged if the loss exceeds the initial loss by this factor
MAX_PROBE_ENTRIES = 2**22  # α uses as many kernel rows as fit in this many entries: all, up to N·C = 2048


def draw_examples(config: KernelConfig, pool: ExamplePool | None, row_count: int, seed: int) -> tuple[Tensor, Tensor]:
    if pool is None:
        x_shape, y_shape = (row_count, config.data.inputs), (row_count, config.data.outputs)
        return sample_normal(x_shape, seed, "x"), sample_normal(y_shape, seed, "y")
    indices = torch.randperm(len(pool.x), generator=make_generator(seed, "kernel", "examples"))[:row_count]
    return torch.from_numpy(pool.x)[indices], torch.from_numpy(pool.y)[indices]


def run_seed(setting: KernelSetting, x: Tensor, y: Tensor, lr: float, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the gaps, with one row per predictor, and the probes, with one row per rule and probed step."""
    net = Perceptron.from_seed(x, setting.width, setting.depth, y.shape[1], seed)
    losses, probes = {}, list[dict[str, Any]]()
    for rule, rule_net in (("bp", net.drop_feedback()), ("fa", net)):
        train = partial(_train_checked, rule_net, y, lr, seed, setting.horizon)
        window = Window.from_snapshots(train(), setting.window, lr / len(y))
        predicted = {name: compute_loss(predict(window, setting.horizon)) for name, predict in EARLY_PREDICTORS.items()}
        actual, probed = _measure_run(train(), window, setting.horizon)
        losses[f"loss_{rule}"] = predicted | actual
        probes += [{"rule": rule, **row} for row in probed]
    rows = pd.DataFrame(losses).rename_axis("predictor")
    bounded = (rows <= DIVERGENCE_FACTOR * probes[0]["loss"]).all(axis=1)
    return rows.assign(gap=rows["loss_fa"] - rows["loss_bp"], diverged=~bounded).reset_index(), pd.DataFrame(probes)


def _train_checked(net: Perceptron, y: Tensor, lr: float, seed: int, horizon: int) -> Iterator[StepState]:
    # Checking for NaN is not enough: after a large step the ReLUs die, and the loss returns to a finite value.
    for state in train_network(net, y, lr):
        loss = compute_loss(state.residual)
        if state.step == 0:
            initial_loss = loss
        must_decrease = state.step == horizon and not net.feedback  # feedback alignment may raise the loss at any lr
        if not loss <= (1 if must_decrease else DIVERGENCE_FACTOR) * initial_loss:
            rule = "feedback alignment" if net.feedback else "backpropagation"
            raise BackflowError(
                f"Training diverges at lr={lr:g}: with seed {seed} under {rule}, the loss went from "
                f"{initial_loss:.3g} to {loss:.3g} by step {state.step}. Lower lr, or scale the data down."
            )
        yield state


def _measure_run(run: Iterator[StepState], window: Window, horizon: int) -> tuple[Scalars, list[Scalars]]:
    """Return the final losses of training and of the recursion with the true K_t, and the probes along the run."""
    example_count, output_count = window.start.residual.shape
    probed_count = max(1, MAX_PROBE_ENTRIES // (example_count * output_count**2))
    initial_kernel = window.start.kernel.to_dense(probed_count).flatten()
    drift = window.end.kernel.to_dense(probed_count).flatten().sub_(initial_kernel)
    steps = {window.end.step, *(horizon * tenth // 10 for tenth in range(11))}

    def compute_probe(state: StepState) -> Scalars:
        """α_t = ⟨K_t − K_0, K_s − K_0⟩ / ‖K_s − K_0‖², and rᵀKr / ‖r‖² for the true residual. 0/0 is NaN."""
        residual = state.residual
        products = {"gain": state.kernel @ residual, "linear_gain": window.apply_linear_kernel(state.step, residual)}
        values = {name: (residual * product).sum() / residual.square().sum() for name, product in products.items()}
        values["alpha"] = state.kernel.to_dense(probed_count).flatten().sub_(initial_kernel) @ drift / (drift @ drift)
        return {"step": state.step, "loss": compute_loss(residual), **{name: values[name].item() for name in values}}

    measured, probes = window.start.residual, []
    for state in itertools.islice(run, horizon + 1):
        if state.step in steps:
            probes.append(compute_probe(state))
        if state.step < horizon:
            measured = measured - window.rate * (state.kernel @ measured)
    return {"measured": compute_loss(measured), EMPIRICAL: probes[-1]["loss"]}, probes
