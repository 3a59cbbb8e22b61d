import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from backflow.stats.curves import summarise_curves
from backflow.stats.half_lives import (
    DECAYS,
    NO_EFFECT,
    NOT_EXPONENTIAL,
    PERSISTS,
    SHORT_HORIZON,
    TOO_FEW,
    estimate_half_lives,
    find_half_life,
)
from backflow.store.shards import CURVES
from benchmarks.half_lives import measure_half_lives
from benchmarks.synthetic_shards import SyntheticGroup


def estimate_single_curve(rows):
    (curve,) = estimate_half_lives(rows).to_dict("records")
    return curve


def make_exact_curves(decay, effect=0.02):
    """Return geometric curves whose magnitude differs between the seeds."""
    rows = SyntheticGroup().make_curves(decay, effect, noise=0)
    return rows.assign(value=rows["value"] * (1 + rows["seed"] / 10))


@pytest.mark.parametrize("effect", [0.02, -0.02])
@pytest.mark.parametrize("decay", [0.3, 0.9, 0.95])
def test_a_geometric_curve_has_its_exact_half_life(decay, effect):
    curve = estimate_single_curve(make_exact_curves(decay, effect))
    assert curve["outcome"] == DECAYS
    assert [curve[name] for name in ("half_life", "ci_low", "ci_high")] == pytest.approx([math.log(0.5, decay)] * 3)


def test_half_life_interval_covers_true_value():
    curves = [SyntheticGroup(repeats=2, draw=draw).make_curves(0.9).assign(group=str(draw)) for draw in range(200)]
    half_lives = estimate_half_lives(pd.concat(curves)).query("outcome == @DECAYS")
    assert len(half_lives) > 180
    assert ((half_lives["ci_low"] <= 6.579) & (half_lives["ci_high"] >= 6.579)).mean() >= 0.92
    assert (half_lives["ci_high"] - half_lives["ci_low"]).median() < 5


@pytest.mark.parametrize(
    ("rows", "outcome"),
    [
        (SyntheticGroup().make_curves(decay=0.999), PERSISTS),
        (SyntheticGroup().make_curves(effect=0), NO_EFFECT),
        (SyntheticGroup().make_curves(noise=100), NO_EFFECT),
        (SyntheticGroup(seeds=1, repeats=1).make_curves(), TOO_FEW),
    ],
)
def test_half_life_is_not_finite_without_measurable_decay(rows, outcome):
    curve = estimate_single_curve(rows)
    assert (curve["outcome"], curve["horizon"]) == (outcome, 32)
    assert not math.isfinite(curve["half_life"])


@pytest.mark.parametrize(
    "shape",
    [
        lambda h: 0.95**h * np.cos(h / 3),  # oscillates
        lambda h: 0.6 * 0.5**h + 0.4 * 0.99**h,  # has two time scales
        lambda h: (1 + h / 2) * 0.85**h,  # grows before it decays
        lambda h: 1.05**h,
    ],
)
def test_a_curve_that_is_not_exponential_has_no_half_life(shape):
    rows = SyntheticGroup().make_curves(decay=1, noise=0.02)
    curve = estimate_single_curve(rows.assign(value=rows["value"] * shape(rows["h"])))
    assert curve["outcome"] == NOT_EXPONENTIAL
    assert np.isnan([curve["half_life"], curve["ci_low"], curve["ci_high"]]).all()


@pytest.mark.parametrize(
    ("horizon", "lag", "outcome"), [(8, 1, SHORT_HORIZON), (16, 9, SHORT_HORIZON), (16, 8, DECAYS)]
)
def test_horizon_must_cover_two_half_lives_and_two_lags(horizon, lag, outcome):
    rows = make_exact_curves(0.9).query("curve == 'memory' and h <= @horizon")
    assert estimate_single_curve(rows.assign(lag=lag))["outcome"] == outcome


@pytest.mark.parametrize(("lag", "outcome"), [(1, DECAYS), (8, NOT_EXPONENTIAL)])
def test_a_lag_of_many_half_lives_needs_a_closer_match(lag, outcome):
    rows = make_exact_curves(0.5).query("curve == 'memory'")
    rows = rows.assign(lag=lag, value=rows["value"] - 0.002 * (rows["h"] == 8))
    assert estimate_single_curve(rows)["outcome"] == outcome


def test_adamw_has_no_half_life_where_the_crossing_depends_on_lag():
    half_lives = measure_half_lives(partial(torch.optim.AdamW, lr=3e-3), seed=0, repeats=8)
    assert half_lives["crossing"].max() > 10 * half_lives["crossing"].min()
    assert half_lives["half_life"].isna().all()


def test_a_curve_that_crosses_zero_is_interpolated_linearly():
    assert find_half_life(np.array([0, 1, 3]), np.array([1, 0.75, -0.25])) == 1.5


def test_point_interval_is_over_checkpoints():
    rows = SyntheticGroup().make_curves()
    point = summarise_curves(rows).query("curve == 'persistence' and h == 4").iloc[0]
    means = rows.query("curve == 'persistence' and h == 4").groupby("seed")["value"].mean()
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    assert (point["ci_low"], point["ci_high"]) == pytest.approx(tuple(expected))


def test_no_rows_give_empty_frames():
    assert summarise_curves(CURVES.make_empty_frame()).empty
    assert estimate_half_lives(CURVES.make_empty_frame()).empty
