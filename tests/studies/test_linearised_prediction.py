"""The predictor on a smooth model in float64, against finite differences of real training."""

from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from torch import nn

from backflow.engine.eager import EagerEngine
from backflow.engine.probe import Probe
from backflow.engine.state_guard import preserve_training_state
from backflow.engine.trainer import GradientStep
from backflow.engine.witness import Witness
from backflow.protocol.breaks import Break
from backflow.protocol.divergences import tv
from backflow.protocol.engine import RepeatRequest
from backflow.studies.jvp import StateDifference, Tangent, propagate_tangents
from backflow.studies.linearised import predict_deltas
from backflow.vision.task import VisionTask

K, LR, MOMENTUM, DECAY = 4, 0.5, 0.9, 0.05
SCALES = (1e-1, 1e-2, 1e-3, 1e-4)


def sample_phases(generator):
    def sample_phase():
        x, y = torch.randn(16, 6, generator=generator).double(), torch.randint(3, (16,), generator=generator)
        return [(x, y)] * K

    return sample_phase(), sample_phase(), sample_phase()


@contextmanager
def open_smooth_witness(break_name="none", clip=0.1, batchnorm="running", attention=False, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Dropout(0.2), nn.Linear(12, 3)
        if attention:
            encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu", batch_first=True)
            layers = layers[0], nn.Unflatten(1, (3, 4)), encoder, nn.Flatten(), layers[-1]
        model, inputs = nn.Sequential(*layers).double(), torch.randn(64, 6).double()
    optimizer = torch.optim.SGD(model.parameters(), LR, **{"momentum": MOMENTUM, "weight_decay": DECAY} | options)
    with preserve_training_state(
        model, [optimizer], GradientStep(model, [optimizer], VisionTask.compute_loss, clip), batchnorm
    ) as trainer:
        probe = Probe([inputs], lambda net, x: net(x))
        yield Witness(
            trainer,
            trainer.start,
            sample_phases,
            None,
            probe,
            {break_name: Break.from_name(break_name)},
            {"tv": tv},
            seed=0,
        )


def compute_errors(**options):
    """Return |predicted Δ / measured Δ − 1|, by scale and predictor."""
    with open_smooth_witness(**options) as witness:
        rows = pd.DataFrame(predict_deltas(witness, 0, SCALES, tv))
    assert (rows.clipped_steps == (K if options.get("clip", 0.1) == 0.1 else 0)).all()
    return rows.assign(error=(rows.predicted / rows.delta - 1).abs()).set_index(["predictor", "scale"]).error


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": True},
        {"batchnorm": "batch"},
        {"attention": True},
        {"break_name": "reset"},
        {"break_name": "mean"},
        {"break_name": "swap"},
        {"momentum": 0},
        {"clip": None},
        {"clip": 100.0},
    ],
    ids=str,
)
def test_prediction_converges_as_scale_decreases(options):
    full = compute_errors(**options)["full"]
    assert full[1e-4] < 1e-3
    assert full[1e-4] < full[1e-2] / 30  # first order would give 100


def test_partial_predictions_do_not_converge():
    errors = compute_errors()
    assert errors["no momentum difference", 1e-4] > 0.05 and errors["no curvature", 1e-4] > 0.05


def test_momentum_difference_is_zero_after_reset():
    errors = compute_errors(break_name="reset")
    assert list(errors["no momentum difference"]) == list(errors["full"])


def test_delta_at_scale_one_matches_witness():
    with open_smooth_witness() as witness:
        (distances,) = EagerEngine(witness, []).measure_repeats([RepeatRequest(3, ["none"])])
        actual, expected = (
            predict_deltas(witness, 3, [1.0], tv)[0],
            {key.quantity: x["tv"] for key, x in distances.items()},
        )
    assert (actual["d1"], actual["d2"]) == pytest.approx((expected["d1"], expected["d2"]), rel=1e-10)


def test_tangent_without_curvature_follows_momentum_decay():
    with open_smooth_witness(weight_decay=0) as witness:
        trainer, (a, a_prime, b) = witness.trainer, witness.sample_phases(0)
        own, other = (trainer.advance(witness.start, steps) for steps in (a, a_prime))
        difference = StateDifference.from_snapshots(trainer, own, other)
        tangent = Tangent(difference, trainer.optimizers[0], curvature=False)
        propagate_tangents(trainer, own, b, [tangent])
    momentum_gain = LR * MOMENTUM * (1 - MOMENTUM**K) / (1 - MOMENTUM)
    for weight, change in difference.weights.items():
        torch.testing.assert_close(tangent.weights[weight], change - momentum_gain * difference.momenta[weight])
