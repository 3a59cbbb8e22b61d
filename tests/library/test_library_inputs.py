"""The supported forms of batches, probes and outputs, and the errors for unsupported ones."""

import collections
import copy
import dataclasses
import weakref
from queue import SimpleQueue

import library_cases as cases
import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributed, nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import backflow
from backflow import BackflowError
from backflow.engine import probe as probe_module
from backflow.library import probe_builder


def measure_rows(model=None, draw=None, probe=None, optimizer=None, **options):
    model = cases.make_network() if model is None else model
    probe = cases.make_probe() if probe is None else probe
    optimizer = cases.make_momentum_sgd(model) if optimizer is None else optimizer
    return backflow.measure(model, optimizer, draw or cases.make_draw(), probe, **{"repeats": 1} | options).rows


def assert_rows_close(actual, expected, tolerance=1e-9):
    assert (actual["d1"] > 0).all()
    pd.testing.assert_frame_equal(actual, expected, rtol=tolerance, atol=0)


@dataclasses.dataclass(frozen=True)
class DataclassBatch:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize("batch_type", [DataclassBatch, collections.namedtuple("Pair", "x y")])
def test_in_place_writes_affect_no_other_branch_or_user_data(batch_type):
    phases = cases.make_draw(lambda generator: batch_type(*cases.make_batch(generator)))(torch.Generator())
    probe = cases.make_probe()
    original_x = phases[2][0].x.clone()

    def measure_with(double):
        def loss(model, batch):
            return cases.cross_entropy(model, (double(batch.x), batch.y))

        return measure_rows(draw=lambda _: phases, probe=probe, loss=loss, predict=lambda model, x: model(double(x)))

    for in_place in (lambda x: x.mul_(2), lambda x: torch.from_numpy(np.multiply(x.numpy(), 2, out=x.numpy()))):
        assert_rows_close(measure_with(in_place), measure_with(lambda x: x * 2))
    assert torch.equal(phases[2][0].x, original_x)
    assert torch.equal(probe, cases.make_probe())


def make_dict_batch(generator):
    return dict(zip(("image", "label"), cases.make_batch(generator), strict=True))


def test_dict_batches_work_with_default_and_mutating_loss():
    def pop_and_compute_loss(model, batch):
        return cases.cross_entropy(model, (batch.pop("image"), batch.pop("label")))

    draw, expected = cases.make_draw(make_dict_batch), measure_rows()
    assert_rows_close(measure_rows(draw=draw, probe={"image": cases.make_probe(), "label": torch.zeros(12)}), expected)
    assert_rows_close(measure_rows(draw=draw, loss=pop_and_compute_loss), expected)


def test_probe_accepts_list_or_loader_of_pairs():
    loader = DataLoader(TensorDataset(cases.make_probe(), torch.zeros(12)), batch_size=5, shuffle=True)
    for probe in (cases.make_probe().split(5), loader):
        assert_rows_close(measure_rows(probe=probe), measure_rows())


def test_log_probabilities_equal_logits():
    assert_rows_close(measure_rows(predict=lambda model, x: model(x).log_softmax(-1)), measure_rows())


def test_seed_determines_rows():
    assert measure_rows(seed=np.int64(3)).equals(measure_rows(seed=3))
    assert not measure_rows(seed=3).equals(measure_rows(seed=4))


def test_custom_break_and_metric():
    custom_rows = measure_rows(
        breaks={"custom": lambda own, other, fresh: other}, metrics={"l1": lambda p, q: (p - q).abs().sum(-1)}
    )
    assert custom_rows["d2"].item() == pytest.approx(2 * measure_rows(breaks="swap", metrics="tv")["d2"].item())


def test_in_place_break_affects_no_other_break():
    def halve(own, other, fresh):
        return {name: value.div_(2) for name, value in own.items()}

    combined = measure_rows(breaks={"none": "none", "halve": halve, "again": "none", "swap": "swap"}, metrics="tv")
    separate = [
        measure_rows(breaks={"one": rule}, metrics="tv")["d2"].item() for rule in ("none", halve, "none", "swap")
    ]
    assert list(combined["d2"]) == separate and len(set(separate)) == 3


