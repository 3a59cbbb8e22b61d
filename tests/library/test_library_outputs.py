"""`outputs=` and `class_axis=`, and the check that tells classification from other tasks."""

import copy
import itertools

import library_cases as cases
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import backflow
from backflow import BackflowError
from backflow.report.witness import build_witness_part

GENERATOR = torch.Generator().manual_seed(0)
PROBE = torch.randn(7, 5, generator=GENERATOR)
TEACHER = torch.randn(5, 4, generator=GENERATOR)
LABELS = torch.arange(8) % 4


def build_mlp(*layers, output_count=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, output_count), *layers)


def make_phases(make_target, shape=(8, 5)):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(shape, generator=generator) for _ in range(3)]
    return tuple([(x, make_target(x))] * 2 for x in inputs)


def measure(model, phases, probe=PROBE, as_step=False, **options):
    optimizer = cases.make_momentum_sgd(model)
    if as_step:
        loss = options.pop("loss")
        options["step"] = lambda batch: cases.train_model(model, [optimizer], [batch], loss)
    return backflow.measure(model, optimizer, lambda _: phases, probe, **{"repeats": 1, "breaks": "none"} | options)


def replay_distances(model, phases, loss, compute_distance, probe=PROBE):
    """D1 and D2, each from copies of the model that train on their whole history."""

    def predict(batches):
        trained = copy.deepcopy(model)
        cases.train_model(trained, [cases.make_momentum_sgd(trained)], batches, loss)
        return trained.eval()(probe).detach().double()

    a, a_prime, b = phases
    distances = [compute_distance(predict(a + rest), predict(a_prime + rest)).item() for rest in ([], b)]
    return pytest.approx(distances, rel=1e-6)


def get_distances(result, metric):
    return result.rows.set_index("metric").loc[metric, ["d1", "d2"]].tolist()


def compute_tv(first, second, axis=-1):
    return (first.softmax(axis) - second.softmax(axis)).abs().sum(axis).mean() / 2


def compute_mse(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize("shape", [(), (1,), (4,), (2, 3, 2)])
@pytest.mark.parametrize("as_step", [False, True])
def test_values_of_any_shape_match_replay(shape, as_step):
    size = torch.Size(shape).numel()
    model = build_mlp(nn.Unflatten(1, shape) if shape else nn.Flatten(0), output_count=size)
    phases = make_phases(lambda x: 5 * x.sum(1, True).repeat(1, size).view(-1, *shape))
    metrics = {"max": lambda first, second: first.sub_(second).abs().amax(-1), "rmse": "rmse"}
    result = measure(model, phases, as_step=as_step, outputs="values", loss=compute_mse, metrics=metrics)
    for name, reduce in {"rmse": lambda x: x.norm(dim=1) / size**0.5, "max": lambda x: x.abs().amax(1)}.items():
        expected = replay_distances(model, phases, compute_mse, lambda a, b, f=reduce: f((a - b).view(7, -1)).mean())
        assert get_distances(result, name) == expected


def test_values_exclude_padding():
    model, phases = cases.TokenModel(), cases.make_draw(cases.make_token_batch)(torch.Generator())
    tokens, mask = phases[0][0][0], torch.arange(5) < torch.tensor([[5], [2], [3], [1]])
    result = measure(
        model, phases, {"input_ids": tokens, "attention_mask": mask}, outputs="values", loss=cases.token_loss
    )
    assert get_distances(result, "rmse") == replay_distances(
        model, phases, cases.token_loss, lambda a, b: (a - b)[mask].square().mean(-1).sqrt().mean(), tokens
    )


def test_large_values_are_retried_when_they_overflow():
    """A softmax of one output is constant, so only the raw distance shows the overflow."""
    model, phases = build_mlp(output_count=1), make_phases(lambda x: x[:, :1] * 1e38)
    assert set(measure(model, phases, outputs="values", loss=compute_mse).rows["status"]) == {"failed"}


def test_values_are_printed_plotted_and_never_pooled_with_logits(tmp_path):
    for run, outputs in enumerate(["values", "values", "logits"]):
        model = cases.make_network(seed=run)
        arguments = model, cases.make_momentum_sgd(model), cases.make_draw(), cases.make_probe()
        metrics = {"l1": lambda first, second: (first - second).abs().sum(-1)} | ({} if run else {"rmse": "rmse"})
        result = backflow.measure(*arguments, repeats=2, outputs=outputs, loss=cases.cross_entropy, metrics=metrics)
        result.save(tmp_path, run=run)
        if run == 0:
            assert "Back-flow in per-example RMSE" in repr(result)
            assert "RMSE" in result.plot().axes[0].get_xlabel()
    assert sorted(backflow.load(tmp_path).groupby("setup")["run"].agg(set), key=len) == [{"2"}, {"0", "1"}]
    assert any("contraction" in caution for caution in build_witness_part(tmp_path, 0.01, None).cautions)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("Pass loss= or step=", {"loss": None}),
        ("'tv' does not apply to outputs='values'", {"metrics": "tv"}),
        ("'rmse' does not apply to outputs='logits'", {"metrics": "rmse", "outputs": None}),
        ("one distance for each row", {"metrics": {"mse": functional.mse_loss}}),
        ("has no classes", {"class_axis": 1}),
        ("outputs=value:", {"outputs": "value"}),
        ("mask needs the first axes", {"predict": lambda model, x: (model(x), x)}),
    ],
)
def test_invalid_options_for_values_are_reported(message, options):
    with pytest.raises(BackflowError, match=message):
        measure(build_mlp(), make_phases(lambda x: x[:, :4]), **{"outputs": "values", "loss": compute_mse} | options)


