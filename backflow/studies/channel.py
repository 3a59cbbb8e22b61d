"""The stochastic matrix that best maps one set of predictions to another (paper, Definition 1)."""

from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-3  # the relative amount by which a fit's squared error may exceed the minimum
ZERO_ERROR = 1e-14  # a mean squared error that is treated as zero
MAX_STEPS = 50_000


class Channel(NamedTuple):
    matrix: np.ndarray
    excess: float  # a bound on the share of its squared error that a better matrix could remove


def fit_channel(before: np.ndarray, after: np.ndarray) -> Channel:
    """Return the row-stochastic Λ that minimises ‖before·Λ − after‖², for (examples, classes) probabilities.

    The problem is convex. It is solved by projected gradient descent with Nesterov's momentum and restarts, from the
    identity, until the Frank–Wolfe gap bounds the relative excess error by TOLERANCE.

    >>> fit_channel(np.eye(2), np.array([[0.75, 0.25], [0.5, 0.5]])).matrix.round(6).tolist()
    [[0.75, 0.25], [0.5, 0.5]]
    """
    count, classes = before.shape
    if not (np.isfinite(before).all() and np.isfinite(after).all()):
        return Channel(np.full((classes, classes), np.nan), np.nan)
    gram, cross = before.T @ before / count, before.T @ after / count
    # One step size per row, so that rare classes converge too. diag(row sums) − gram is positive semidefinite.
    rates = 1 / np.maximum(gram.sum(1, keepdims=True), ZERO_ERROR)
    matrix = lookahead = np.eye(classes)
    since_restart = 0
    for step in range(1, MAX_STEPS + 1):
        previous, matrix = matrix, project_to_simplex(lookahead - rates * (gram @ lookahead - cross))
        since_restart = 0 if np.vdot((lookahead - matrix) / rates, matrix - previous) > 0 else since_restart + 1
        lookahead = matrix + since_restart / (since_restart + 3) * (matrix - previous)
        if step % 50 == 0:
            gradient = 2 * (gram @ matrix - cross)
            gap = np.vdot(gradient, matrix) - gradient.min(1).sum()
            excess = gap / (np.square(before @ matrix - after).sum() / count + ZERO_ERROR / TOLERANCE)
            if excess <= TOLERANCE:
                break
    return Channel(matrix, float(np.clip(excess, 0, 1)))


def project_to_simplex(rows: np.ndarray) -> np.ndarray:
    """Return the probability vector that is nearest to each row.

    >>> project_to_simplex(np.array([[1.0, 0.5, -1.0]])).tolist()
    [[0.75, 0.25, 0.0]]
    """
    shifts = (np.sort(rows)[:, ::-1].cumsum(1) - 1) / np.arange(1, rows.shape[1] + 1)
    return np.maximum(rows - shifts.max(1, keepdims=True), 0)
