"""Repeats that contain the same observation count once."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import backflow
from backflow.stats.groups import summarise
from backflow.stats.intervals import add_verdicts, estimate_series
from backflow.stats.paired import estimate_break_effects
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group

INPUTS, TARGETS = torch.randn(96, 6, generator=torch.Generator().manual_seed(0)), torch.arange(96) % 3


def select_batch(indices):
    return INPUTS[indices], TARGETS[indices]


def draw_fixed(generator):
    return [[select_batch(torch.arange(16) + start)] * 2 for start in (0, 16, 32)]


def draw_reordered(generator):
    return [[select_batch(torch.randperm(16, generator=generator) + start)] * 2 for start in (0, 16, 32)]


def measure_with(draw, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return backflow.measure(model, optimizer, draw, INPUTS[64:], **{"repeats": 6, "horizon": 4} | options)


def make_identical_rows(break_name="none", delta=0.02, seeds=1):
    """Return rows whose repeats differ only by rounding, and whose checkpoints differ."""
    rows = SyntheticGroup(make_job_group(break_name), delta, within=0, seeds=seeds).make_rows()
    d1, d2 = (value * np.random.default_rng(0).normal(1, 1e-6, len(rows)) for value in (0.3, 0.3 + rows["delta"]))
    return rows.assign(d1=d1, d2=d2, delta=d2 - d1)


@pytest.mark.parametrize("draw", [draw_fixed, draw_reordered])
def test_identical_repeats_give_the_results_of_one_repeat(draw):
    result, single = measure_with(draw), measure_with(draw, repeats=1)
    assert (result.rows.query("metric == 'js'")["d1"].nunique() > 1) == (draw is draw_reordered)
    for name in ("effects", "curves", "half_lives"):
        pd.testing.assert_frame_equal(getattr(result, name), getattr(single, name))
    assert list(result.summary["mean"]) == list(single.summary["mean"])
    assert result.summary[["ci_low", "p", "ratio_ci_low"]].isna().all(axis=None)
    assert (set(result.summary["n"]), set(result.summary["verdict"])) == ({1}, {"inconclusive"})
    assert "Identical repeats count as one observation" in repr(result)


def test_fixed_draw_with_random_later_batches_has_intervals_after_the_first_point():
    result = measure_with(draw_fixed, fresh=lambda generator: select_batch(torch.randperm(64, generator=generator)[:8]))
    is_start = (result.curves["curve"] == "persistence") & (result.curves["h"] == 0)
    assert list(result.curves["n"]) == list(np.where(is_start, 1, 6))


def test_exact_control_stays_negligible():
    result = measure_with(lambda generator: [draw_fixed(generator)[0]] * 3)
    for frame in (result.summary, result.effects):
        assert frame[["n", "ci_low", "ci_high", "verdict"]].drop_duplicates().values.tolist() == [
            [6, 0, 0, "negligible"]
        ]


def test_each_checkpoint_with_identical_repeats_is_one_observation():
    rows = make_identical_rows(seeds=5)
    (group,) = summarise(rows).to_dict("records")
    expected = stats.ttest_1samp(rows.query("repeat == 0")["delta"], 0).pvalue
    assert (group["n"], group["identical"], group["seeds"]) == (5, 75, 5)
    assert (group["p"], group["pooled_p"]) == pytest.approx((expected, expected))


def test_checkpoints_that_differ_only_by_rounding_count_once():
    rows = SyntheticGroup(seeds=1, run="a").make_rows()
    copy = rows.assign(run="b", start_hash="z", d2=rows["d2"] + 1e-8, delta=rows["delta"] + 1e-8)
    (group,) = summarise(pd.concat([rows, copy])).to_dict("records")
    assert (group["n"], group["seeds"]) == (16, 1)
    assert group["p"] == pytest.approx(stats.ttest_1samp(rows["delta"], 0).pvalue)


def test_difference_from_a_random_break_uses_every_repeat():
    rows = pd.concat([make_identical_rows(), SyntheticGroup(make_job_group("noise"), seeds=1).make_rows()])
    assert estimate_break_effects(rows, summarise(rows))["n"].item() == 16


def test_equal_values_of_any_other_quantity_have_no_interval():
    values = pd.Series([0.25, 0.25 + 1e-9], pd.Index(["a", "b"], name="start_hash"))
    (estimate,) = add_verdicts(estimate_series({("gain",): values}, ["name"])).to_dict("records")
    assert (estimate["mean"], estimate["verdict"]) == (pytest.approx(0.25), "inconclusive")
    assert np.isnan([estimate["ci_low"], estimate["p"]]).all()
