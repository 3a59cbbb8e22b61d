from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from backflow.stats import associations, cross_group
from backflow.stats.diagnostics import summarise_diagnostics
from backflow.stats.groups import summarise
from backflow.stats.labels import label_groups
from backflow.stats.published import load_published_groups
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group

PAPER = cross_group.add_design(*load_published_groups())


def make_rows_and_settings(*groups):
    rows = pd.concat([SyntheticGroup(group, repeats=2).make_rows() for group in groups], ignore_index=True)
    return rows, {group.id: group.settings for group in groups}


def make_design(*groups):
    rows, settings = make_rows_and_settings(*groups)
    return cross_group.add_design(summarise(rows), settings)


def get_labels(*groups):
    return list(label_groups(*make_rows_and_settings(*groups))["label"])


def test_labels_omit_shared_parts():
    overrides = {"batch_size": 64}
    assert get_labels(make_job_group(changes=overrides), make_job_group(changes=overrides, model="vgg11")) == [
        "smallcnn",
        "vgg11",
    ]
    assert get_labels(
        make_job_group(changes=overrides), make_job_group(changes=overrides | {"regime.momentum": 0})
    ) == ["smallcnn · standard", "smallcnn · standard · regime.momentum=0"]


def test_duplicate_labels_are_disambiguated_by_settings_then_ids():
    duplicates = make_job_group(), make_job_group(changes={"clip": 2}, variant="")
    assert sorted(get_labels(*duplicates)) == ["smallcnn · standard · clip=1", "smallcnn · standard · clip=2"]
    assert len(set(label_groups(make_rows_and_settings(*duplicates)[0])["label"])) == 2
    custom = make_job_group("custom")
    other = custom.model_copy(update={"break_settings": {"strength": 2}})
    assert label_groups(*make_rows_and_settings(custom, other))["break"].nunique() == 2


def test_an_ablation_is_never_averaged_with_its_parent():
    groups = make_design(
        make_job_group(), make_job_group(changes={"regime.momentum": 0}), make_job_group(changes={"clip": 2})
    )
    assert list(cross_group.average_regimes(groups)["setups"]) == [1, 1, 1]
    assert sorted(len(cohort) for _, cohort in associations.split_cohorts(groups)) == [1, 1, 2]


def test_control_is_detected_from_augmentation_settings():
    placebo = make_job_group(regime="negative", changes={"regime.aug_a": "weak"})
    assert list(make_design(make_job_group(regime="negative"), placebo)["control"]) == [True, False]


def test_dose_response_recovers_true_coefficients():
    cells = [{"regime.momentum": mu, "regime.overlap": rho} for mu in (0, 0.5, 0.9) for rho in (0, 1)]
    groups = make_design(*(make_job_group(changes=cell, model=model) for cell in cells for model in ("a", "b")))
    mu = groups["regime.momentum"]
    groups["mean"] = 0.01 * (1 - mu**3) / (1 - mu) - 0.02 * groups["regime.overlap"] + (groups["model"] == "a")
    fit = associations.map_cohorts(groups, associations.fit_dose_response).iloc[-1]
    assert list(fit[["beta", "gamma", "collinearity", "r_squared"]]) == pytest.approx([0.01, -0.02, 0, 1], abs=1e-9)


@pytest.mark.parametrize("analysis", [associations.fit_dose_response, associations.compare_resonant_regimes])
def test_single_model_raises_missing_data(analysis):
    with pytest.raises(cross_group.MissingData, match="found"):
        associations.map_cohorts(PAPER.query("dataset == 'cifar100' and model == 'vgg11'"), analysis)


def test_correlations_use_one_point_per_setup_and_exclude_controls():
    groups = PAPER.assign(alignment=np.random.default_rng(0).normal(PAPER["mean"], 0.1))
    correlate = partial(associations.correlate_diagnostic, diagnostic="alignment")
    result = associations.map_cohorts(groups, correlate).iloc[0]
    points = groups.loc[(groups["break"] == "none") & (groups["regime"] != "negative"), ["mean", "alignment"]]
    assert result["n"] == 40
    for method in ("pearson", "spearman"):
        assert result[method] == pytest.approx(points.corr(method).iloc[0, 1])


def test_four_monotone_points_are_not_significant():
    result = associations.correlate_diagnostic(pd.DataFrame({"mean": [1, 2, 4, 9], "x": [1, 2, 3, 4]}), "x").iloc[0]
    assert result["spearman_p"] == pytest.approx(2 / 24)


def test_metric_agreement_counts():
    bounds = {"+": (1, 2), "-": (-2, -1), "0": (-1, 1)}
    cases = ["++", "+0", "0-", "00", "+-", "+"]
    records = [
        (case, metric, *bounds[sign]) for case in cases for metric, sign in zip(["tv", "js"], case, strict=False)
    ]
    signs = cross_group.get_interval_signs(pd.DataFrame(records, columns=["group", "metric", "ci_low", "ci_high"]))
    assert cross_group.count_agreement(signs).to_dict() == {
        "every metric measured": 5,
        "tv significant": 3,
        "js significant": 3,
        "tv and js significant": 2,
        "every metric significant": 2,
        "only tv significant": 1,
        "another significant, but not tv": 1,
        "no metric significant": 1,
        "significant with opposite signs": 1,
    }


def test_diagnostics_are_averaged_over_seeds_and_pca_is_not():
    rows = SyntheticGroup().make_diagnostics()
    summary = summarise_diagnostics(rows).set_index("diagnostic")
    curves = rows[rows["diagnostic"] == "noncommutation"].groupby("seed")
    slopes = [stats.linregress(curve["k"], curve["value"]).slope for _, curve in curves]
    assert summary.loc["noncommutation_slope", "mean"] == pytest.approx(np.mean(slopes))
    assert summary.loc["alignment", "n"] == 5  # the two branches of a seed are one value
    assert "pca" not in summary.index
