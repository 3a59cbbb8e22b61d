"""Hand-written optimizers and training loops, each compared with a replay that takes no snapshot."""

import itertools
import threading
from collections import defaultdict
from contextlib import suppress
from queue import SimpleQueue

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

import backflow
from backflow.engine.snapshots import StateManager
from backflow.errors import BackflowError

GENERATOR = torch.Generator().manual_seed(0)
HISTORY, A, A_PRIME, B = (
    [(torch.randn(8, 5, generator=GENERATOR).double(), torch.randint(3, (8,), generator=GENERATOR)) for _ in range(3)]
    for _ in range(4)
)
PROBE = torch.randn(6, 5, generator=GENERATOR).double()


class Run:
    def __init__(self):
        torch.manual_seed(0)
        self.model = self.build_model().double()
        self.optimizer = self.build_optimizer()
        self.set_up()

    def build_model(self):
        return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))

    def build_optimizer(self):
        return optim.SGD(self.model.parameters(), 0.1, momentum=0.9)

    def set_up(self):
        pass

    def compute_gradients(self, batch):
        self.model.zero_grad()
        cross_entropy(self.model(batch[0]), batch[1]).backward()

    def step(self, batch):
        self.compute_gradients(batch)
        self.optimizer.step()

    def draw(self, generator):
        return A, A_PRIME, B

    def train(self, batches):
        for batch in batches:
            self.step(batch)
        return self

    def measure(self, **options):
        options = {"repeats": 2, "metrics": "tv", "breaks": ["none"], "step": self.step} | options
        return backflow.measure(self.model, self.optimizer, self.draw, [PROBE], **options)


def make_run_class(build_optimizer):
    return type("OptimizerRun", (Run,), {"build_optimizer": lambda self: build_optimizer(self.model)})


def replay_d2(run_class, break_name):
    runs = [run_class().train(HISTORY + phase) for phase in (A, A_PRIME)]
    for run in runs if break_name == "reset" else ():
        run.optimizer = run.build_optimizer()
    first, second = (run.train(B).model.eval()(PROBE).detach().softmax(-1) for run in runs)
    return (first - second).abs().sum(-1).mean().item() / 2


def assert_matches_replay(run_class, break_name="none", **options):
    rows = run_class().train(HISTORY).measure(breaks=[break_name], **options).rows
    assert rows.d2.iloc[-1] == pytest.approx(replay_d2(run_class, break_name), rel=1e-6)


def assert_refused(run_class, message, **options):
    with pytest.raises(BackflowError, match=message):
        run_class().train(HISTORY).measure(**options)


def assert_undisturbed(run_class, read_state=lambda run: list(run.model.parameters()), **options):
    run, expected = run_class().train(HISTORY), run_class().train(HISTORY)
    with suppress(BackflowError):  # a refusal must leave the run undisturbed too
        run.measure(**options)
    assert all(map(torch.equal, read_state(run.train(B + A)), read_state(expected.train(B + A))))


def apply_momentum(optimizer, get_scale):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            buffer = optimizer.state[parameter].setdefault("buffer", torch.zeros_like(parameter))
            parameter.data.sub_(
                buffer.mul_(group.get("momentum", 0.9)).add_(parameter.grad), alpha=group["lr"] * get_scale(group)
            )


class AnnealedAttribute(optim.Optimizer):
    def __init__(self, params, lr, temperature=1.0):
        super().__init__(params, {"lr": lr})
        self.temperature = temperature

    def step(self):
        self.temperature *= 0.95
        apply_momentum(self, lambda group: self.temperature)


class RenamedGroupKey(optim.Optimizer):
    def __init__(self, params, lr, d0=1.0):
        super().__init__(params, {"lr": lr, "d": d0})

    def step(self):
        for group in self.param_groups:
            group["d"] *= 1.05
        apply_momentum(self, lambda group: group["d"])


def test_reset_is_refused_for_argument_stored_in_changing_attribute():
    run_class = make_run_class(lambda model: AnnealedAttribute(model.parameters(), 0.1, 3.0))
    assert_refused(run_class, "`temperature` is unknown", breaks="reset")


def test_reset_keeps_argument_stored_under_other_group_key():
    assert_matches_replay(make_run_class(lambda model: RenamedGroupKey(model.parameters(), 0.1, d0=0.2)), "reset")


class MomentumDecay(optim.Optimizer):
    def __init__(self, params, lr, momentum=0.9):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    def step(self):
        apply_momentum(self, lambda group: 1)
        for group in self.param_groups:
            group["momentum"] *= 0.99


class LoggingSGD(optim.SGD):
    def step(self):
        super().step()
        summary = {}
        summary["weight_decay"] = self.param_groups[0]["weight_decay"]


def list_groups(model, **overrides):
    return [{"params": model[0].parameters(), **overrides}, {"params": model[2].parameters()}]


