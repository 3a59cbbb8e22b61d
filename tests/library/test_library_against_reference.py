"""The library's results against the reference loop in benchmarks/reference.py, in float64."""

import copy
from functools import partial
from pathlib import Path

import library_cases as cases
import numpy as np
import pytest
import torch
import yaml
from torch import nn, optim

import backflow
from backflow.protocol import optimizers as builders
from backflow.protocol.rng import derive_seed, make_generator
from benchmarks import reference

BREAKS = ("none", "reset", "mean", "swap")
TOLERANCES = {"rel": 1e-9, "abs": 1e-14}


def get_mask_seeds(repeat, k=2):
    return [[derive_seed(0, repeat, phase, step) for step in range(k)] for phase in "ab"]


def assert_rows_equal_reference(result, model, optimizers, build_optimizers, draw, probe, **options):
    options = {"clip": None, "batchnorm": "batch"} | options
    for (repeat, break_name), rows in result.rows.groupby(["repeat", "break"]):
        phases = draw(make_generator(0, repeat, "draw"))
        seeds = get_mask_seeds(repeat, len(phases[0]))
        expected = reference.run_break(
            model, build_optimizers, phases, [probe], break_name, optimizers, seeds, **options
        )
        for row in rows.itertuples():
            d1, d2 = expected[row.metric]
            assert d1 > 1e-9
            assert (row.d1, row.d2, row.delta) == pytest.approx((d1, d2, d2 - d1), **TOLERANCES), (
                break_name,
                row.metric,
            )


@pytest.mark.parametrize("name", cases.TORCH_OPTIMIZERS)
def test_torch_optimizer_matches_reference_during_training(name):
    """The reference's `reset` builds a new optimizer."""
    if name == "SparseAdam":
        model, batch_factory, loss = cases.TokenModel(sparse=True), cases.make_token_batch, cases.token_loss
    else:
        model, batch_factory, loss = cases.make_network(), cases.make_batch, cases.cross_entropy
    optimizer, draw, probe = cases.make_torch_optimizer(name, model), cases.make_draw(batch_factory), batch_factory()[0]
    cases.train_model(model, [optimizer], [batch_factory() for _ in range(3)], loss)
    result = backflow.measure(model, optimizer, draw, probe, repeats=2, breaks=BREAKS)
    assert len(result.rows) == 2 * 4 * 3
    model.zero_grad()
    build_optimizers = lambda branch: [cases.make_torch_optimizer(name, branch)]  # noqa: E731
    assert_rows_equal_reference(result, model, [optimizer], build_optimizers, draw, probe, loss=loss)


def load_optimizer_config(name):
    settings = yaml.safe_load((Path(__file__).parents[2] / "conf" / "optimizer" / f"{name}.yaml").read_text())
    return getattr(builders, settings.pop("_target_").rpartition(".")[2]), settings


