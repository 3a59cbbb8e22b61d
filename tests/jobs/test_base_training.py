"""Base training against a plain loop."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import models

from backflow.monitoring.sweep_status import read_requests
from backflow.protocol.rng import derive_seed, make_generator
from backflow.store.dataset_cache import read_images
from backflow.vision.backbones import mlp, vit_b16
from backflow.vision.sampler import ImageDataset
from backflow.vision.settings import Stage
from backflow.vision.training import Pretrainer

WIDTH, BATCH_SIZE, EPOCH_COUNT, STEPS_PER_EPOCH, LR = 8, 32, 3, 3, 0.02
SHALLOW_VIT = {"patch_size": 16, "num_layers": 1, "num_heads": 4, "hidden_dim": 64, "mlp_dim": 64}
SMALL_JOB = (f"+model.width={WIDTH}", f"stage.batch_size={BATCH_SIZE}", f"stage.lr={LR}", "break=none", "metric=tv")


def read_base(output_directory):
    """Return the data and seed 0's checkpoint of the directory's only job."""
    ((job, *_),), _ = read_requests(output_directory)
    images = ImageDataset(read_images(output_directory, job.data), torch.device("cpu"), channels_last=False)
    return images, job.get_pretrain_job(0).checkpoint


def train_reference(images, clip, is_lr_per_step=True):
    """Return the weights after SGD with momentum and weight decay, and each step's gradient norm."""
    torch.manual_seed(derive_seed(0, "initialisation"))
    model, norms = mlp(4, WIDTH), []
    weights = list(model.parameters())
    velocities = [torch.zeros_like(weight) for weight in weights]
    for epoch in range(EPOCH_COUNT):
        generator = make_generator(0, "base", epoch)
        for index, rows in enumerate(torch.randperm(96, generator=generator).split(BATCH_SIZE)):
            inputs, labels = images.sample_batch(rows, generator)
            gradients = torch.autograd.grad(nn.functional.cross_entropy(model(inputs), labels), weights)
            norms.append(math.sqrt(sum(gradient.square().sum() for gradient in gradients)))
            scale = min(1, clip / norms[-1])
            lr = LR * (1 + math.cos(math.pi * (epoch + is_lr_per_step * index / STEPS_PER_EPOCH) / EPOCH_COUNT)) / 2
            for weight, gradient, velocity in zip(weights, gradients, velocities, strict=True):
                velocity.copy_(0.9 * velocity + scale * gradient + 5e-4 * weight.data)
                weight.data -= lr * velocity
    return model.state_dict(), norms


def assert_weights_close(checkpoint, expected):
    actual = {name: torch.from_numpy(array) for name, array in checkpoint.read()[0].items()}
    torch.testing.assert_close(actual, dict(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "clip"), [((), 1), (("stage.clip=2.5", "engine=static"), 2.5), (("stage.clip=null",), math.inf)]
)
def test_base_weights_match_plain_loop(run_job, overrides, clip):
    images, checkpoint = read_base(run_job(*SMALL_JOB, *overrides).out)
    expected, norms = train_reference(images, clip)
    assert max(norms) > 2.5
    assert_weights_close(checkpoint, expected)


def test_epoch_schedule_matches_plain_loop(run_job):
    images, checkpoint = read_base(run_job(*SMALL_JOB, "stage.schedule=epoch").out)
    assert_weights_close(checkpoint, train_reference(images, clip=1, is_lr_per_step=False)[0])


def test_base_without_normalisation_matches_plain_loop(run_job):
    images, checkpoint = read_base(run_job(*SMALL_JOB, "normalise=false").out)
    images.normalise = lambda pixels: pixels
    assert_weights_close(checkpoint, train_reference(images, clip=1)[0])


def test_random_head_changes_only_the_head_of_vit(monkeypatch):
    def build_weights(**arguments):
        torch.manual_seed(0)
        return vit_b16(10, **arguments).state_dict()

    monkeypatch.setattr(models, "vit_b_16", partial(models.VisionTransformer, **SHALLOW_VIT))
    default, actual = build_weights(), build_weights(random_head=True)
    changed_names = [name for name in default if not default[name].equal(actual[name])]
    assert changed_names == ["heads.head.weight", "heads.head.bias"] and not default["heads.head.weight"].any()
    assert actual["heads.head.weight"].std() == pytest.approx(1 / math.sqrt(3 * 64), rel=0.1)  # uniform in ±1/√64


def test_clipped_step_reads_no_tensor_on_the_host(run_job):
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    images, operators = read_base(run_job(*SMALL_JOB).out)[0], set()
    pretrainer = Pretrainer(mlp(4, WIDTH), images, Stage(epochs=1, clip=1.0), seed=0)
    batch = images.sample_batch(torch.arange(8), torch.Generator())
    with OperatorRecorder():
        pretrainer.run_step(batch, LR)
    assert "_foreach_norm" in operators and not operators & {"_local_scalar_dense", "is_nonzero", "nonzero", "equal"}