def make_padded_probe():
    tokens = cases.make_token_batch(torch.Generator().manual_seed(0))[0]
    lengths = [5, 2, 3, 1]
    mask = (torch.arange(5) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": tokens, "attention_mask": mask}, [t[None, :n] for t, n in zip(tokens, lengths, strict=True)]


@pytest.mark.parametrize(
    "predict",
    [None, lambda model, batch: model(**batch), lambda model, batch: (model(**batch), batch["attention_mask"])],
)
def test_padding_is_excluded(predict):
    probe, unpadded_probe = make_padded_probe()
    draw = cases.make_draw(cases.make_token_batch)
    assert_rows_close(
        measure_rows(cases.TokenModel(), draw, probe, predict=predict),
        measure_rows(cases.TokenModel(), draw, unpadded_probe),
    )


def test_hugging_face_model_works_with_default_loss_and_predict():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=7, n_positions=8, n_embd=8, n_layer=1, n_head=2, eos_token_id=0)
    model, (probe, unpadded_probe) = transformers.GPT2LMHeadModel(config).double().eval(), make_padded_probe()

    def make_batch(generator):
        tokens = cases.make_token_batch(generator)[0]
        return transformers.BatchEncoding({"input_ids": tokens, "labels": tokens})

    def loss(model, batch):
        logits = model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
        return functional.cross_entropy(logits, batch["input_ids"][:, 1:])

    expected = measure_rows(
        model, cases.make_draw(make_batch), unpadded_probe, loss=loss, predict=lambda m, x: m(x).logits
    )
    # The model computes its own loss in float32.
    assert_rows_close(
        measure_rows(model, cases.make_draw(make_batch), transformers.BatchEncoding(probe)), expected, tolerance=1e-4
    )


@pytest.mark.parametrize("sequence_count", [20, 200])
@pytest.mark.parametrize("positions", [slice(None), slice(-1, None)])
def test_live_output_count_is_independent_of_probe_size(monkeypatch, sequence_count, positions):
    draw, probe = cases.make_draw(cases.make_token_batch), cases.make_token_batch(size=sequence_count)[0]
    live_outputs, sizes, counts = weakref.WeakSet(), SimpleQueue(), SimpleQueue()  # measure would restore lists

    def predict(model, tokens):
        logits = model(tokens)
        live_outputs.add(logits), sizes.put(len(logits)), counts.put(len(live_outputs))
        return logits[:, positions]

    unsplit = measure_rows(cases.TokenModel(), draw, probe, predict=predict, breaks="none")
    sizes = SimpleQueue()
    monkeypatch.setattr(probe_builder, "MAX_OUTPUT_BYTES", 3 * 5 * 7 * 8)
    monkeypatch.setattr(probe_module, "MAX_BUFFERED_LOGITS", 200)
    assert_rows_close(measure_rows(cases.TokenModel(), draw, probe, predict=predict, breaks="none"), unsplit)
    assert max(sizes.get() for _ in range(sizes.qsize())) == 3
    assert max(counts.get() for _ in range(counts.qsize())) <= 3


def test_time_major_probe_is_not_split(monkeypatch):
    monkeypatch.setattr(probe_builder, "MAX_OUTPUT_BYTES", 100)
    with pytest.raises(BackflowError, match="batch_first=False"):
        measure_rows(predict=lambda model, x: model(x.cumsum(0)))


def test_output_that_aliases_weight_is_copied():
    def predict(model, x):
        return model[4].bias.expand(len(x), -1)

    assert_rows_close(measure_rows(predict=predict), measure_rows(predict=lambda model, x: predict(model, x).clone()))


def test_constant_predictions_are_degenerate():
    model = cases.make_network()
    nn.init.zeros_(model[4].weight)
    result = backflow.measure(model, cases.make_momentum_sgd(model), cases.make_draw(), cases.make_probe(), repeats=2)
    assert set(result.summary["verdict"]) == {"degenerate"}


def make_segmentation_case(classes):
    def make_batch(generator):
        return torch.randn(2, 3, 4, 4, generator=generator), torch.randint(classes, (2, 4, 4), generator=generator)

    return nn.Conv2d(3, classes, 1), cases.make_draw(make_batch), make_batch(None)[0]


@pytest.mark.parametrize("classes", [3, 5])
@pytest.mark.parametrize("predict", [None, lambda model, x: model(x)])
def test_channels_first_logits_are_rejected_until_transposed(classes, predict):
    with pytest.raises(BackflowError, match="another axis"):
        measure_rows(*make_segmentation_case(classes), loss=cases.cross_entropy, predict=predict)
    transposed_rows = measure_rows(
        *make_segmentation_case(classes), loss=cases.cross_entropy, predict=lambda model, x: model(x).movedim(1, -1)
    )
    assert (transposed_rows["d1"] > 0).all()


class ClosureSGD(optim.SGD):
    def step(self, closure):
        return super().step(closure)


def make_step_with_other_optimizer(model):
    other = cases.make_momentum_sgd(model)
    return {"step": lambda batch: cases.train_model(model, [other], [batch])}