def compute_focal_loss(z, y):
    losses = functional.cross_entropy(z, y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def compute_distillation_loss(z, x):
    return functional.kl_div((z / 2).log_softmax(-1), (x @ TEACHER).softmax(-1), reduction="batchmean")


cross_entropy, one_hot = functional.cross_entropy, functional.one_hot(LABELS).float()
CLASSIFICATION_LOSSES = {
    "smoothing and weights": lambda z, x: cross_entropy(z, LABELS, torch.arange(1.0, 5), label_smoothing=0.1),
    "mixup": lambda z, x: 0.3 * cross_entropy(z, LABELS) + 0.7 * cross_entropy(z, LABELS.flip(0)),
    "soft labels": lambda z, x: cross_entropy(z, (x @ TEACHER).softmax(-1)),
    "ignore_index": lambda z, x: cross_entropy(z, LABELS, ignore_index=0),
    "shifted": lambda z, x: cross_entropy(z.view(2, 4, 4)[:, :-1].mT, LABELS.view(2, 4)[:, 1:]),
    "focal": lambda z, x: compute_focal_loss(z, LABELS),
    "distillation": lambda z, x: compute_distillation_loss(z, x) + functional.mse_loss(z, x @ TEACHER),
    "z-loss": lambda z, x: cross_entropy(z, LABELS) + z.logsumexp(-1).square().mean(),
    "logit penalty": lambda z, x: cross_entropy(z, LABELS) + z.square().mean(),
    "from logsumexp": lambda z, x: (z.logsumexp(1) - z[range(8), LABELS]).mean() + z.square().mean(),
    "from exp": lambda z, x: -(z.exp() / z.exp().sum(-1, True))[range(8), LABELS].log().mean(),
    "margin": lambda z, x: functional.multi_margin_loss(z, LABELS),
    "bfloat16": lambda z, x: cross_entropy(z.bfloat16() / 0.7, LABELS),
    "masked class": lambda z, x: cross_entropy(z[:, :3], LABELS % 3),
    "saturated": lambda z, x: cross_entropy(z + 18 * one_hot, LABELS) * 1e7,
    "checkpointed": lambda z, x: checkpoint(cross_entropy, z, LABELS, use_reentrant=False),
}


@pytest.mark.parametrize("name", CLASSIFICATION_LOSSES)
@pytest.mark.parametrize("as_step", [False, True])
def test_classification_loss_is_measured(name, as_step):
    def loss(model, batch):
        return CLASSIFICATION_LOSSES[name](model(batch[0]), batch[0]) + 0.01 * model[0].weight.square().sum()

    model, phases = build_mlp(), make_phases(lambda x: LABELS)
    result = measure(model, phases, as_step=as_step, loss=loss)
    assert get_distances(result, "tv") == replay_distances(model, phases, loss, compute_tv)


def compute_contrastive_loss(z):
    first, second = functional.normalize(z).chunk(2)  # 4 pairs, as many as outputs
    return cross_entropy(first @ second.T / 0.1, torch.arange(4))


OTHER_LOSSES = {
    "mse": lambda z, x: functional.mse_loss(z, x @ TEACHER),
    "squared error to one-hot targets": lambda z, x: (z - one_hot).square().mean(),
    "l1": lambda z, x: (z - x @ TEACHER).abs().mean(),
    "multi-label": lambda z, x: functional.binary_cross_entropy_with_logits(z, (x @ TEACHER > 0).float()),
    "contrastive": lambda z, x: compute_contrastive_loss(z),
    "triplet": lambda z, x: functional.triplet_margin_loss(z, z.roll(1, 0), z.roll(2, 0)),
    "separate classifier": lambda z, x: cross_entropy(z @ TEACHER[:4], LABELS),
    "classes and coordinates": lambda z, x: cross_entropy(z[:, :2], LABELS % 2) + (z[:, 2:] - 1).square().mean(),
    "softmax over examples": lambda z, x: cross_entropy(z.T, LABELS[:4]),
    "q-learning": lambda z, x: (z.gather(1, LABELS[:, None]) - 1).square().mean(),
}


@pytest.mark.parametrize("name", OTHER_LOSSES)
@pytest.mark.parametrize("as_step", [False, True])
@pytest.mark.parametrize("is_centred", [False, True])
def test_other_loss_is_refused_unless_outputs_are_declared_logits(name, as_step, is_centred):
    def loss(model, batch):
        return OTHER_LOSSES[name](model(batch[0]), batch[0])

    model, phases = build_mlp(*[nn.LayerNorm(4)] * is_centred), make_phases(lambda x: LABELS)
    with pytest.raises(BackflowError, match='outputs="values"'):
        measure(model, phases, as_step=as_step, loss=loss)
    result = measure(model, phases, as_step=as_step, loss=loss, outputs="logits")
    assert get_distances(result, "tv") == replay_distances(model, phases, loss, compute_tv)


@pytest.mark.parametrize(
    "make_target",
    [
        lambda x: x @ TEACHER,
        lambda x: (x @ TEACHER).sigmoid(),
        lambda x: (x @ TEACHER > 0).float(),
        lambda x: (x @ TEACHER > 0).long(),
        lambda x: x[:, 0],
        lambda x: LABELS * 100,
    ],
)
def test_default_loss_refuses_other_targets(make_target):
    with pytest.raises(BackflowError, match='outputs="values"'):
        measure(build_mlp(), make_phases(make_target))


def test_cross_entropy_of_multi_hot_targets_is_refused():
    with pytest.raises(BackflowError, match="multi-hot"):
        measure(build_mlp(), make_phases(lambda x: (x @ TEACHER > 0).float()), loss=cases.cross_entropy)


def test_default_loss_accepts_soft_labels():
    model, phases = build_mlp(), make_phases(lambda x: (x @ TEACHER).softmax(-1))
    assert get_distances(measure(model, phases), "tv") == replay_distances(
        model, phases, cases.cross_entropy, compute_tv
    )


def compute_logistic_loss(model, batch):
    return functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], (batch[1] > 1).float())


