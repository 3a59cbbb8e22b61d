"""State outside `optimizer.state` and module buffers: each call equals a replay without snapshots, or is refused."""

import itertools
import random
import threading
import weakref
from collections import OrderedDict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional

import backflow
from backflow.engine import snapshots

GENERATOR = torch.Generator().manual_seed(0)
HISTORY, A, A_PRIME, B = (
    [(torch.randn(8, 5, generator=GENERATOR).double(), torch.randint(3, (8,), generator=GENERATOR)) for _ in range(3)]
    for _ in range(4)
)
PROBE = torch.randn(6, 5, generator=GENERATOR).double()
BREAKS = ("none", "reset", "mean", "swap")
global_step = 0


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)).double()


class Run:
    """A model, its optimizer and the step that trains them."""

    def __init__(self, build_optimizer=None, model=None):
        self.model = model or build_network()
        self.build_optimizer = build_optimizer or (lambda parameters: optim.SGD(parameters, 0.1, momentum=0.9))
        self.optimizer = self.build_optimizer(self.model.parameters())

    def step(self, batch):
        self.model.zero_grad()
        functional.cross_entropy(self.model(batch[0]), batch[1]).backward()
        self.optimizer.step()

    def train(self, batches):
        for batch in batches:
            self.step(batch)
        return self

    def predict(self):
        return self.model.eval()(PROBE).detach().softmax(-1)

    def measure(self, draw=lambda _: (A, A_PRIME, B), **options):
        options = {"repeats": 2, "metrics": "tv", "breaks": BREAKS, "step": self.step} | options
        return backflow.measure(self.model, self.optimizer, draw, [PROBE], **options)


def replay_distance(build_run, second_phase=(), is_reset=False):
    runs = [build_run().train(HISTORY + first_phase) for first_phase in (A, A_PRIME)]
    for run in runs if is_reset else ():
        run.optimizer = run.build_optimizer(run.model.parameters())
    first, second = (run.train(second_phase).predict() for run in runs)
    return (first - second).abs().sum(-1).mean().item() / 2


def get_distances(result, name):
    return result.rows[result.rows["break"] == name][["d1", "d2"]].iloc[-1].tolist()


def assert_undisturbed(run, build_run):
    assert torch.equal(run.train(B).predict(), build_run().train(HISTORY + B).predict())


def assert_matches_replay(build_run, breaks=("none", "reset"), **options):
    run = build_run().train(HISTORY)
    result = run.measure(breaks=breaks, **options)
    for name in {"none", "reset"}.intersection(breaks):
        expected = [replay_distance(build_run), replay_distance(build_run, B, name == "reset")]
        assert get_distances(result, name) == pytest.approx(expected, rel=1e-9)
    assert result.noise_floor == 0
    assert_undisturbed(run, build_run)
    return result


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


@dataclass
class Record:
    item: object


def set_index(key):
    return lambda container, value: container.__setitem__(key, value)


def set_item(container, value):
    container.item = value


# name: (wrap a value, read it, replace it)
CONTAINERS = {
    "list": (lambda x: [None, x], lambda x: x[1], set_index(1)),
    "deque": (lambda x: deque([x], maxlen=2), lambda x: x[-1], deque.append),
    "dict": (lambda x: {"item": x}, lambda x: x["item"], set_index("item")),
    "ordered": (lambda x: OrderedDict({3: x}), lambda x: x[3], set_index(3)),
    "namespace": (lambda x: SimpleNamespace(item=x), lambda x: x.item, set_item),
    "record": (Record, lambda x: x.item, set_item),
    "slots": (Slotted, lambda x: x.item, set_item),
    "tuple": (lambda x: ("name", [x]), lambda x: x[1][0], lambda x, value: x[1].__setitem__(0, value)),
}