def build_documented_optimizers(name, settings, model):
    """Build the optimizers that docs/memory.md specifies for regime.lr=0.02 and regime.momentum=0.8."""
    lr, weight_decay, weights = 0.02 * settings.get("lr_factor", 1), settings["weight_decay"], list(model.parameters())
    if name in ("sgd", "nesterov"):
        return [optim.SGD(weights, lr, momentum=0.8, weight_decay=weight_decay, nesterov=name == "nesterov")]
    if name == "rmsprop":
        return [optim.RMSprop(weights, lr * 0.2, alpha=0.99, momentum=0.8, weight_decay=weight_decay)]
    if name == "adamw":
        return [optim.AdamW(weights, lr, betas=(0.8, 0.999), weight_decay=weight_decay)]
    hidden = weights.pop(2)
    return [
        optim.Muon([hidden], lr, weight_decay=weight_decay, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
        optim.AdamW(weights, lr, betas=(0.8, 0.999), weight_decay=weight_decay),
    ]


@pytest.mark.parametrize("name", ["sgd", "nesterov", "adamw", "rmsprop", "muon"])
def test_optimizer_config_matches_documentation(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    builder, settings = load_optimizer_config(name)
    optimizers, draw = builder(model, 0.02, 0.8, **settings), cases.make_draw()
    result = backflow.measure(model, optimizers, draw, cases.make_probe(), repeats=1, breaks=BREAKS, clip=1.0)
    assert_rows_equal_reference(
        result, model, None, partial(build_documented_optimizers, name, settings), draw, cases.make_probe(), clip=1.0
    )


def test_muon_rejects_model_without_hidden_matrices():
    builder, settings = load_optimizer_config("muon")
    with pytest.raises(backflow.BackflowError, match="no hidden 2-D weight"):
        builder(cases.make_network(), 0.02, 0.9, **settings)


def test_clip_and_running_batchnorm_match_reference():
    model, draw, options = cases.make_network(), cases.make_draw(), {"clip": 0.1, "batchnorm": "running"}
    model(cases.make_batch()[0])
    result = backflow.measure(
        model.eval(), cases.make_momentum_sgd(model), draw, cases.make_probe(), repeats=1, **options
    )
    build_optimizers = lambda branch: [cases.make_momentum_sgd(branch)]  # noqa: E731
    assert_rows_equal_reference(result, model, None, build_optimizers, draw, cases.make_probe(), **options)


def test_tied_weights_and_token_outputs_match_reference():
    model, draw, probe = cases.TokenModel(), cases.make_draw(cases.make_token_batch), cases.make_token_batch()[0]
    result = backflow.measure(model, optim.AdamW(model.parameters()), draw, probe, repeats=1)
    build_optimizers = lambda branch: [optim.AdamW(branch.parameters())]  # noqa: E731
    assert_rows_equal_reference(result, model, None, build_optimizers, draw, probe, loss=cases.token_loss)


class Branch:
    """The training state of one branch of the reference loop."""

    def __init__(self, model, optimizer, scheduler=None):
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler

    def train_copy(self, batches, seeds):
        branch = copy.deepcopy(self)
        steppers = [branch.optimizer, *filter(None, [branch.scheduler])]
        reference.train_model(branch.model, steppers, batches, seeds, cases.cross_entropy, None, "batch")
        return branch


def compute_tv(pair):
    predictions = [reference.predict_proba(branch.model, [cases.make_probe()]) for branch in pair]
    return reference.compute_distances(*predictions)["tv"]


def train_phase_a(start, draw):
    a, a_prime, b = draw(make_generator(0, 0, "draw"))
    seeds_a, seeds_b = get_mask_seeds(0)
    return [start.train_copy(a, seeds_a), start.train_copy(a_prime, seeds_a)], (b, seeds_b)


def sample_fresh_steps(indices, *key):
    batches = [cases.make_batch(make_generator(0, *key, index)) for index in indices]
    return batches, [derive_seed(0, *key, index, "masks") for index in indices]


@pytest.mark.parametrize(
    ("break_name", "state_key"),
    [("mean_first_moment", "exp_avg"), ("mean_second_moment", "exp_avg_sq"), ("reset:exp_avg", "exp_avg")],
)
def test_break_on_one_adam_moment_keeps_other_moment(break_name, state_key):
    model, draw = cases.make_network(), cases.make_draw()
    start = Branch(model, optim.Adam(model.parameters(), lr=0.02))
    result = backflow.measure(
        model, start.optimizer, draw, cases.make_probe(), repeats=1, breaks=break_name, metrics="tv"
    )
    pair, b = train_phase_a(start, draw)
    for state, other_state in zip(*(branch.optimizer.state.values() for branch in pair), strict=True):
        value = (state[state_key] + other_state[state_key]) / 2 * break_name.startswith("mean")
        state[state_key], other_state[state_key] = value, value.clone()
    assert result.rows["d2"].item() == pytest.approx(
        compute_tv([branch.train_copy(*b) for branch in pair]), **TOLERANCES
    )


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
@pytest.mark.parametrize("use_custom_step", [False, True])
def test_each_branch_continues_lr_schedule(use_custom_step):
    model, draw = cases.make_network(), cases.make_draw()
    optimizer = cases.make_momentum_sgd(model)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=10)
    cases.train_model(model, [optimizer, scheduler], [cases.make_batch(), cases.make_batch()])
    update_options = {"scheduler": scheduler}
    if use_custom_step:
        update_options = {"step": lambda batch: cases.train_model(model, [optimizer, scheduler], [batch])}
    result = backflow.measure(
        model, optimizer, draw, cases.make_probe(), repeats=1, breaks=["mean", "none"], **update_options
    )
    pair, b = train_phase_a(Branch(model, optimizer, scheduler), draw)
    row = result.rows.set_index(["break", "metric"]).loc["none", "tv"]
    assert (row.d1, row.d2) == pytest.approx(
        (compute_tv(pair), compute_tv([branch.train_copy(*b) for branch in pair])), **TOLERANCES
    )


def test_curves_after_warmup_match_reference():
    model, draw, lag = cases.make_network(), cases.make_draw(), 2
    start = Branch(model, optim.AdamW(model.parameters(), lr=0.02))
    options = {"warmup": 18, "horizon": 5, "lag": lag, "fresh": cases.make_batch, "metrics": "tv"}
    result = backflow.measure(
        model, start.optimizer, draw, cases.make_probe(), repeats=1, breaks=["none", "swap"], **options
    )
    curves = result.curves.set_index(["curve", "break", "h"])["mean"]
    assert len(curves) == 3 * 5

    def train_pair(pair, indices, break_name=None):
        pair = copy.deepcopy(pair)
        if break_name:
            reference.mix_states(pair[0].optimizer, pair[1].optimizer, break_name)
        return [
            branch.train_copy(*(b if indices is None else sample_fresh_steps(indices, 0, "horizon"))) for branch in pair
        ]

    pair, b = train_phase_a(start.train_copy(*sample_fresh_steps(range(18), "warmup")), draw)
    kept, swapped = train_pair(pair, None), train_pair(pair, None, "swap")
    for h in (0, 1, 2, 4, 5):
        assert curves["persistence", "none", h] == pytest.approx(compute_tv(train_pair(kept, range(h))), **TOLERANCES)
        assert curves["persistence", "swap", h] == pytest.approx(
            compute_tv(train_pair(swapped, range(h))), **TOLERANCES
        )
        effect = compute_tv(train_pair(kept, range(h + lag))) - compute_tv(
            train_pair(train_pair(kept, range(h)), range(h, h + lag), "mean")
        )
        assert curves["memory", "none", h] == pytest.approx(effect, **TOLERANCES)


def measure_on_linear_loss(momentum, horizon):
    """Measure at a learning rate so small that both branches get the same gradients, as on a linear loss."""
    torch.manual_seed(0)
    model = nn.Linear(5, 3).double()
    optimizer = optim.SGD(model.parameters(), lr=1e-7, momentum=momentum)
    return backflow.measure(model, optimizer, cases.make_draw(k=1), cases.make_probe(), repeats=6, horizon=horizon)


def test_heavy_ball_memory_decays_as_momentum_to_power_h():
    result = measure_on_linear_loss(0.9, horizon=16)
    memory = result.curves.query("curve == 'memory' and metric == 'tv'")
    assert list(memory["h"]) == [0, 1, 2, 4, 8, 16]
    np.testing.assert_allclose(memory["relative"], 0.9 ** memory["h"], rtol=1e-3)
    assert result.half_lives.set_index("metric")["half_life"]["tv"] == pytest.approx(6.579, abs=0.01)
    assert "half-life of 6.58 steps" in repr(result)


@pytest.mark.parametrize(
    ("momentum", "message"), [(0.99, "did not decay to one half within 4 steps"), (0, "no effect")]
)
def test_unobserved_half_life_is_not_reported(momentum, message):
    assert message in repr(measure_on_linear_loss(momentum, horizon=4))
