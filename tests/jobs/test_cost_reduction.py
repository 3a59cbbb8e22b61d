"""`probe.part`, `precision` and a dry run's estimate."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from backflow.engine.probe import Probe
from backflow.engine.trainer import GradientStep
from backflow.jobs.cost_estimate import estimate_diagnostics
from backflow.jobs.cost_model import UnitCosts
from backflow.protocol.horizon import Horizon
from backflow.stats.sample_size import Variances, optimise_sample_size
from benchmarks.precision import simulate_coverage

PRECISION_ARGUMENTS = [
    "stage=init",
    "break=[none,reset]",
    "metric=tv",
    "seeds=[3,4,5,6,7,8]",
    "repeats=6",
    "pilot.seeds=3",
]


def test_probe_subset_is_unbiased_and_has_separate_group(run_job):
    options = ["stage=init", "break=none", "metric=tv", "repeats=60", "regime.k=1", "probe.size=32"]
    run_job(*options)
    rows = run_job(*options, "probe.part=4").rows
    assert rows.group.nunique() == 2
    sampled = rows.variant.str.contains("probe.part=4")
    for column in ("d1", "d2"):
        errors = rows[sampled][column].to_numpy() / rows[~sampled][column].to_numpy() - 1
        assert stats.ttest_1samp(errors, 0).pvalue > 0.01
        assert errors.std() > 0.02  # each repeat samples its own subset


def test_full_size_subset_gives_probe_distances(run_job):
    run_job("stage=init")
    first, second = (rows.d2.tolist() for _, rows in run_job("stage=init", "probe.part=100").rows.groupby("setup"))
    assert sorted(first) == pytest.approx(sorted(second), rel=1e-4)


def test_pilot_fixes_sample_size_and_is_excluded_from_estimates(run_job, run_job_in, tmp_path):
    result = run_job(*PRECISION_ARGUMENTS, "precision=1")
    assert "the pilot sets seeds=3 and repeats=1." in result.stdout
    fixed_size = run_job_in(tmp_path / "fixed", *PRECISION_ARGUMENTS[:3], "seeds=[3,4,5]", "repeats=1")
    pd.testing.assert_frame_equal(result.rows, fixed_size.rows)
    assert pd.read_parquet(result.out / "pilots").groupby("seed").repeat.nunique().tolist() == [4, 4, 4]
    assert "already done" in run_job(*PRECISION_ARGUMENTS, "precision=1").stdout


def test_unreachable_precision_uses_upper_limits_and_warns(run_job):
    result = run_job(*PRECISION_ARGUMENTS, "precision=1e-12")
    assert "list more seeds" in result.stdout
    assert result.rows.groupby("seed").repeat.nunique().to_dict() == dict.fromkeys(range(3, 9), 6)


def test_fast_experiment_uses_minimum_seeds_for_control(run_job):
    rows = run_job("experiment=fast", "regime=negative", "stage=init", "seeds=[0,1,2,3]", "pilot.seeds=2").rows
    assert rows.seed.unique().tolist() == [0, 1, 2]
    assert "probe.part=256" in rows.variant[0]


@pytest.mark.parametrize("seeds", ["[0,1]", "[0,1,1000000]"])
def test_precision_rejects_invalid_seeds(run_job, seeds):
    assert (
        "requires at least 3 seeds, each below 1000000"
        in run_job("precision=0.01", f"seeds={seeds}", check=False).stderr
    )


def test_sample_size_is_cheapest_that_meets_target_in_every_group():
    groups = [Variances(0.01**2, 0.01**2), Variances(0.004**2, 0.04**2)]

    def compute_width(seeds, repeats):
        return max(stats.t.ppf(0.975, seeds - 1) * np.sqrt((b + w / repeats) / seeds) for b, w in groups)

    allowed = [
        (seeds, repeats) for seeds in range(3, 21) for repeats in range(1, 31) if compute_width(seeds, repeats) <= 0.01
    ]
    best = min(allowed, key=lambda design: design[0] * (7.5 + design[1]))
    assert optimise_sample_size(groups, 0.01, 20, 30, base_cost=7.5) == pytest.approx((*best, compute_width(*best)))


def test_empty_pilot_selects_upper_limits():
    unknown = Variances.from_pilot(pd.Series([], dtype=float), pd.Series([], dtype=int))
    assert optimise_sample_size([unknown], 0.01, 8, 16, base_cost=1)[:2] == (8, 16)


def test_interval_keeps_coverage_and_mean_is_unbiased():
    simulation = simulate_coverage(between=0.01, within=0.02, cases=1000)
    assert 0.93 <= simulation["coverage"] <= 0.97
    assert abs(simulation["bias"]) < 3 * simulation["bias_error"]
    assert 0.7 < simulation["median_width_over_target"] < 1.2


def test_dry_run_prints_estimate_and_writes_no_results(run_job):
    result = run_job("dry_run=true")
    assert "Estimate for this machine" in result.stdout
    assert not [name for name in ("shards", "checkpoints") if (result.out / name).exists()]


@pytest.mark.parametrize("horizon", [0, 3, 16])
def test_estimate_matches_operation_counts(run_job, monkeypatch, horizon):
    counts = {"__call__": 0, "compute_distances": 0}
    for owner, name in ((GradientStep, "__call__"), (Probe, "compute_distances")):

        def count_calls(*arguments, name=name, original=getattr(owner, name)):  # noqa: B008
            counts[name] += 1
            return original(*arguments)

        monkeypatch.setattr(owner, name, count_calls)
    run_job("stage=init", "repeats=1", f"horizon={horizon}", "diagnostics=true")

    def estimate_cost(step, prediction):
        costs = UnitCosts(step, 0, prediction, 0)
        return costs.estimate_repeat(3, 1, 3, Horizon(horizon)) + estimate_diagnostics(costs, 3, 1, 3)

    assert estimate_cost(1, 0) == pytest.approx(counts["__call__"], rel=0.03)
    assert estimate_cost(0, 1) == pytest.approx(
        2 * counts["compute_distances"] + 8, rel=0.1
    )  # the diagnostics observe 8 states