def predict_binary(model, x):
    return functional.pad(model(x)[:, :1], (1, 0))


def classify_by_prototypes(model, x):
    return functional.normalize(model(x)) @ TEACHER.T


@pytest.mark.parametrize(
    ("is_accepted", "loss", "predict"),
    [
        (True, compute_logistic_loss, predict_binary),
        (True, lambda m, batch: cross_entropy(classify_by_prototypes(m, batch[0]), batch[1]), classify_by_prototypes),
        (True, lambda m, batch: cross_entropy(m.forward(batch[0]), batch[1]), None),
        (True, lambda m, batch: cross_entropy(functional.linear(m[:2](batch[0]), m[2].weight), batch[1]), None),
        (True, cases.cross_entropy, torch.no_grad()(lambda model, x: model(x))),
        (True, cases.cross_entropy, lambda model, x: torch.from_numpy(model(x).numpy())),
        (False, lambda model, batch: model(batch[0]).square().mean(), predict_binary),
        (False, lambda model, batch: model.forward(batch[0]).square().mean(), None),
        (False, lambda model, batch: model(batch[0]).square().mean(), torch.no_grad()(lambda model, x: model(x))),
        (False, lambda m, batch: compute_contrastive_loss(m(batch[0])), lambda m, x: functional.normalize(m(x))),
    ],
)
def test_check_follows_predict_and_submodules(is_accepted, loss, predict):
    arguments = build_mlp(), make_phases(lambda x: LABELS)
    if is_accepted:
        expected = measure(*arguments, loss=loss, predict=predict, outputs="logits").rows
        pd.testing.assert_frame_equal(measure(*arguments, loss=loss, predict=predict).rows, expected, check_exact=True)
    else:
        with pytest.raises(BackflowError, match='outputs="values"'):
            measure(*arguments, loss=loss, predict=predict)


