"""The least-squares fit of a stochastic matrix, and its held-out residuals."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from scipy.special import softmax

from backflow.protocol.divergences import tv
from backflow.studies.channel import TOLERANCE, fit_channel
from backflow.studies.tomography import compute_residuals


def sample_predictions(rng, examples, classes, sharpness=2.0):
    return softmax(sharpness * rng.normal(size=(examples, classes)), axis=1)


def sample_stochastic(rng, classes):
    """Return a row-stochastic matrix with zeros, so that the constraints are active."""
    matrix = rng.random((classes, classes)) * (rng.random((classes, classes)) < 0.5) + np.eye(classes)
    return matrix / matrix.sum(1, keepdims=True)


@pytest.mark.parametrize(("classes", "sharpness"), [(2, 2.0), (10, 2.0), (10, 0.1), (100, 2.0)])
def test_fit_recovers_known_stochastic_matrix(classes, sharpness):
    rng = np.random.default_rng(0)
    before, expected = sample_predictions(rng, 1000, classes, sharpness), sample_stochastic(rng, classes)
    assert np.abs(fit_channel(before, before @ expected).matrix - expected).max() < 1e-9


def test_inexact_fit_matches_scipy():
    rng = np.random.default_rng(1)
    before = sample_predictions(rng, 200, 5)
    after = softmax(2 * np.log(before @ sample_stochastic(rng, 5)), axis=1)  # sharper than any matrix can make them
    # Equations with a large weight constrain each row's sum to 1.
    design = np.vstack([np.kron(before, np.eye(5)), 1e5 * np.kron(np.eye(5), np.ones(5))])
    best = nnls(design, np.concatenate([after.ravel(), np.full(5, 1e5)]))[0].reshape(5, 5)
    matrix, excess = fit_channel(before, after)
    actual_error, best_error = (np.square(before @ fit - after).sum() for fit in (matrix, best))
    assert (best == 0).any() and matrix.min() == 0 and np.allclose(matrix.sum(1), 1)
    assert excess <= TOLERANCE and 1 - best_error / actual_error <= excess + 1e-8
    assert np.abs(matrix - best).max() < 1e-3


def test_unpredicted_class_keeps_fit_stochastic():
    before = np.array([[1.0, 0, 0], [0, 1, 0]])
    matrix = fit_channel(before, before[::-1]).matrix
    assert np.allclose(matrix, [[0, 1, 0], [1, 0, 0], [0, 0, 1]])


def get_residuals(before, after):
    rows = compute_residuals([*map(torch.from_numpy, before)], [*map(torch.from_numpy, after)], tv)
    return {row["fit"]: row["residual"] for row in rows}


def test_residuals_distinguish_joint_from_history_dependent_channel():
    rng = np.random.default_rng(2)
    before, matrices = (
        [sample_predictions(rng, 100, 4) for _ in range(2)],
        [sample_stochastic(rng, 4) for _ in range(2)],
    )
    markov = get_residuals(before, [p @ matrices[0] for p in before])
    assert markov["joint"] < 1e-9 and markov["separate"] < 1e-9 and markov["identity"] > 0.05
    history_dependent = get_residuals(before, [p @ matrix for p, matrix in zip(before, matrices, strict=True)])
    assert history_dependent["separate"] < 1e-9 and history_dependent["joint"] > 0.05


def test_residuals_use_held_out_half():
    rng = np.random.default_rng(3)
    before, matrix = sample_predictions(rng, 100, 4), sample_stochastic(rng, 4)
    residuals = get_residuals([before], [np.vstack([before[:50] @ matrix, before[50:]])])
    assert residuals["identity"] == 0
    assert residuals["joint"] == pytest.approx(np.abs(before[50:] @ matrix - before[50:]).sum(1).mean() / 2)
