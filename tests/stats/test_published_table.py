"""The cross-group analyses, applied to the paper's Table 6 and checked against values recomputed from it."""

import pytest
from statsmodels.formula.api import ols

from backflow.stats import associations, cross_group
from backflow.stats.groups import summarise
from backflow.stats.intervals import compute_q_values
from backflow.stats.published import join_published, load_published_groups
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group

TABLE = cross_group.add_design(*load_published_groups())


def test_interval_counts():
    assert cross_group.count_intervals(TABLE).to_numpy().tolist() == [["none", 25, 12, 3], ["reset", 12, 25, 3]]


def test_sign_flips():
    flips = cross_group.find_sign_flips(TABLE)
    assert (len(flips), flips["flips"].sum(), flips["both_significant"].sum()) == (50, 14, 44)


def test_regime_means():
    means = cross_group.average_regimes(TABLE).pivot(index="regime_label", columns="break", values="mean")
    expected = {
        "standard": [0.012731, -0.007294],
        "orthogonal": [0.010320, -0.020648],
        "resonant_strong": [0.007344, -0.031003],
        "resonant_mid": [-0.017712, -0.044848],
        "negative": [0.000597, 0.000516],
    }
    for regime, values in expected.items():
        assert list(means.loc[regime]) == pytest.approx(values, abs=6e-7)


def test_control_summary():
    controls = cross_group.summarise_controls(TABLE)
    assert controls.round(6).to_numpy().tolist() == [["none", 0.000597, 0, 10], ["reset", 0.000516, 0, 10]]


def test_dose_response():
    paper, blocked = associations.map_cohorts(TABLE, associations.fit_dose_response).to_dict("records")
    assert paper["n"] == 30
    estimates = [round(paper[name], 6) for name in ("beta", "beta_se", "gamma", "gamma_se")]
    assert estimates == [-0.027281, 0.018405, 0.160657, 0.123470]
    p_values = [round(paper[name], 3) for name in ("beta_normal_p", "gamma_normal_p", "beta_p", "gamma_p")]
    assert p_values == [0.138, 0.193, 0.150, 0.204]
    assert (round(paper["r_squared"], 4), round(paper["collinearity"], 2)) == (0.0772, 0.94)
    assert blocked["beta"] == pytest.approx(paper["beta"])  # the design is balanced
    points = associations.select_dose_points(TABLE[TABLE["break"] == "none"])
    expected = ols("mean ~ amplification + overlap + dataset * model", points).fit()
    assert blocked["beta_se"] == pytest.approx(expected.bse.amplification)
    assert blocked["gamma_p"] == pytest.approx(expected.pvalues.overlap)


def test_paired_comparison_of_resonant_regimes():
    (test,) = associations.map_cohorts(TABLE, associations.compare_resonant_regimes).to_dict("records")
    assert (test["pairs"], test["positive"], round(test["mean"], 7)) == (10, 10, 0.0250554)
    assert test["p"] == pytest.approx(8.14e-7, rel=1e-3)


def test_benjamini_hochberg():
    q = compute_q_values(TABLE, "p", ["metric"])
    assert (q <= 0.05).sum() == 94
    assert q == pytest.approx(TABLE["q"].to_numpy(), rel=0.01, abs=0)


@pytest.mark.parametrize(
    ("group", "differs"),
    [
        (make_job_group(), ""),
        (make_job_group(changes={"probe.size": 256}), "probe.size=256 (paper: 2000)"),
        (make_job_group(changes={"model.batchnorm": True, "probe.part": 64}), "model.batchnorm=true, probe.part=64"),
        (make_job_group(optimizer="adamw"), "optimizer=adamw (paper: sgd)"),
    ],
)
def test_join_published_lists_differing_settings(group, differs):
    summary = summarise(SyntheticGroup(group, metrics=("tv", "js")).make_rows())
    matched = join_published(summary, {group.id: group.settings})
    assert matched[["published_mean", "differs"]].to_numpy().tolist() == [[-0.008411, differs]]
