"""Each diagnostic in a case where its value is known."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from torch import nn

from backflow.engine.diagnostics import MAX_DEPTH, linear_cka, principal_coordinates, run_diagnostics
from backflow.engine.probe import Probe
from backflow.engine.state_guard import preserve_training_state
from backflow.engine.trainer import GradientStep
from backflow.engine.witness import Witness
from backflow.protocol.breaks import Break
from backflow.protocol.divergences import DIVERGENCES
from benchmarks import reference

BREAKS = ["none", "reset"]


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3)).double()


def make_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(8, 5, generator=generator).double(), torch.randint(3, (8,), generator=generator)


PROBE = make_batch(99)[0]


@contextmanager
def open_witness(phases, lr, loss):
    model = build_network()
    optimizers = [torch.optim.SGD(model.parameters(), lr, momentum=0.9)]
    with preserve_training_state(model, optimizers, GradientStep(model, optimizers, loss), "running") as trainer:
        breaks = {name: Break.from_name(name) for name in BREAKS}
        probe = Probe([PROBE], lambda model, x: model(x))
        yield Witness(trainer, trainer.start, lambda _: phases, make_batch, probe, breaks, DIVERGENCES, seed=0)


def compute_diagnostics(a, a_prime, b, lr=0.1, loss=reference.cross_entropy):
    """The values, indexed by break, diagnostic, label and k."""
    with open_witness([[item] * MAX_DEPTH for item in (a, a_prime, b)], lr, loss) as witness:
        results = run_diagnostics(witness, 3, BREAKS, lambda: None)
    frames = {name: pd.DataFrame(rows).set_index(["diagnostic", "label", "k"]).value for name, rows in results.items()}
    return pd.concat(frames).sort_index()


def test_equal_instruments_commute():
    values = compute_diagnostics(make_batch(0), make_batch(1), make_batch(0))
    assert values[:, "noncommutation"].tolist() == [0] * 2 * MAX_DEPTH


@pytest.mark.parametrize("break_name", BREAKS)
def test_noncommutation_equals_two_plain_runs(break_name):
    def train_in_order(first, second, k):
        model, optimizers = build_network(), None
        for phase in (first, second):
            if optimizers is None or break_name == "reset":
                optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)]
            reference.train_model(model, optimizers, [phase] * k, range(k), reference.cross_entropy, None, "running")
        return reference.predict_proba(model, [PROBE])

    a, b = make_batch(0), make_batch(2)
    expected = [
        reference.compute_distances(train_in_order(a, b, k), train_in_order(b, a, k))["tv"]
        for k in range(1, MAX_DEPTH + 1)
    ]
    assert compute_diagnostics(a, make_batch(1), b)[break_name, "noncommutation"].tolist() == pytest.approx(
        expected, rel=1e-9
    )


def test_alignment_equals_cosine_of_constant_gradients():
    def compute_linear_loss(model, direction):
        return model[2].bias @ torch.tensor(direction, dtype=torch.float64)

    values = compute_diagnostics([1, 0, 0], [0, -2, 0], [3, 4, 0], loss=compute_linear_loss)
    assert values["none", "alignment"].tolist() == pytest.approx([0.6, -0.8])


def test_equal_branches_have_equal_features_and_coordinates():
    values = compute_diagnostics(make_batch(0), make_batch(0), make_batch(1))["none"]
    assert values["cka"].tolist() == pytest.approx([1, 1])
    assert values["pca", "ab"].tolist() == pytest.approx(values["pca", "a_prime_b"].tolist())
    assert values["pca", "ab", 1] > values["pca", "a", 1]


def test_cka_uses_input_of_last_layer():
    def compute_features(phase):
        model = build_network()
        optimizers = [torch.optim.SGD(model.parameters(), 1.0, momentum=0.9)]
        reference.train_model(model, optimizers, [phase] * 3, range(3), reference.cross_entropy, None, "running")
        return model[:2](PROBE).detach()

    expected = linear_cka(compute_features(make_batch(0)), compute_features(make_batch(1)))
    assert expected < 0.99
    assert compute_diagnostics(make_batch(0), make_batch(1), make_batch(2), lr=1.0)[
        "none", "cka", "before", 0
    ] == pytest.approx(expected)


def test_cka_equals_gram_cosine_and_is_rotation_invariant():
    torch.manual_seed(0)
    x, y = torch.randn(30, 6).double(), torch.randn(30, 4).double()
    centring = torch.eye(30).double() - 1 / 30
    grams = [(centring @ features @ features.T @ centring).flatten() for features in (x, y)]
    assert linear_cka(x, y) == pytest.approx(float(torch.cosine_similarity(*grams, dim=0)))
    rotation = torch.linalg.qr(torch.randn(6, 6).double()).Q
    assert linear_cka(3 * x @ rotation + 1, y) == pytest.approx(linear_cka(x, y))


def test_principal_coordinates_match_scikit_learn():
    torch.manual_seed(0)
    predictions = torch.randn(4, 25, 3).double().softmax(-1)
    expected = PCA(2).fit_transform(predictions.flatten(1).numpy()) / 5
    np.testing.assert_allclose(principal_coordinates(list(predictions)).abs(), np.abs(expected), atol=1e-12)
