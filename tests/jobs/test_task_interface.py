"""A task without images runs through planning, preflight, base training, repeats and the cost estimate."""

import subprocess
import sys
from dataclasses import dataclass

import torch
from torch import nn

from backflow.config.schema import PRETRAIN_KEYS, REGIME_KEYS, STEP_KEYS
from backflow.engine.probe import Probe
from backflow.jobs.job import KINDS, ROLES, resolve_kind
from backflow.jobs.task import TASK_SPECS
from backflow.store.dataset_cache import DataInfo


class VectorTaskSpec:
    task_class = f"{__name__}:VectorTask"
    group_keys = (*PRETRAIN_KEYS, *REGIME_KEYS, *STEP_KEYS)

    def __init__(self):
        self.legacy_defaults = {}

    def prepare_data(self, name, config):
        return DataInfo(name=name, content="gaussian", classes=2, train_size=1000, test_size=1000)


@dataclass
class VectorSampler:
    k: int

    def __call__(self, generator):
        return tuple([self.sample_batch(generator)] * self.k for _ in range(3))

    def sample_batch(self, generator):
        return torch.randn(8, 5, generator=generator)


@dataclass
class VectorPretrainer:
    model: nn.Module
    steps_per_epoch = 1
    verify_capture = capture_steps = None

    def run_epoch(self, epoch, on_step):
        self.model.weight.data[1, 0] += 1
        on_step()

    def state_dict(self):
        return self.model.state_dict()


class VectorTask:
    """Classifies Gaussian vectors by the sign of their first component."""

    def __init__(self, config, data, out, device):
        self.build_sampler = VectorSampler

    def build_model(self, dtype):
        return nn.Linear(5, 2, dtype=dtype)

    def check_model(self, model):
        return model(torch.ones(2, 5))

    def compute_loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch), (batch[:, 0] > 0).long())

    def build_probe(self, size, part=None):
        return Probe([torch.randn(size, 5, generator=torch.Generator().manual_seed(0))], lambda model, x: model(x))

    def build_pretrainer(self, model, seed):
        return VectorPretrainer(model)

    def build_pretrain_step(self, model):
        return lambda: model(torch.ones(2, 5)), 2

    def evaluate_model(self, model):
        return 0.9, "ok"


def test_second_task_runs_and_has_separate_ids(run_job, monkeypatch):
    monkeypatch.setitem(TASK_SPECS, "vector", f"{__name__}:VectorTaskSpec")
    arguments = ("dataset=custom", "+dataset.task=vector", "optimizer.weight_decay=0")  # the last requires preflight
    assert "Estimate for this machine" in run_job(*arguments, "dry_run=true").stdout
    result = run_job(*arguments)
    assert len(result.rows) == 18 and (result.rows.d1 > 0).all() and set(result.rows.base_accuracy) == {0.9}
    assert "dataset.task=vector" in result.rows.variant[0] and not (result.out / "data").exists()
    assert "dataset.task must be vision" in run_job(*arguments, "experiment=linearised", check=False).stderr


def test_unknown_task_is_rejected(run_job):
    assert "dataset.task=audio is unknown. Choose from vision" in run_job("+dataset.task=audio", check=False).stderr


def test_every_registered_name_resolves():
    assert all(callable(resolve_kind(kind, role)) for kind in KINDS for role in ROLES)
    assert all(resolve_kind(kind, "class").kind == kind for kind in KINDS)


def test_planning_imports_no_torch(make_arguments, tmp_path):
    script = "import sys, backflow.run; assert not backflow.run.main(sys.argv[1:]) and 'torch' not in sys.modules"
    arguments = make_arguments(tmp_path, "experiment=tomography", "dry_run=true", "hydra/launcher=slurm")
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)