def test_reset_is_refused_if_step_changes_momentum():
    run_class = make_run_class(lambda model: MomentumDecay(list_groups(model, momentum=0.1), 0.1))
    assert_refused(run_class, "changes `momentum`", breaks="reset")


def test_reset_keeps_per_group_hyperparameter_that_step_logs():
    run_class = make_run_class(lambda model: LoggingSGD(list_groups(model, weight_decay=0.5), 0.1, momentum=0.9))
    assert_matches_replay(run_class, "reset")


class SeparateCounter(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.update_count = 0

    def update_statistics(self):
        self.update_count += 1

    def step(self):
        apply_momentum(self, lambda group: 1 / (1 - 0.8**self.update_count))


class SeparateCounterRun(Run):
    def build_optimizer(self):
        return SeparateCounter(self.model.parameters(), 0.05)

    def step(self, batch):
        self.optimizer.update_statistics()
        super().step(batch)


def test_reset_covers_counter_changed_outside_step_method():
    assert_matches_replay(SeparateCounterRun, "reset")


class HookedSGD(optim.SGD):
    def __init__(self, params, lr, momentum):
        super().__init__(params, lr, momentum=momentum)
        for parameter in self.param_groups[0]["params"]:
            parameter.register_hook(lambda gradient: gradient / (1 + gradient.norm()))


def test_reset_leaves_no_gradient_hooks():
    assert_undisturbed(make_run_class(lambda model: HookedSGD(model.parameters(), 0.1, 0.9)), breaks=["none", "reset"])


class AverageRun(Run):
    def set_up(self):
        self.shadow = [parameter.clone() for parameter in self.model.parameters()]

    def step(self, batch):
        super().step(batch)
        with torch.no_grad():
            for average, parameter in zip(self.shadow, self.model.parameters(), strict=True):
                average.lerp_(parameter, 0.1)


def test_average_cloned_without_detach_is_restored():
    assert_undisturbed(AverageRun, lambda run: run.shadow)


class InferenceAverageRun(AverageRun):
    @torch.inference_mode()
    def set_up(self):
        super().set_up()

    def step(self, batch):
        Run.step(self, batch)
        with torch.inference_mode():
            for average, parameter in zip(self.shadow, self.model.parameters(), strict=True):
                average.lerp_(parameter, 0.1)


def test_average_in_inference_mode_is_restored():
    assert_undisturbed(InferenceAverageRun, lambda run: run.shadow)


class MilestoneRun(Run):
    """The learning rate drops at step 60. A branch ends at step 9."""

    def set_up(self):
        self.step_count = 0

    def count_step(self):
        self.step_count += 1
        return self.step_count

    def step(self, batch):
        self.optimizer.param_groups[0]["lr"] = 0.1 if self.count_step() < 60 else 0.01
        super().step(batch)


class CursorRun(MilestoneRun):
    draw_count = 0

    def draw(self, generator):
        self.draw_count += 1
        return A, A_PRIME, B


class CountIteratorRun(MilestoneRun):
    def set_up(self):
        self.counter = itertools.count(1)

    def count_step(self):
        return next(self.counter)


class ThreadRun(MilestoneRun):
    def set_up(self):
        super().set_up()
        self.checkpoint_thread = threading.Thread(target=int)


def test_draw_method_does_not_exclude_step_counter():
    assert_matches_replay(CursorRun, repeats=8)


def test_counter_beside_thread_matches_replay():
    assert_matches_replay(ThreadRun, repeats=8)


def test_iterator_that_matters_only_after_first_repeat_is_refused():
    assert_refused(CountIteratorRun, "Replaying phase A", repeats=8)


@pytest.mark.parametrize("run_class", [CountIteratorRun, ThreadRun])
def test_opaque_counter_is_restored(run_class):
    assert_undisturbed(run_class, repeats=8)


class AuxiliaryIteratorRun(Run):
    def set_up(self):
        self.auxiliary_batches = iter((A + B + A_PRIME + HISTORY + A[:1]) * 20)

    def step(self, batch):
        self.compute_gradients(batch)
        inputs, targets = next(self.auxiliary_batches)
        cross_entropy(self.model(inputs), targets).backward()
        self.optimizer.step()


def test_refusal_leaves_iterator_unconsumed():
    assert_undisturbed(AuxiliaryIteratorRun)


class BatchNormRun(Run):
    def build_model(self):
        return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))


class TrainModeRun(BatchNormRun):
    def step(self, batch):
        self.model.train()
        super().step(batch)


def test_running_batchnorm_survives_train_call_in_step():
    actual, expected = (
        x().train(HISTORY).measure(batchnorm="running").rows.d2.iloc[-1] for x in (TrainModeRun, BatchNormRun)
    )
    assert actual == pytest.approx(expected)


class HeadOnlyRun(Run):
    def build_optimizer(self):
        return optim.SGD(self.model[2].parameters(), 0.1, momentum=0.9)

    def step(self, batch):
        self.optimizer.zero_grad()
        cross_entropy(self.model(batch[0]), batch[1]).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()


