"""The predictors and probes against the formulas of docs/kernel.md, on dense kernels."""

import itertools

import numpy as np
import pytest
import torch

from backflow import BackflowError
from backflow.kernel import experiment
from backflow.kernel.config import KernelSetting
from backflow.kernel.experiment import run_seed
from backflow.kernel.predictors import EARLY_PREDICTORS, Window
from backflow.kernel.training import Perceptron, compute_loss, sample_normal, train_network

N, S, T, LR = 10, 8, 20, 0.02
SETTING = KernelSetting(depth=2, width=12, horizon=T, window=S)
X, Y = sample_normal((N, 5), 0, "x"), sample_normal((N, 3), 0, "y")
NET = Perceptron.from_seed(X, width=12, depth=2, output_count=3, seed=0)
NETS = {"bp": NET.drop_feedback(), "fa": NET}


@pytest.fixture(scope="module")
def results():
    return run_seed(SETTING, X, Y, LR, seed=0)


@pytest.fixture(scope="module", params=NETS)
def history(request):
    """The rule's name, its snapshots, and their kernels and residuals in NumPy."""
    run = list(itertools.islice(train_network(NETS[request.param], Y, LR), T + 1))
    kernels, residuals = (
        [state.kernel.to_dense().numpy() for state in run],
        [state.residual.numpy().ravel() for state in run],
    )
    return request.param, run, kernels, residuals


def test_predictions_match_dense_recursions(results, history):
    rule, _, K, r = history

    def run_recursion(first_step, get_kernel):
        residual = r[first_step]
        for t in range(first_step, T):
            residual = (np.eye(len(residual)) - LR * get_kernel(t) / N) @ residual
        return residual

    path_residual, length, window_length = r[S], 0, sum(np.sqrt(abs(r[t] @ K[t] @ r[t])) for t in range(S // 2, S))
    for _ in range(S, T):
        kernel = K[S] + length / window_length * (K[S] - K[S // 2])
        path_residual, length = (
            path_residual - LR / N * kernel @ path_residual,
            length + np.sqrt(abs(path_residual @ kernel @ path_residual)),
        )
    expected = {
        "fixed": run_recursion(0, lambda t: K[0]),
        "retangent": run_recursion(S, lambda t: K[S]),
        "linear": run_recursion(0, lambda t: K[0] + t / S * (K[S] - K[0])),
        "path": path_residual,
        "measured": run_recursion(0, lambda t: K[t]),
        "empirical": r[T],
    }
    rows = results[0].set_index("predictor")
    for name, residual in expected.items():
        assert rows.loc[name, f"loss_{rule}"] == pytest.approx(residual @ residual / (2 * N), rel=1e-12), name
    assert rows["gap"].equals(rows["loss_fa"] - rows["loss_bp"]) and not rows["diverged"].any()


def test_curvature_matches_numpy_parabola_through_weights(results, history):
    rule, run, _, _ = history
    weights = np.array(
        [torch.cat([weight.flatten() for weight in state.net.weights]).numpy() for state in run[: S + 1]]
    )
    lengths = np.r_[0, np.linalg.norm(np.diff(weights, axis=0), axis=1).cumsum()]
    parabola = np.polynomial.polynomial.polyfit(lengths[[4, 6, 8]], weights[[4, 6, 8]], 2)
    residual, length = run[S].residual, lengths[S]
    for _ in range(S, T):
        flat = torch.tensor(np.polynomial.polynomial.polyval(length, parabola))
        parts = zip(flat.split([weight.numel() for weight in NET.weights]), NET.weights, strict=True)
        kernel = Perceptron([part.view_as(weight) for part, weight in parts], NETS[rule].feedback, X).linearise()[1]
        length += LR / N * float(torch.cat([part.flatten() for part in kernel.vjp(residual)]).norm())
        residual = residual - LR / N * (kernel @ residual)
    assert results[0].set_index("predictor").loc["curvature", f"loss_{rule}"] == pytest.approx(
        compute_loss(residual), rel=1e-9
    )


def test_predictions_use_no_training_after_window(results, history):
    rule, y = history[0], Y.clone()
    run = train_network(NETS[rule], y, LR)
    window = Window.from_snapshots(run, S, LR / N)
    assert next(run).step == S + 1  # the window consumed exactly s steps
    run.close()
    y.fill_(torch.nan)  # any further training would now give NaN
    predicted = {name: compute_loss(predict(window, T)) for name, predict in EARLY_PREDICTORS.items()}
    assert predicted == results[0].set_index("predictor")[f"loss_{rule}"][list(EARLY_PREDICTORS)].to_dict()


def test_probes_match_formulas(results, history):
    rule, _, K, r = history
    probes = results[1][results[1]["rule"] == rule]
    assert list(probes["step"]) == list(range(0, T + 1, 2))
    for row in probes.itertuples():
        t, drift = row.step, K[S] - K[0]
        assert row.alpha == pytest.approx(np.sum((K[t] - K[0]) * drift) / np.sum(drift**2))
        assert row.gain == pytest.approx(r[t] @ K[t] @ r[t] / (r[t] @ r[t]))
        assert row.linear_gain == pytest.approx(r[t] @ (K[0] + t / S * drift) @ r[t] / (r[t] @ r[t]))


def test_large_kernel_is_probed_on_first_rows_with_same_gaps(results, history, monkeypatch):
    rule, _, K, _ = history
    monkeypatch.setattr(experiment, "MAX_PROBE_ENTRIES", 4 * 3 * N * 3)
    gaps, probes = run_seed(SETTING, X, Y, LR, seed=0)
    assert gaps.equals(results[0])
    final_drift, drift = (K[T] - K[0])[:12], (K[S] - K[0])[:12]
    assert probes.set_index(["rule", "step"])["alpha"][rule, T] == pytest.approx(
        np.sum(final_drift * drift) / np.sum(drift**2)
    )


@pytest.mark.parametrize("window", [2, 3, 5, T - 1])
def test_every_valid_window_predicts_gap(window):
    gaps, _ = run_seed(SETTING.model_copy(update={"window": window}), X, Y, 1e-6, seed=0)
    assert gaps["gap"].to_numpy() == pytest.approx(gaps["gap"].iloc[-1], rel=0.01)


def test_zero_inputs_give_zero_gap():
    gaps, probes = run_seed(SETTING, torch.zeros_like(X), Y, LR, seed=0)
    assert (gaps["loss_bp"] == compute_loss(Y)).all() and (gaps["gap"] == 0).all()
    assert probes["alpha"].isna().all()


@pytest.mark.parametrize("lr", [1.0, 30.0, 1e300])
def test_divergence_is_reported_despite_dead_units(lr):
    with pytest.raises(BackflowError, match=r"Training diverges at lr=.* seed 0 under backpropagation.* Lower lr"):
        run_seed(SETTING, X, Y, lr, seed=0)


def test_initialisation_has_documented_variances():
    net = Perceptron.from_seed(sample_normal((2, 100), 0), width=400, depth=2, output_count=50, seed=0)
    variances = [float(matrix.var()) for matrix in (*net.weights, *net.feedback)]
    assert variances == pytest.approx([2 / 100, 2 / 400, 1 / 400, 2 / 400, 2 / 400], rel=0.04)
    assert abs(float(torch.corrcoef(torch.stack([net.weights[1], net.feedback[0]]).flatten(1))[0, 1])) < 0.01