def make_plateau_options(model):
    optimizer = cases.make_momentum_sgd(model)
    return {"optimizer": optimizer, "scheduler": optim.lr_scheduler.ReduceLROnPlateau(optimizer)}


INVALID_OPTIONS = [
    ("LBFGS needs a closure", lambda model: {"optimizer": optim.LBFGS(model.parameters())}),
    ("ClosureSGD needs a closure", lambda model: {"optimizer": ClosureSGD(model.parameters())}),
    ("none of the model's parameters", lambda model: {"optimizer": cases.make_momentum_sgd(copy.deepcopy(model))}),
    ("expected distinct optimizers, got duplicates", lambda model: {"optimizer": [cases.make_momentum_sgd(model)] * 2}),
    ("SGD that is missing from optimizer=", make_step_with_other_optimizer),
    ("without stepping", lambda model: {"step": lambda batch: cases.cross_entropy(model, batch).backward()}),
    ("needs a metric", make_plateau_options),
    (
        "not attached to any optimizer in optimizer=",
        lambda model: {"scheduler": make_plateau_options(model)["scheduler"]},
    ),
    ("would be ignored", {"step": lambda batch: None, "clip": 1.0}),
    ("one argument", {"step": lambda model, batch: None}),
    ("probabilities", {"predict": lambda model, x: model(x).bfloat16().softmax(-1)}),
    ("single logit", {"predict": lambda model, x: model(x)[:, :1]}),
    ("single logit", {"predict": lambda model, x: model(x)[:, 0]}),
    ("not finite", {"predict": lambda model, x: model(x) * torch.nan}),
    ("mask needs shape", {"predict": lambda model, x: (model(x), model(x))}),
    ("expected 1 for an included output and 0 for padding", {"predict": lambda model, x: (model(x), x[:, 0])}),
    ("hides every output", {"predict": lambda model, x: (model(x), x[:, 0] > 99)}),
    (r"loss must take \(model, batch\)", {"loss": nn.CrossEntropyLoss()}),
    ("tensor of one value", {"loss": lambda model, batch: model(batch[0])}),
    ("three non-empty lists", {"draw": lambda generator: [cases.make_batch()] * 3}),
    ("list of batches", {"draw": lambda generator: [list(cases.make_batch())] * 3}),
    ("pass only x", {"probe": cases.make_batch()}),
    ("probe is empty", {"probe": []}),
    ("probe is empty", {"probe": torch.zeros(0, 5)}),
    ("probe: expected a tensor, .* got .*ndarray", {"probe": np.zeros((4, 5))}),
    ("repeats=0", {"repeats": 0}),
    ("batchnorm=frozen", {"batchnorm": "frozen"}),
    ("'rest' is unknown", {"breaks": ["none", "rest"]}),
    ("'kl' is unknown", {"metrics": "kl"}),
    ("breaks: expected one or more", {"breaks": []}),
    ("does not keep", {"breaks": "mean_second_moment"}),
    ("cannot restore a value of type int", {"track": 3}),
]


@pytest.mark.parametrize(("message", "options"), INVALID_OPTIONS, ids=[message for message, _ in INVALID_OPTIONS])
def test_invalid_option_is_reported_and_preserves_model(message, options):
    model = cases.make_network()
    initial_state = copy.deepcopy(model.state_dict())
    with pytest.raises(BackflowError, match=message):
        measure_rows(model, **(options(model) if callable(options) else options))
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)


def test_lazy_module_is_rejected_and_stays_uninitialised():
    model = nn.LazyLinear(3)
    with pytest.raises(BackflowError, match="lazy module"):
        measure_rows(model)
    assert model.has_uninitialized_params()


@pytest.fixture
def process_group():
    """A fake process group from torch, which opens no connection."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    distributed.destroy_process_group()


def test_distributed_training_is_rejected_by_name(process_group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import distribute_module

    mesh, plain_model = init_device_mesh("cpu", (2,)), nn.Linear(5, 3)
    for name, model, optimizer in [
        ("DDP", nn.parallel.DistributedDataParallel(nn.Linear(5, 3), init_sync=False), None),
        ("FSDP", fully_shard(nn.Linear(5, 3), mesh=mesh), None),
        ("DTensor", distribute_module(nn.Linear(5, 3), mesh), None),
        ("ZeRO", plain_model, ZeroRedundancyOptimizer(plain_model.parameters(), optim.Adam)),
    ]:
        with pytest.raises(BackflowError, match=f"under {name} is not supported"):
            measure_rows(model, optimizer=optimizer)