def test_gradients_outside_optimizer_are_branched():
    assert_matches_replay(HeadOnlyRun)


class SharedGroupsLookahead(optim.Optimizer):
    """It does not call `Optimizer.__init__`, and counts its steps in the wrapped optimizer's groups."""

    def __init__(self, optimizer, period):
        self.inner, self.period = optimizer, period
        self.param_groups, self.state, self.inner_state = optimizer.param_groups, defaultdict(dict), optimizer.state
        for group in self.param_groups:
            group["phase"] = 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for group in self.param_groups:
            group["phase"] = (group["phase"] + 1) % self.period
            for weight in () if group["phase"] else group["params"]:
                weight.copy_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5))


class PropertyLookahead(optim.Optimizer):
    """Its groups are a property, and its constructor copies the weights."""

    param_groups = property(lambda self: self.optimizer.param_groups)

    def __init__(self, optimizer, period):
        self.optimizer, self.period = optimizer, period
        self.step_count = 0
        self.state = {weight: {"slow": weight.detach().clone()} for weight in optimizer.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        self.step_count += 1
        for weight, entry in () if self.step_count % self.period else self.state.items():
            weight.copy_(entry["slow"].lerp_(weight, 0.8))


@pytest.mark.parametrize("break_name", ["none", "reset"])
@pytest.mark.parametrize("wrapper", [SharedGroupsLookahead, PropertyLookahead])
def test_lookahead_without_defaults_matches_replay(wrapper, break_name):
    run_class = make_run_class(lambda model: wrapper(optim.SGD(model.parameters(), 0.1, momentum=0.9), 2))
    assert_matches_replay(run_class, break_name)


class RateDecaySGD(optim.SGD):
    def step(self):
        super().step()
        for group in self.param_groups:
            group["lr"] *= 0.9


def test_reset_is_refused_if_step_changes_rate():
    run_class = make_run_class(lambda model: RateDecaySGD([{"params": model.parameters(), "lr": 0.3}], momentum=0.9))
    assert_refused(run_class, "changes `lr`", breaks="reset")


class NonLeafMomentum(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.buffers = [parameter * 0 for parameter in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        for parameter, buffer in zip(self.param_groups[0]["params"], self.buffers, strict=True):
            parameter.sub_(buffer.mul_(0.9).add_(parameter.grad), alpha=0.1)


def test_non_leaf_momentum_is_restored():
    assert_undisturbed(make_run_class(lambda model: NonLeafMomentum(model.parameters(), 0.1)))


class RenamedRate(optim.Optimizer):
    def __init__(self, params, learning_rate):
        super().__init__(params, {"lr": learning_rate})
        self.step_count = 0

    def step(self):
        self.step_count += 1
        apply_momentum(self, lambda group: 1 / self.step_count)


def test_reset_accepts_required_argument_stored_as_lr():
    assert_matches_replay(make_run_class(lambda model: RenamedRate(model.parameters(), 0.1)), "reset")


class ShrinkingRun(MilestoneRun):
    def step(self, batch):
        if self.count_step() == 5:
            first, last = self.model[0], self.model[2]
            first.weight.data, first.bias.data = first.weight.data[:3].clone(), first.bias.data[:3].clone()
            last.weight.data = last.weight.data[:, :3].clone()
            self.optimizer.state.clear()
        Run.step(self, batch)


def test_resized_parameter_matches_replay():
    assert_matches_replay(ShrinkingRun)


class GradientMaskRun(MilestoneRun):
    def step(self, batch):
        if self.count_step() == 8:
            self.model[0].weight.register_hook(torch.zeros_like)
        Run.step(self, batch)


def test_hook_registered_in_step_is_removed():
    assert_undisturbed(GradientMaskRun)


def test_timm_scheduler_raises_backflow_error():
    from timm.scheduler import CosineLRScheduler

    run = Run()
    with pytest.raises(BackflowError):
        run.measure(step=None, scheduler=CosineLRScheduler(run.optimizer, 100))


def test_large_constant_records_are_not_compared_in_each_snapshot(monkeypatch):
    run, keys, is_modified = Run(), SimpleQueue(), StateManager._is_modified
    run.records = [{"ids": [index]} for index in range(6000)]
    monkeypatch.setattr(StateManager, "_is_modified", lambda *args: keys.put(args[1]) or is_modified(*args))
    run.measure()
    assert id(run.records[0]) not in {keys.get() for _ in range(keys.qsize())}


def test_generator_in_step_is_refused_unconsumed():
    run = AuxiliaryIteratorRun()
    run.auxiliary_batches = batches = (batch for batch in A)
    with pytest.raises(BackflowError, match=r"reads from an iterator \(generator\)"):
        run.measure()
    assert run.auxiliary_batches is batches and next(batches) is A[0]
