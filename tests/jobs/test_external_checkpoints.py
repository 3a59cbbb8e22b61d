"""`stage.checkpoint`: a user's weights, and the optimizer state if the file has it."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file

from backflow import BackflowError
from backflow.jobs.external_checkpoint import load_optimizer_state, load_weights, read_external_checkpoint
from backflow.protocol import optimizers
from backflow.stats.groups import summarise
from backflow.vision.backbones import mlp

SMALL_JOB = ("+model.width=8", "break=none", "metric=tv")


def train_model(optimizer_class=torch.optim.SGD, width=8, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = mlp(4, width)
        optimizer = optimizer_class(model.parameters(), 0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(torch.randn(8, 3, 32, 32)), torch.arange(8) % 4).backward()
            optimizer.step()
    return model.state_dict(), optimizer.state_dict()


def add_prefix(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def load_checkpoint(path):
    checkpoint, model = read_external_checkpoint(path), mlp(4, 8)
    optimizer = optimizers.sgd(model, lr=0.5, momentum=0.8, weight_decay=0)
    load_weights(checkpoint, model)
    load_optimizer_state(checkpoint, [optimizer])
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize(
    "make_checkpoint",
    [
        lambda w, o: {"model": w, "optimizer": o},
        lambda w, o: {"model_state_dict": add_prefix("_orig_mod.module.", w), "optimizer_state_dict": o, "epoch": 3},
        lambda w, o: {"state_dict": add_prefix("model.", w), "optimizer_states": [o]},
        lambda w, o: {"net": w, "training": {"optimizers": {"main": o}}},
        lambda w, o: {"model": w, "opt": o, "args": argparse.Namespace(data=Path("x")), "best": np.float64(0.9)},
    ],
)
def test_common_checkpoint_layouts_load_weights_and_optimizer_state(tmp_path, make_checkpoint):
    weights, optimizer = train_model(momentum=0.9)
    torch.save(make_checkpoint(weights, optimizer), tmp_path / "last.pt")
    actual_weights, actual = load_checkpoint(tmp_path / "last.pt")
    torch.testing.assert_close((actual_weights, actual["state"]), (weights, optimizer["state"]), rtol=0, atol=0)
    assert (actual["param_groups"][0]["lr"], actual["param_groups"][0]["momentum"]) == (0.5, 0.8)


class AttributeDict(dict):
    pass


class Schedule(enum.Enum):
    COSINE = 1


@dataclasses.dataclass(frozen=True, slots=True)
class TrainingConfig:
    value: object


EXTRA_OBJECTS = {
    "random states": lambda: [
        np.random.get_state(),
        np.random.default_rng(0),
        np.random.RandomState(0),
        random.Random(),
    ],
    "arrays": lambda: [np.arange(3, dtype=np.int32), np.array([None]), np.bool_(True), np.float16(1)],
    "dataclass": lambda: TrainingConfig({Schedule.COSINE: {Path("x")}}),
    "OmegaConf": lambda: OmegaConf.create({"model": {"widths": [1, 2]}, "alias": "${model}"}),
    "dict subclass": lambda: AttributeDict(lr=0.1, model=AttributeDict(width=8)),
    "standard library": lambda: [
        SimpleNamespace(lr=0.1),
        collections.deque([1, 2], 5),
        collections.defaultdict(list, loss=[1.0]),
        datetime.datetime.now(datetime.UTC),
        functools.partial(max, 1),
    ],
    "scheduler": lambda: torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp(4, 8).parameters()), 1),
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("name", EXTRA_OBJECTS)
def test_other_objects_in_checkpoint_are_ignored(tmp_path, name, is_zip):
    weights, optimizer = train_model(momentum=0.9)
    content = {"extra": EXTRA_OBJECTS[name](), "model": weights, "optimizer": optimizer}
    torch.save(content, tmp_path / "last.pt", _use_new_zipfile_serialization=is_zip)
    actual_weights, actual = load_checkpoint(tmp_path / "last.pt")
    torch.testing.assert_close((actual_weights, actual["state"]), (weights, optimizer["state"]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap", [TrainingConfig, lambda state: AttributeDict(state), lambda state: argparse.Namespace(optimizer=state)]
)
def test_optimizer_state_inside_object_is_loaded(tmp_path, wrap):
    weights, optimizer = train_model(momentum=0.9)
    torch.save({"model": weights, "trainer": wrap(optimizer)}, tmp_path / "last.pt")
    torch.testing.assert_close(load_checkpoint(tmp_path / "last.pt")[1]["state"], optimizer["state"], rtol=0, atol=0)


def test_ignored_object_is_not_constructed(tmp_path):
    class MarkerWriter:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    torch.save({"model": train_model()[0], "config": MarkerWriter()}, tmp_path / "last.pt")
    assert read_external_checkpoint(tmp_path / "last.pt").weights
    assert not (tmp_path / "marker").exists()


def test_safetensors_suffix_is_case_insensitive(tmp_path):
    save_file(weights := train_model()[0], tmp_path / "MODEL.SAFETENSORS")
    torch.testing.assert_close(load_checkpoint(tmp_path / "MODEL.SAFETENSORS")[0], weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make_checkpoint", "message"),
    [
        (lambda: train_model(width=9)[0], "its weights do not match the model"),
        (lambda: {name: value * torch.nan for name, value in train_model()[0].items()}, "weights are not finite"),
        (lambda: {"epoch": 3}, "holds no model's state_dict"),
        (lambda: mlp(4, 8), "holds more than tensors"),
        (lambda: {"model": mlp(4, 8)}, "holds more than tensors"),
        (
            lambda: {"model": train_model()[0], "optimizer": torch.optim.SGD(mlp(4, 8).parameters())},
            "holds its optimizer's state as pickled objects",
        ),
        (lambda: {"model": train_model()[0], "optimizer": train_model(torch.optim.AdamW)[1]}, "state is not SGD's"),
        (
            lambda: {"model": train_model()[0], "optimizer": train_model(width=9, momentum=0.9)[1]},
            r"`momentum_buffer` has shape .*; expected",
        ),
        (lambda: {"model": train_model()[0], "optimizers": [train_model()[1]] * 2}, "it has 2 optimizers"),
    ],
)
def test_incompatible_checkpoint_is_rejected(tmp_path, make_checkpoint, message):
    torch.save(make_checkpoint(), tmp_path / "last.pt")
    with pytest.raises(BackflowError, match=message):
        load_checkpoint(tmp_path / "last.pt")


@pytest.mark.parametrize("name", ["last.pt", "last.safetensors"])
@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"PK\x03\x04"])
def test_corrupt_checkpoint_is_reported(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BackflowError, match=f"{name} is corrupt"):
        read_external_checkpoint(tmp_path / name)


def test_checkpoint_code_is_not_executed(run_job, tmp_path, unpickle_sentinel):
    torch.save({"model": train_model()[0], "extra": unpickle_sentinel}, tmp_path / "last.pt")
    result = run_job(*SMALL_JOB, f"stage.checkpoint={tmp_path}/last.pt", check=False)
    assert "holds more than tensors" in result.stderr and not unpickle_sentinel.was_unpickled


def test_base_loaded_as_external_checkpoint_gives_same_deltas(run_job, tmp_path):
    first = run_job(*SMALL_JOB)
    (tmp_path / "blob").write_bytes(next((first.out / "checkpoints").iterdir()).read_bytes())
    (tmp_path / "model.safetensors").symlink_to("blob")  # as in a Hugging Face cache
    rows = run_job(*SMALL_JOB, f"stage.checkpoint={tmp_path}/model.safetensors").rows
    assert rows.query("stage == 'checkpoint'").delta.tolist() == rows.query("stage == 'early'").delta.tolist()


@pytest.mark.parametrize(
    ("name", "optimizer_class", "options"),
    [("sgd", torch.optim.SGD, {"momentum": 0.9}), ("adamw", torch.optim.AdamW, {})],
)
def test_branches_start_from_stored_optimizer_state(run_job, tmp_path, name, optimizer_class, options):
    weights, optimizer = train_model(optimizer_class, **options)
    torch.save({"model": weights, "optimizer": optimizer}, tmp_path / "warm.pt")
    save_file(weights, tmp_path / "cold.safetensors")
    warm = run_job(*SMALL_JOB, f"optimizer={name}", f"stage.checkpoint={tmp_path}/warm.pt")
    cold = run_job(*SMALL_JOB, f"optimizer={name}", f"stage.checkpoint={tmp_path}/cold.safetensors")
    assert "with its optimizer state" in warm.stdout and "with a new optimizer" in cold.stdout
    rows = cold.rows
    assert rows.group.nunique() == rows.variant.nunique() == 2 and rows.d1.is_unique


def test_seeds_sharing_checkpoint_count_as_one_seed(run_job, tmp_path):
    torch.save(train_model()[0], tmp_path / "last.pt")
    summary = summarise(run_job(*SMALL_JOB, "seeds=[0,1,2]", f"stage.checkpoint={tmp_path}/last.pt").rows)
    assert (summary.n.item(), summary.seeds.item()) == (6, 1)
