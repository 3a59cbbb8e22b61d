"""A base whose training loss ends near chance is named, although its accuracy is better than chance."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from backflow.report.analysis import WitnessAnalysis
from backflow.report.conclusions import build_warnings
from backflow.store.arrays import read_arrays, read_metadata, write_arrays
from backflow.store.shards import CURVES, DIAGNOSTICS, SHARDS
from backflow.vision.quality import compute_relative_loss, evaluate_model
from backflow.vision.sampler import ImageDataset

SMALL_JOB = ("break=none", "metric=tv", "stage.batch_size=32")
UNDERFIT_JOB = (*SMALL_JOB, "stage.lr=0.002")
WARNING = "the base model of seed 0 is underfit: its training loss is near chance"


class CalibratedClassifier(nn.Module):
    """Gives the probability `accuracy` to the class that an image's first pixel encodes."""

    def __init__(self, images, accuracy):
        super().__init__()
        self.images, self.accuracy = images, accuracy

    def forward(self, inputs):
        predicted = ((inputs * self.images.std + self.images.mean)[:, 0, 0, 0] * 255).round().long()
        probabilities = torch.full((len(inputs), self.images.classes), (1 - self.accuracy) / (self.images.classes - 1))
        return probabilities.scatter(1, predicted[:, None], self.accuracy).log()


@pytest.mark.parametrize(
    ("class_count", "accuracy", "expected"),
    [(10, 0.15, "underfit"), (10, 0.16, "underfit"), (10, 0.4, "ok"), (10, 0.67, "ok"), (100, 0.18, "ok")],
)
def test_relative_loss_and_quality_of_calibrated_classifier(class_count, accuracy, expected):
    indices = np.arange(1000)
    labels = indices % class_count
    predicted = np.where(indices < round(1000 * accuracy), labels, (labels + 1) % class_count)
    pixels = np.broadcast_to(predicted[:, None, None, None], (1000, 32, 32, 3)).astype(np.uint8, order="C")
    arrays = {"train_x": pixels, "train_y": labels, "test_x": pixels, "test_y": labels}
    images = ImageDataset(arrays, torch.device("cpu"), channels_last=False)
    model = CalibratedClassifier(images, accuracy)
    loss = -accuracy * math.log(accuracy) - (1 - accuracy) * math.log((1 - accuracy) / (class_count - 1))
    assert compute_relative_loss(model, images) == pytest.approx(loss / math.log(class_count), rel=1e-5)
    assert evaluate_model(model, images, is_trained=True) == (accuracy, expected)
    assert evaluate_model(model, images, is_trained=False) == (accuracy, "ok")


def test_underfit_base_is_named_in_terminal_and_report(run_job):
    assert "Warning" not in run_job(*SMALL_JOB, "stage.lr=0.01").stdout
    result = run_job(*UNDERFIT_JOB)
    assert WARNING in result.stdout
    assert WARNING in run_job(*UNDERFIT_JOB, "experiment=linearised", "aggregate=false").stdout
    frames = (table.make_empty_frame() for table in (DIAGNOSTICS, CURVES))
    (warning,) = build_warnings(WitnessAnalysis(SHARDS.read_all(result.out), *frames, margin=0.01))
    assert warning == "An underfit base model, whose training loss is near chance: stage.lr=0.002 (none)."


def test_same_weights_are_not_underfit_as_user_checkpoint(run_job):
    (path,) = run_job(*UNDERFIT_JOB).out.glob("checkpoints/*")
    rows = run_job(*SMALL_JOB, f"stage.checkpoint={path}").rows
    assert dict(zip(rows.stage, rows.base_quality, strict=True)) == {"early": "underfit", "checkpoint": "ok"}


def test_checkpoint_from_before_the_loss_check_is_evaluated_when_loaded(run_job):
    (path,) = run_job(*UNDERFIT_JOB).out.glob("checkpoints/*")
    metadata = {key: read_metadata(path)[key] for key in ("hash", "accuracy", "label")}
    write_arrays(path, read_arrays(path), metadata | {"quality": "ok"})
    assert WARNING in run_job(*UNDERFIT_JOB, "regime=orthogonal", "dtype=float64").stdout
