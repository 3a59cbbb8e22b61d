"""Calling `measure` during training leaves the training run bit for bit unchanged."""

import contextlib
import itertools
import random
from dataclasses import dataclass, field
from functools import partial

import library_cases as cases
import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import backflow

make_float32_batch = partial(cases.make_batch, dtype=torch.float32)


@dataclass
class TrainingRun:
    model: nn.Module
    optimizers: list
    make_batch: object = cases.make_batch
    loss: object = cases.cross_entropy
    schedulers: list = field(default_factory=list)
    custom_step: object = None  # a function of (loss, batch)
    extra_objects: list = field(default_factory=list)  # objects whose state_dict is also compared
    options: dict = field(default_factory=dict)

    def step(self, batch):
        if self.custom_step:
            self.custom_step(self.loss, batch)
        else:
            cases.train_model(self.model, [*self.optimizers, *self.schedulers], [batch], self.loss)

    def measure(self, draw=None, loss=None):
        loss = loss or self.loss
        update_options = (
            {"step": partial(self.custom_step, loss)}
            if self.custom_step
            else {"loss": loss, "scheduler": self.schedulers}
        )
        probe = self.make_batch(torch.Generator().manual_seed(1))
        return backflow.measure(
            self.model,
            self.optimizers,
            draw or cases.make_draw(self.make_batch),
            probe if isinstance(probe, dict) else probe[0],
            **{"repeats": 2, "breaks": ("none", "reset", "mean", "swap"), "warmup": 1, "horizon": 1, "lag": 1},
            **update_options | self.options,
        )

    def capture_state(self):
        stateful_objects = [self.model, *self.optimizers, *self.schedulers, *self.extra_objects]
        return to_builtin(
            [
                [item.state_dict() for item in stateful_objects],
                [(weight.grad, weight.requires_grad) for weight in self.model.parameters()],
                [(module.training, getattr(module, "track_running_stats", 0)) for module in self.model.modules()],
                [torch.get_rng_state(), random.getstate(), np.random.get_state()],
                [torch.is_grad_enabled(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()],
            ]
        )


def to_builtin(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.to_dense().tolist()
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, lr_scheduler.LRScheduler):
        return to_builtin(value.state_dict())
    return [to_builtin(item) for item in value] if isinstance(value, list | tuple) else value


def build_frozen_and_unused_parameters_run():
    model = cases.make_network()
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    model[3].eval()
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": [*model[4].parameters(), model.unused]}]
    return TrainingRun(model, [optim.AdamW(groups, lr=0.01)])


def build_tied_weights_run():
    model = cases.TokenModel()
    return TrainingRun(model, [optim.NAdam(model.parameters())], cases.make_token_batch, cases.token_loss)


def build_chained_schedulers_run():
    model = cases.make_network()
    optimizer = optim.Adam(model.parameters(), lr=torch.tensor(0.01))
    schedulers = [lr_scheduler.LinearLR(optimizer, total_iters=4), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return TrainingRun(model, [optimizer], schedulers=[lr_scheduler.SequentialLR(optimizer, schedulers, [4])])


class DelegatingScheduler(lr_scheduler.LRScheduler):
    """Its state_dict holds another scheduler, and through that the optimizer."""

    def __init__(self, optimizer):
        self.optimizer, self.inner = optimizer, lr_scheduler.ExponentialLR(optimizer, 0.8)

    def step(self):
        self.inner.step()


def build_nested_scheduler_run():
    model = cases.make_network()
    optimizer = cases.make_momentum_sgd(model)
    return TrainingRun(model, [optimizer], schedulers=[DelegatingScheduler(optimizer)])


def build_two_optimizers_run():
    model = cases.make_network()
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == ndim] for ndim in (2, 1))
    return TrainingRun(model, [optim.Muon(matrices), optim.Adagrad(vectors)])


def build_bfloat16_run():
    model = cases.make_network(torch.bfloat16)
    return TrainingRun(
        model, [optim.AdamW(model.parameters(), lr=0.02)], partial(cases.make_batch, dtype=torch.bfloat16)
    )


def build_compiled_run():
    model = torch.compile(cases.make_network(torch.float32), backend="aot_eager")
    return TrainingRun(model, [cases.make_momentum_sgd(model)], make_float32_batch)


def build_dict_batches_run():
    model = cases.make_network()

    def make_batch(generator=None):
        return dict(zip(("image", "label"), cases.make_batch(generator), strict=True))

    def compute_loss(model, batch):
        return cases.cross_entropy(model, (batch["image"], batch["label"]))

    return TrainingRun(model, [cases.make_momentum_sgd(model)], make_batch, compute_loss)


def build_untracked_scheduler_and_scaler_run():
    model = cases.make_network(torch.float32)
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 20)
    scaler = torch.GradScaler("cpu", init_scale=4, growth_interval=2)

    def step(loss, batch):
        optimizer.zero_grad(set_to_none=False)
        for micro_batch in zip(*(part.chunk(2) for part in batch), strict=True):
            with torch.autocast("cpu", torch.bfloat16):
                value = loss(model, micro_batch) / 2
            scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        loss(model, batch)  # so that an exception in the loss can also occur between unscaling and stepping
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    return TrainingRun(model, [optimizer], make_float32_batch, custom_step=step, extra_objects=[scheduler, scaler])