def test_log_probabilities_with_nll_loss_are_measured():
    def loss(model, batch):
        return functional.nll_loss(model(batch[0]), batch[1])

    model, phases = build_mlp(nn.LogSoftmax(-1)), make_phases(lambda x: LABELS)
    assert get_distances(measure(model, phases, loss=loss), "tv") == replay_distances(model, phases, loss, compute_tv)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_model_is_measured(dtype):
    model = build_mlp().to(dtype)
    phases = tuple([(x.to(dtype), y) for x, y in phase] for phase in make_phases(lambda x: LABELS))
    expected = replay_distances(model, phases, cases.cross_entropy, compute_tv, PROBE.to(dtype))
    assert get_distances(measure(model, phases, PROBE.to(dtype), True, loss=cases.cross_entropy), "tv") == expected


@pytest.mark.parametrize(
    "labels", [LABELS, functional.one_hot(LABELS).float(), torch.ones(8, 4) / 3], ids=["single", "multi", "regression"]
)
def test_hugging_face_loss_is_checked(labels):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    problem_type = "regression" if labels.ndim == 2 and labels.max() < 1 else None
    config = transformers.BertConfig(vocab_size=9, num_labels=4, problem_type=problem_type, **sizes)
    model = transformers.BertForSequenceClassification(config)
    phases = make_phases(lambda x: x.abs().long())
    phases = tuple([{"input_ids": tokens, "labels": labels} for _, tokens in phase] for phase in phases)
    if labels is LABELS:
        assert set(measure(model, phases, phases[0][0]).rows["status"]) == {"ok"}
    else:
        with pytest.raises(BackflowError, match='outputs="values"'):
            measure(model, phases, phases[0][0])


@pytest.mark.parametrize("class_count", [3, 4])  # 4 is also the height and the width
@pytest.mark.parametrize("loss", [None, cases.cross_entropy])
def test_segmentation_needs_only_class_axis(class_count, loss):
    torch.manual_seed(0)
    model, phases = nn.Conv2d(3, class_count, 1), make_phases(lambda x: x.argmax(1), (2, 3, 4, 4))
    probe = torch.randn(3, 3, 4, 4)
    expected = replay_distances(model, phases, cases.cross_entropy, lambda a, b: compute_tv(a, b, 1), probe)
    assert get_distances(measure(model, phases, probe, loss=loss, class_axis=1), "tv") == expected
    for predict in (None, lambda model, x: model(x)):
        with pytest.raises(BackflowError, match="class_axis="):
            measure(model, phases, probe, loss=loss, predict=predict)


def test_noise_floor_is_printed_unless_it_is_zero():
    result = measure(build_mlp(), make_phases(lambda x: LABELS))
    assert result.noise_floor == 0 and "noise floor" not in repr(result)
    offsets = itertools.count(0, 1e-6)  # an iterator is not reset between branches
    result = measure(build_mlp(), make_phases(lambda x: LABELS), predict=lambda m, x: m(x + next(offsets)))
    assert result.noise_floor > 0
    assert f"replay, is {result.noise_floor:#.3g}".replace("-", "−") in repr(result)
