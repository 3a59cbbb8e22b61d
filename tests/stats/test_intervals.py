import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import DescrStatsW

from backflow.errors import BackflowError
from backflow.stats.groups import summarise
from backflow.stats.intervals import estimate_ratio
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group, make_library_group, measure_coverage


def summarise_single_group(rows, **options):
    (group,) = summarise(rows, **options).to_dict("records")
    return group


@pytest.mark.parametrize("draw", range(4))
def test_default_interval_matches_scipy_t_interval_over_seed_means(draw):
    # Sampling gives unequal repeat counts, in random order.
    rows = SyntheticGroup(delta=0.004, draw=draw).make_rows().sample(60, random_state=draw)
    expected = stats.ttest_1samp(rows.groupby("seed")["delta"].mean(), 0)
    group = summarise_single_group(rows)
    assert (group["n"], group["seeds"]) == (60, 5)
    assert (group["ci_low"], group["ci_high"]) == pytest.approx(tuple(expected.confidence_interval()))
    assert group["p"] == pytest.approx(expected.pvalue)
    assert group["mean"] == pytest.approx(group["d2"] - group["d1"])


def test_default_interval_covers_a_true_zero_and_the_pooled_one_does_not():
    coverage = measure_coverage(repeats=16)
    assert 0.93 <= coverage["default"] <= 0.97
    assert coverage["pooled"] < 0.75


def test_pooled_columns_match_reference_implementations():
    rows = SyntheticGroup(delta=0.0005, between=0, within=0.005, repeats=128).make_rows()
    group, expected = summarise_single_group(rows), stats.ttest_1samp(rows["delta"], 0)
    assert group["pooled_p"] == pytest.approx(expected.pvalue)
    assert group["pooled_tost_p"] == pytest.approx(DescrStatsW(rows["delta"]).ttost_mean(-1e-3, 1e-3)[0])
    bounds = group["pooled_ci_low"], group["pooled_ci_high"]
    assert bounds == pytest.approx(tuple(expected.confidence_interval()), abs=0.2 * stats.sem(rows["delta"]))
    assert summarise_single_group(rows.sample(frac=1, random_state=0))["pooled_ci_low"] == group["pooled_ci_low"]


def test_seeds_on_one_checkpoint_count_as_one():
    rows = SyntheticGroup().make_rows().assign(start_hash="shared")
    group = summarise_single_group(rows)
    assert group["seeds"] == 1
    assert group["p"] == pytest.approx(stats.ttest_1samp(rows["delta"], 0).pvalue)


def test_one_measurement_saved_under_two_runs_counts_once():
    rows = SyntheticGroup(make_library_group("net", 100), seeds=1, run="a").make_rows()
    duplicated = summarise_single_group(pd.concat([rows, rows.assign(run="b")]))
    assert (duplicated["n"], duplicated["seeds"], duplicated["p"]) == (16, 1, summarise_single_group(rows)["p"])


@pytest.mark.parametrize("seed", range(5))
def test_t_test_p_value_equals_alpha_at_fieller_bounds(seed):
    generator = np.random.default_rng(seed)
    denominator = generator.normal(1, 0.2, 5)
    numerator = 1.3 * denominator + generator.normal(0, 0.1, 5)
    ratio, low, high = estimate_ratio(numerator, denominator)
    assert low < ratio < high
    for bound in (low, high):
        assert stats.ttest_1samp(numerator - bound * denominator, 0).pvalue == pytest.approx(0.05)


def test_a_ratio_is_unbounded_when_its_denominator_may_be_zero():
    assert estimate_ratio(np.array([1.0, 2.0]), np.array([0.1, 1.0]))[1:] == (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("parameters", "verdict"),
    [
        ({"delta": 0.03}, "amplifies"),
        ({"delta": -0.03}, "attenuates"),
        ({"delta": 0, "between": 0.03}, "inconclusive"),
        ({"delta": 0.001, "between": 1e-5, "within": 1e-5}, "negligible"),  # significant, but 0.3% of D1
        ({"delta": 2e-6, "d1": 1e-6, "between": 1e-8, "within": 1e-8}, "amplifies"),  # small, but D2/D1 = 3
        ({"delta": 0, "d1": 0, "between": 0, "within": 0}, "negligible"),
        ({"seeds": 1, "repeats": 1}, "inconclusive"),
    ],
)
def test_verdicts(parameters, verdict):
    assert summarise_single_group(SyntheticGroup(**parameters).make_rows())["verdict"] == verdict


def test_margin_is_configurable_and_validated():
    rows = SyntheticGroup(delta=0.03).make_rows()
    assert summarise_single_group(rows, margin=0.2)["verdict"] == "negligible"
    with pytest.raises(BackflowError, match="margin=0"):
        summarise(rows, margin=0)


def test_one_degenerate_seed_gives_degenerate_verdict():
    rows = SyntheticGroup(delta=0.03).make_rows()
    rows.loc[rows["seed"] == 2, "base_quality"] = "degenerate"
    rows.loc[rows["seed"] > 2, "base_quality"] = "chance"
    group = summarise_single_group(rows)
    assert (group["verdict"], group["degenerate_seeds"], group["chance_seeds"]) == ("degenerate", 1, 2)


def test_retried_failed_and_undefined_repeats_are_counted_and_excluded():
    rows = SyntheticGroup().make_rows()
    rows.loc[:2, ["status", "delta"]] = "retried", 9.0
    rows.loc[3, ["status", "delta"]] = "failed", np.nan
    rows.loc[4, "delta"] = np.inf
    group = summarise_single_group(rows)
    assert (group["n"], group["retried"], group["failed"]) == (75, 3, 2)
    assert group["mean"] == summarise_single_group(rows[5:])["mean"]
    without_valid_rows = summarise_single_group(rows[:5])
    assert (without_valid_rows["n"], without_valid_rows["verdict"]) == (0, "inconclusive")


def test_false_discovery_control_stays_within_an_experiment_and_metric():
    def make_experiment_rows(name, models):
        groups = [make_job_group(experiment=name, model=model) for model in models]
        return pd.concat(SyntheticGroup(group, delta=0.005, metrics=("tv", "js")).make_rows() for group in groups)

    paper = make_experiment_rows("paper", "abcdef")
    paper_only = summarise(paper).query("metric == 'tv'")
    assert list(paper_only["q"]) == pytest.approx(list(multipletests(paper_only["p"], method="fdr_bh")[1]))
    combined = summarise(pd.concat([paper, make_experiment_rows("ablation", "xyz")]))
    assert list(combined.query("metric == 'tv' and experiment == 'paper'")["q"]) == list(paper_only["q"])


def test_variance_fraction_between_seeds():
    rows = SyntheticGroup(between=0.01, within=0.02, seeds=600).make_rows()
    assert summarise_single_group(rows)["seed_share"] == pytest.approx(0.2, abs=0.03)
    rows = SyntheticGroup(between=0.02).make_rows()
    f_statistic = stats.f_oneway(*(seed["delta"] for _, seed in rows.groupby("seed"))).statistic
    assert summarise_single_group(rows)["seed_share"] == pytest.approx((f_statistic - 1) / (f_statistic + 16 - 1))