def sample_layout(rng):
    """(container names from the inside out, how the innermost value is updated)."""
    return tuple(rng.choices(list(CONTAINERS), k=rng.randint(1, 3))), rng.choice(["inplace", "data", "rebind", "numpy"])


def wrap_value(layout, tensor):
    value = tensor.numpy() if layout[1] == "numpy" else tensor
    for name in layout[0]:
        value = CONTAINERS[name][0](value)
    return value


def accumulate_value(layout, container, decay, increment):
    """Set the nested value to decay × value + increment, and return it."""
    (innermost, *outer), mode = layout
    for name in reversed(outer):
        container = CONTAINERS[name][1](container)
    value = torch.as_tensor(CONTAINERS[innermost][1](container))
    result = decay * value + increment
    if mode == "rebind":
        CONTAINERS[innermost][2](container, result)
    else:
        (value.data if mode == "data" else value).copy_(result)
    return result.clone()


class NestedMomentum(optim.Optimizer):
    """SGD with momentum, kept in nested containers in the per-parameter state, an attribute or the group."""

    def __init__(self, parameters, layout, location):
        super().__init__(parameters, {"lr": 0.1})
        self.layout, self.location = layout, location
        self.velocities = self.make_velocities() if location == "attribute" else None

    def make_velocities(self):
        return [wrap_value(self.layout, torch.zeros_like(weight)) for weight in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        if self.location == "group" and "velocities" not in group:
            group["velocities"] = self.make_velocities()
        for index, weight in enumerate(group["params"]):
            if self.location == "state":
                container = self.state[weight].setdefault("velocity", self.make_velocities()[index])
            else:
                container = (self.velocities or group["velocities"])[index]
            weight.sub_(group["lr"] * accumulate_value(self.layout, container, 0.9, weight.grad))


class RunningMeanNetwork(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.network, self.layout, self.cache = build_network(), layout, wrap_value(layout, torch.zeros(5).double())

    def forward(self, x):
        return self.network(x - accumulate_value(self.layout, self.cache, 0.5, x.mean(0)))


@pytest.mark.parametrize("seed", range(40))
def test_random_nested_state_matches_replay_and_is_restored(seed):
    rng = random.Random(seed)
    model_layout, layout, location = sample_layout(rng), sample_layout(rng), rng.choice(["state", "attribute", "group"])

    def build_run():
        return Run(lambda parameters: NestedMomentum(parameters, layout, location), RunningMeanNetwork(model_layout))

    result = assert_matches_replay(build_run, BREAKS)
    expected = Run(model=RunningMeanNetwork(model_layout)).train(HISTORY).measure()
    for name in BREAKS:
        assert get_distances(result, name) == pytest.approx(get_distances(expected, name), rel=1e-9)

    run, countdown = build_run().train(HISTORY), itertools.count(-rng.randrange(40))

    def fail_in_step(batch):
        run.step(batch)
        if next(countdown) == 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.measure(step=fail_in_step)
    assert_undisturbed(run, build_run)


class ScheduledRun(Run):
    """The step sets the rate from a counter that is neither in the model nor in the optimizer."""

    class_step = 0

    def __init__(self, location):
        global global_step
        super().__init__()
        self.location, self.rng, local_step = location, np.random.default_rng(0), 0
        global_step = ScheduledRun.class_step = 0

        def count_in_closure():
            nonlocal local_step
            local_step += 1
            return local_step

        self.count_in_closure, self.iterator = count_in_closure, itertools.count(1)

    def step(self, batch):
        global global_step
        global_step += 1
        ScheduledRun.class_step += 1
        counts = {"closure": self.count_in_closure(), "global": global_step, "class": ScheduledRun.class_step}
        counts |= {"rng": 1 + self.rng.random(), "iterator": next(self.iterator)}
        self.optimizer.param_groups[0]["lr"] = 0.3 / counts[self.location]
        super().step(batch)


@pytest.mark.parametrize("location", ["closure", "global", "class", "rng"])
def test_untracked_state_of_step_is_branched_and_restored(location):
    actual = get_distances(ScheduledRun(location).train(HISTORY).measure(breaks="none"), "none")
    first, second = (ScheduledRun(location).train(HISTORY + phase + B).predict() for phase in (A, A_PRIME))
    assert actual[1] == pytest.approx((first - second).abs().sum(-1).mean().item() / 2, rel=1e-9)
    run = ScheduledRun(location).train(HISTORY)
    run.measure()
    assert torch.equal(run.train(A + B).predict(), first)


def test_state_that_cannot_be_restored_is_refused():
    with pytest.raises(backflow.BackflowError, match=r"Replaying phase A .* an iterator"):
        ScheduledRun("iterator").train(HISTORY).measure()


def test_generator_that_draw_shares_with_step_advances_between_repeats():
    run = Run().train(HISTORY)
    run.rng = random.Random(0)
    result = run.measure(lambda _: run.rng.sample([A, A_PRIME, B, HISTORY], 3), repeats=4, breaks="none")
    assert result.rows.d1.nunique() > 1
    assert run.rng.getstate() == random.Random(0).getstate()


class Lookahead(optim.Optimizer):
    def __init__(self, wrapped, period=4):
        super().__init__(wrapped.param_groups, wrapped.defaults)
        self.inner, self.period, self.count = wrapped, period, 0
        self.slow = [weight.detach().clone() for weight in wrapped.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for weight, slow in zip(self.param_groups[0]["params"], self.slow, strict=True):
            if self.count % self.period == 0:
                weight.copy_(slow.lerp_(weight, 0.5))


def build_lookahead_run():
    return Run(lambda parameters: Lookahead(optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.3), period=2))


def test_wrapper_and_wrapped_optimizer_are_both_reset():
    assert_matches_replay(build_lookahead_run)


def test_listing_wrapped_optimizer_does_not_step_it_twice():
    run = build_lookahead_run().train(HISTORY)
    optimizers = [run.optimizer, run.optimizer.inner]
    result = backflow.measure(run.model, optimizers, lambda _: (A, A_PRIME, B), [PROBE], repeats=1, metrics="tv")
    assert get_distances(result, "none")[1] == pytest.approx(replay_distance(build_lookahead_run, B), rel=1e-9)


def wrap_with_accelerate(parameters):
    import accelerate

    return accelerate.Accelerator(cpu=True).prepare(optim.AdamW(parameters, 0.05))


def wrap_with_lightning(parameters):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup_optimizers(optim.AdamW(parameters, 0.05))


@pytest.mark.parametrize("build_optimizer", [wrap_with_accelerate, wrap_with_lightning])
def test_framework_wrapper_matches_unwrapped_optimizer(build_optimizer):
    result = assert_matches_replay(lambda: Run(build_optimizer), BREAKS, step=None)
    expected = Run(lambda parameters: optim.AdamW(parameters, 0.05)).train(HISTORY).measure()
    assert result.rows.d2.tolist() == pytest.approx(expected.rows.d2.tolist(), rel=1e-9)


class SharpnessAwareRun(Run):
    def __init__(self):
        from pytorch_optimizer import SAM

        super().__init__(lambda parameters: SAM(parameters, optim.SGD, lr=0.1, momentum=0.9))

    def step(self, batch):
        for finish in (self.optimizer.first_step, self.optimizer.second_step):
            functional.cross_entropy(self.model(batch[0]), batch[1]).backward()
            finish(zero_grad=True)


def test_sharpness_aware_optimizer_is_reset():
    assert_matches_replay(SharpnessAwareRun)


class ScheduleFreeRun(Run):
    def __init__(self):
        from schedulefree import AdamWScheduleFree

        super().__init__(lambda parameters: AdamWScheduleFree(parameters, 0.05))

    def step(self, batch):
        self.optimizer.train()
        super().step(batch)

    def predict(self):
        self.optimizer.eval()
        return super().predict()


def test_schedule_free_optimizer_is_probed_in_eval_mode():
    assert_matches_replay(ScheduleFreeRun, step=None)


class ConfiguredMomentum(optim.Optimizer):
    """Its constructor's argument is not recorded anywhere."""

    def __init__(self, parameters, config):
        super().__init__(parameters, {"lr": config["rate"]})
        self.velocities = {} if config["is_lazy"] else None

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            store = self.state[weight] if self.velocities is None else self.velocities.setdefault(weight, {})
            store["velocity"] = 0.9 * store.get("velocity", 0) + weight.grad
            weight.sub_(self.param_groups[0]["lr"] * store["velocity"])


class ConfiguredSGD(optim.SGD):
    def __init__(self, parameters, config):
        super().__init__(parameters, config["rate"], momentum=0.9)


def test_reset_needs_no_constructor_arguments_for_lazy_state():
    assert_matches_replay(lambda: Run(lambda parameters: ConfiguredSGD(parameters, {"rate": 0.1})))


def test_reset_is_refused_if_initial_state_is_unknown():
    def build_run():
        return Run(lambda parameters: ConfiguredMomentum(parameters, {"rate": 0.1, "is_lazy": True}))

    run = build_run().train(HISTORY)
    with pytest.raises(backflow.BackflowError, match=r"`reset` is not possible .* `velocities` .* config"):
        run.measure()
    assert_undisturbed(run, build_run)
    assert_matches_replay(build_run, ("none", "mean"))


def test_break_function_is_refused_for_state_outside_parameters():
    run = Run(lambda parameters: NestedMomentum(parameters, (("list",), "inplace"), "attribute")).train(HISTORY)
    with pytest.raises(backflow.BackflowError, match="keeps `velocities` elsewhere"):
        run.measure(breaks={"clear": lambda own, other, fresh: {}})


class GrowingBuffer(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(5, 3, dtype=torch.float64)
        self.register_buffer("means", torch.zeros(0).double())
        self.lock = threading.Lock()

    def forward(self, x):
        self.means.resize_(len(self.means) + 1)[-1] = x.mean()
        return super().forward(x + self.means.sum().item())


def test_resized_buffer_matches_replay_and_is_restored():
    assert_matches_replay(lambda: Run(lambda parameters: optim.Adam(parameters, 0.05), GrowingBuffer()))


def test_late_change_of_large_external_state_is_refused_and_restored(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_POLLED_BYTES", 0)
    run, table, countdown = Run().train(HISTORY), torch.zeros(3), itertools.count(-25)

    def step(batch):
        run.step(batch)
        table.add_(next(countdown) == 0)

    with pytest.raises(backflow.BackflowError, match=r"`table` was taken for constant data"):
        run.measure(step=step, breaks="none", repeats=3)
    assert not table.any()


def test_failure_to_restore_one_object_does_not_stop_the_others():
    class Unrestorable(list):
        def clear(self):
            raise PermissionError("append only")

    run, log = Run().train(HISTORY), Unrestorable()
    with pytest.raises(backflow.BackflowError, match=r"restored except `log` \(PermissionError"):
        run.measure(step=lambda batch: (run.step(batch), log.append(1)))
    assert_undisturbed(run, Run)


def test_update_ratio_is_norm_of_b_over_norm_of_a(tmp_path):
    start, after_a, after_b = (
        nn.utils.parameters_to_vector(Run().train(HISTORY + batches).model.parameters()) for batches in ([], A, A + B)
    )
    Run().train(HISTORY).measure(breaks="none").save(tmp_path)
    expected = ((after_b - after_a).norm() / (after_a - start).norm()).item()
    assert backflow.load(tmp_path).update_ratio.tolist() == pytest.approx([expected] * 2, rel=1e-9)


global_velocities = weakref.WeakKeyDictionary()


class ExternalMomentum(optim.Optimizer):
    """SGD with momentum, kept on the parameters, in views of one flat tensor, or in a global."""

    def __init__(self, parameters, location):
        super().__init__(parameters, {"lr": 0.1, "location": location})
        weights = self.param_groups[0]["params"]
        self.flat = torch.zeros(sum(map(torch.numel, weights)), dtype=torch.float64)
        for weight, view in zip(weights, self.flat.split([weight.numel() for weight in weights]), strict=True):
            self.state[weight]["view"] = view.view_as(weight)

    @torch.no_grad()
    def step(self):
        self.flat.mul_(0.9)
        for index, weight in enumerate(self.param_groups[0]["params"]):
            if self.defaults["location"] == "flat":
                velocity = self.state[weight]["view"].add_(weight.grad)
            elif self.defaults["location"] == "parameter":
                velocity = weight.velocity = 0.9 * getattr(weight, "velocity", 0) + weight.grad
            else:
                velocities = global_velocities.setdefault(self, {})
                velocity = velocities[index] = 0.9 * velocities.get(index, 0) + weight.grad
            weight.sub_(0.1 * velocity)


@pytest.mark.parametrize("location", ["flat", "parameter"])
def test_momentum_in_views_or_on_parameters_matches_sgd(location):
    def build_run():
        return Run(lambda parameters: ExternalMomentum(parameters, location))

    run = build_run().train(HISTORY)
    assert run.measure().rows.d2.tolist() == pytest.approx(Run().train(HISTORY).measure().rows.d2.tolist(), rel=1e-9)
    assert_undisturbed(run, build_run)


def test_breaks_are_refused_for_momentum_in_global():
    def build_run():
        return Run(lambda parameters: ExternalMomentum(parameters, "global"))

    assert_matches_replay(build_run, ("none",))
    with pytest.raises(backflow.BackflowError, match="may keep state in `global_velocities"):
        build_run().train(HISTORY).measure()


def test_measure_inside_lightning_trainer_matches_plain_run():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, results):
            super().__init__()
            self.network, self.results = build_network(), results

        def forward(self, x):
            return self.network(x)

        def training_step(self, batch):
            return functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = optim.SGD(self.parameters(), 0.1, momentum=0.9)
            return [optimizer], [optim.lr_scheduler.ConstantLR(optimizer, 1)]

        def on_train_batch_end(self, outputs, batch, index):
            if index == len(HISTORY) - 1:
                options = {"repeats": 2, "metrics": "tv", "breaks": BREAKS}
                result = backflow.measure(self, self.optimizers(), lambda _: (A, A_PRIME, B), [PROBE], **options)
                self.results.append(result)

    model = Classifier([])
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "precision": "64-true"}
    lightning.Trainer(accelerator="cpu", max_epochs=1, **options).fit(model, iter(HISTORY + B))
    expected = Run().train(HISTORY).measure().rows.d2.tolist()
    assert model.results[0].rows.d2.tolist() == pytest.approx(expected, rel=1e-9)
    assert torch.equal(model(PROBE).softmax(-1), Run().train(HISTORY + B).predict())


def test_untracked_weight_average_is_branched_and_restored():
    run = Run().train(HISTORY)
    average = optim.swa_utils.AveragedModel(run.model)

    def step(batch):
        run.step(batch)
        average.update_parameters(run.model)

    result = run.measure(step=step, predict=lambda _, x: average(x), breaks="none")
    assert average.n_averaged == 0
    predictions = []
    for phase in (A, A_PRIME):
        run = Run().train(HISTORY)
        average = optim.swa_utils.AveragedModel(run.model)
        for batch in phase + B:
            step(batch)
        predictions.append(average(PROBE).softmax(-1))
    expected = (predictions[0] - predictions[1]).abs().sum(-1).mean().item() / 2
    assert get_distances(result, "none")[1] == pytest.approx(expected, rel=1e-9)