def build_tracked_objects_run():
    model = cases.make_network()
    optimizer, average = cases.make_momentum_sgd(model), swa_utils.AveragedModel(model)
    counter, noise = {"steps": 0}, torch.Generator().manual_seed(3)

    def step(loss, batch):
        counter["steps"] += 1
        optimizer.param_groups[0]["lr"] = torch.rand((), generator=noise).item() / counter["steps"]
        cases.train_model(model, [optimizer], [batch], loss)
        average.update_parameters(model)

    return TrainingRun(
        model, [optimizer], custom_step=step, extra_objects=[average], options={"track": [counter, average, noise]}
    )


class StatefulLinear(nn.Linear):
    """Its forward pass changes a frozen weight, a counter, a list, a plain tensor and a generator."""

    def __init__(self):
        super().__init__(5, 3, dtype=torch.float64)
        self.teacher = nn.Parameter(torch.zeros_like(self.weight), requires_grad=False)
        self.calls, self.queue, self.total = 0, [], torch.zeros(())
        self.noise = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.queue.append(float(x.sum()))
        self.total += torch.rand((), generator=self.noise)
        self.teacher.data.lerp_(self.weight.data, 0.5)
        scale = 1 + (self.calls + sum(self.queue) + float(self.total)) / 100
        return super().forward(x) * scale + x @ self.teacher.T


def build_stateful_model_run():
    model = StatefulLinear()
    return TrainingRun(model, [cases.make_momentum_sgd(model)])


SETUPS = [
    build_frozen_and_unused_parameters_run,
    build_tied_weights_run,
    build_chained_schedulers_run,
    build_nested_scheduler_run,
    build_two_optimizers_run,
    build_bfloat16_run,
    build_compiled_run,
    build_dict_batches_run,
    build_untracked_scheduler_and_scaler_run,
    build_tracked_objects_run,
    build_stateful_model_run,
]


def record_states(setup, action):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    run, states = setup(), []
    for index in range(6):
        if index in (0, 3):
            action(run)
            states.append(run.capture_state())
        run.step(run.make_batch())
    return [*states, run.capture_state()]


def raise_on_call(function, call_number, error):
    call_counter = itertools.count(1)

    def wrapper(*arguments):
        random.random(), np.random.rand()
        if next(call_counter) == call_number:
            raise error
        return function(*arguments)

    return wrapper


def measure_successfully(run):
    rows = run.measure().rows
    assert (rows["status"] == "ok").all()
    assert (rows["d1"] > 0).all()


def measure_with_failing_draw(run):
    with pytest.raises(OSError, match="disk"):
        run.measure(draw=raise_on_call(cases.make_draw(run.make_batch), 5, OSError("disk")))


def measure_with_interrupted_loss(run):
    with pytest.raises(KeyboardInterrupt):
        run.measure(loss=raise_on_call(run.loss, 12, KeyboardInterrupt()))


@pytest.mark.parametrize("action", [measure_successfully, measure_with_failing_draw, measure_with_interrupted_loss])
@pytest.mark.parametrize("setup", SETUPS)
def test_training_is_bitwise_unchanged(setup, action):
    assert record_states(setup, action) == record_states(setup, lambda run: None)


@pytest.mark.parametrize("setup", SETUPS)
def test_equal_phases_give_exactly_zero(setup):
    """Any state that leaked from one branch into the other would make a distance non-zero."""
    run = setup()

    def draw(generator):
        a, _, b = cases.make_draw(run.make_batch)(generator)
        return a, a, b

    assert not run.measure(draw).rows[["d1", "d2"]].to_numpy().any()


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_measure_between_forward_and_backward_preserves_gradients(context):
    def capture_state_after_step(should_measure):
        model = cases.make_network()
        optimizer = cases.make_momentum_sgd(model)
        cases.train_model(model, [optimizer], [cases.make_batch()])
        loss = cases.cross_entropy(model, cases.make_batch())
        if should_measure:
            with context():
                measure_successfully(TrainingRun(model, [optimizer]))
        loss.backward()
        optimizer.step()
        return TrainingRun(model, [optimizer]).capture_state()

    assert capture_state_after_step(True) == capture_state_after_step(False)


def test_tensor_identities_are_preserved():
    model = cases.make_network().eval()
    optimizer = optim.Adam(model.parameters())
    cases.train_model(model, [optimizer], [cases.make_batch()])
    weight = model[0].weight
    identities = weight.data_ptr(), id(weight.grad), id(optimizer.state[weight]["exp_avg"])
    measure_successfully(TrainingRun(model, [optimizer]))
    assert (weight.data_ptr(), id(weight.grad), id(optimizer.state[weight]["exp_avg"])) == identities
    assert not any(module.training for module in model.modules())


def test_compiled_model_is_not_recompiled():
    graphs = []
    model = torch.compile(
        cases.make_network(), backend=lambda graph, inputs: graphs.append(graph) or graph, dynamic=False
    )
    run = TrainingRun(model, [cases.make_momentum_sgd(model)])
    run.step(cases.make_batch(size=7))
    graph_count = len(graphs)
    measure_successfully(run)
    run.step(cases.make_batch(size=7))
    assert len(graphs) == graph_count > 0
