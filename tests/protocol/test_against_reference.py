"""Whole jobs in float64, against the plain loop and against values known in closed form."""

import copy

import pytest
import torch
from torch import nn

import backflow
from backflow.jobs.job import deserialize_job
from backflow.protocol.rng import derive_seed, make_generator
from backflow.store.dataset_cache import read_images
from backflow.store.sweeps import read_sweep, read_sweep_times
from backflow.vision.sampler import ImageDataset, PhaseSampler
from benchmarks import reference

ALL_BREAKS = "break=[none,reset,mean,swap]"
BRIEFLY_TRAINED = ["stage.epochs=1", "stage.batch_size=32", "stage.lr=0.01"]  # a ViT's head starts at zero
SHALLOW_VIT = "model._target_=tests.protocol.test_against_reference.build_shallow_vit"
EVERY_BACKBONE = [
    *(
        pytest.param([f"model={name}", "stage=init"], id=name)
        for name in ("mlp", "smallcnn", "mobilenetv2", "vgg11", "resnet18")
    ),
    pytest.param(["model=vit_b16", SHALLOW_VIT, *BRIEFLY_TRAINED], id="shallow_vit"),
    pytest.param(["model=vit_b16", *BRIEFLY_TRAINED], id="vit_b16", marks=pytest.mark.slow),
]
TINY = ["regime.k=2", "dtype=float64", "batch_size=2", "probe.size=2"]


def build_shallow_vit(classes):
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 16, 2, 4, 64, 128, dropout=0.1, num_classes=classes)


def compute_reference_rows(output_directory, repeat):
    """{(break, metric): (D1, D2)} from the plain loop, on the job's base checkpoint and batches."""
    job = deserialize_job(read_sweep(output_directory, *read_sweep_times(output_directory)).jobs[0], output_directory)
    config, regime, seed = job.common, job.common.regime, job.common.seeds[0]
    model = config.model.resolve()(job.data.classes).to(config.device, torch.float64)
    model.load_state_dict(
        {name: torch.from_numpy(value) for name, value in job.get_pretrain_job(seed).checkpoint.read()[0].items()}
    )
    images = ImageDataset(read_images(output_directory, job.data), torch.device(config.device), channels_last=False)
    draw = PhaseSampler(images, regime, config.augment, config.batch_size, torch.float64)
    options = {
        "build_optimizers": lambda branch: [
            torch.optim.SGD(branch.parameters(), regime.lr, regime.momentum, weight_decay=1e-4)
        ],
        "phases": draw(make_generator(seed, repeat, "draw")),
        "probe": [images.get_probe(config.probe.size, torch.float64)],
        "seeds": [[derive_seed(seed, repeat, phase, step) for step in range(regime.k)] for phase in "ab"],
        "clip": config.clip,
        "batchnorm": config.batchnorm,
    }
    return {
        (name, metric): distances
        for name in config.breaks
        for metric, distances in reference.run_break(model, break_name=name, **options).items()
    }


def assert_equals_reference(result, repeat):
    rows = result.rows.query("repeat == @repeat").set_index(["break", "metric"])
    expected = compute_reference_rows(result.out, repeat)
    assert set(rows.index) == set(expected)
    for key, (d1, d2) in expected.items():
        assert rows.loc[key, ["d1", "d2", "delta"]].tolist() == pytest.approx([d1, d2, d2 - d1], abs=1e-9, rel=0)
    # The comparison is sensitive only if the breaks differ by much more than the tolerance.
    assert rows.xs("tv", level="metric").d2.sort_values().diff().min() > 1e-7


@pytest.mark.parametrize("backbone", EVERY_BACKBONE)
def test_rows_match_reference(run_job, backbone):
    assert_equals_reference(run_job(*backbone, *TINY, "regime=resonant_strong", "repeats=1", ALL_BREAKS), repeat=0)


@pytest.mark.parametrize("option", ["batchnorm=batch", "clip=null", "tuned=false", "channels_last=false"])
def test_second_repeat_matches_reference_under_option(run_job, option):
    model = ["model=smallcnn", "model.batchnorm=true"]
    assert_equals_reference(run_job(*model, "stage=init", *TINY, ALL_BREAKS, option), repeat=1)


@pytest.mark.parametrize("backbone", EVERY_BACKBONE)
def test_negative_control_is_exactly_zero(run_job, backbone):
    rows = run_job(*backbone, "regime=negative", "batch_size=16", "repeats=1").rows
    assert len(rows) == 9
    assert not rows[["d1", "d2", "delta"]].to_numpy().any()


def test_breaks_agree_without_momentum(run_job):
    rows = run_job("model=mobilenetv2", "stage=init", "regime.momentum=0", ALL_BREAKS, "repeats=1").rows
    assert (rows.groupby("metric")[["d1", "d2"]].nunique() == 1).all(axis=None)
    assert (rows.delta != 0).all()


def test_small_steps_amplify_by_momentum_factor():
    torch.manual_seed(0)
    k, momentum = 6, 0.99
    model = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3)).double()
    phases = [[(torch.randn(8, 5).double(), torch.randint(3, (8,)))] * k for _ in range(3)]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-8, momentum=momentum)
    rows = backflow.measure(model, optimizer, lambda _: copy.copy(phases), torch.randn(40, 5).double(), repeats=1).rows
    ratios = rows[rows.metric == "tv"].set_index("break").eval("d2 / d1").to_dict()
    velocities = [(1 - momentum**t) / (1 - momentum) for t in range(1, k + 1)]
    factor = 1 + momentum * velocities[-1] ** 2 / sum(velocities)
    assert ratios["none"] == pytest.approx(2.64153, abs=1.5e-5)
    assert ratios == pytest.approx({"none": factor, "reset": 1, "mean": 1}, abs=1e-5)


class OneLogit(nn.Module):
    def __init__(self):
        super().__init__()
        self.logit = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        return torch.stack([0 * self.logit, self.logit]).expand(len(x), 2)


def test_memoryless_update_can_amplify():
    """A and A′ move the logit to 4 and 3, and B is one plain step on label 0."""

    def compute_loss(model, gradient):
        return -gradient[0] * model.logit if gradient.any() else -model(gradient)[0].log_softmax(0)[0]

    model = OneLogit()
    phases = tuple([torch.tensor([gradient], dtype=torch.float64)] for gradient in (4, 3, 0))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    options = {"loss": compute_loss, "outputs": "logits", "repeats": 1}
    rows = backflow.measure(model, optimizer, lambda _: phases, torch.zeros(1, 1), **options).rows
    assert rows.loc[rows.metric == "tv", ["d1", "d2"]].round(3).to_numpy().tolist() == [[0.029, 0.068]] * 3
