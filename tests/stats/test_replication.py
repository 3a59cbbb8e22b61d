import numpy as np
import pandas as pd
import pytest
from scipy import stats

from backflow.stats import replication
from backflow.stats.groups import summarise
from backflow.stats.paired import estimate_break_effects
from backflow.stats.published import join_published
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group

NAMES = {"model": "mobilenetv2", "regime": "resonant_strong"}
PUBLISHED = {"none": 0.041931, "reset": -0.027104}


def compare_with_paper(*groups):
    rows = pd.concat([group.make_rows() for group in groups])
    summary = summarise(rows)
    matched = join_published(summary, {group.group.id: group.group.settings for group in groups})
    return replication.add_agreement(matched), estimate_break_effects(rows, summary)


@pytest.mark.parametrize(
    ("parameters", "agreement"),
    [
        ({"delta": PUBLISHED["none"]}, "agrees"),
        ({"delta": 0.01}, "disagrees"),  # despite having the paper's sign
        ({"delta": 0, "between": 0.2}, "undecided"),
        ({"delta": -0.2, "seeds": 1}, "undecided"),
    ],
)
def test_verdicts(parameters, agreement):
    assert compare_with_paper(SyntheticGroup(make_job_group(**NAMES), **parameters))[0].agreement.tolist() == [
        agreement
    ]


def test_false_disagreement_rate_is_near_alpha_despite_narrow_published_interval():
    rng, between, within, cases = np.random.default_rng(0), 0.01, 0.02, 2000
    deltas = rng.normal(0, between, (cases, 5, 1)) + rng.normal(0, within, (cases, 5, 8))
    means, noise = deltas.mean(2), deltas.var(2, ddof=1).mean(1)
    low, high = stats.t.interval(0.95, 4, means.mean(1), stats.sem(means, axis=1))
    published = rng.normal(0, np.sqrt(between**2 / 5 + within**2 / 640), cases)
    matched = pd.DataFrame(
        {"mean": means.mean(1), "ci_low": low, "ci_high": high, "repeat_sd": np.sqrt(noise)}
        | {"published_mean": published, "published_sd": np.hypot(between, within), "published_n": 640}
        | {"seeds": 5, "n": 40, "verdict": "", "all_zero": False}
    )
    assert 0.03 < (replication.add_agreement(matched).agreement == "disagrees").mean() < 0.08


def test_detectable_effect_and_repeat_count_give_80_percent_power():
    synthetic = SyntheticGroup(make_job_group(**NAMES), between=0.01, within=0.08, repeats=400)
    row, rows = compare_with_paper(synthetic)[0].iloc[0], synthetic.make_rows().groupby("seed").delta
    within = rows.var().mean()
    between = rows.mean().var() - within / synthetic.repeats

    def compute_power(effect, repeats):
        return stats.nct.sf(stats.t.isf(0.025, 4), 4, effect / np.sqrt((between + within / repeats) / 5))

    assert compute_power(row.detectable, synthetic.repeats) == pytest.approx(0.8, abs=1e-3)
    assert (
        compute_power(PUBLISHED["none"], row.repeats_for_power - 1)
        < 0.8
        < compute_power(PUBLISHED["none"], row.repeats_for_power)
    )


def test_power_is_not_overestimated_when_seed_variance_estimate_is_zero():
    synthetic = SyntheticGroup(make_job_group(**NAMES), between=0, within=0.08, draw=9)
    row, within = compare_with_paper(synthetic)[0].iloc[0], synthetic.make_rows().groupby("seed").delta.var().mean()
    assert row.seed_share == 0

    def compute_power(effect, repeats):
        return stats.nct.sf(stats.t.isf(0.025, 4), 4, effect / np.sqrt(within / repeats / 5))

    assert compute_power(row.detectable, synthetic.repeats) == pytest.approx(0.8, abs=1e-3)
    assert compute_power(PUBLISHED["none"], row.repeats_for_power) > 0.8


def test_repeats_for_power_is_infinite_for_large_seed_variance():
    assert compare_with_paper(SyntheticGroup(make_job_group(**NAMES), between=0.2))[0].repeats_for_power.tolist() == [
        np.inf
    ]


def test_concordance_and_published_reset_effect():
    # In the paper, mobilenetv2 and vgg11 have the opposite order.
    models = {"resnet18": -0.08, "smallcnn": 0.01, "mobilenetv2": 0.02, "vgg11": 0.05}
    groups = [
        SyntheticGroup(make_job_group(**NAMES | {"model": model}), delta, within=1e-3)
        for model, delta in models.items()
    ]
    matched, effects = compare_with_paper(*groups, SyntheticGroup(make_job_group("reset", **NAMES), -0.03))
    concordance = replication.compute_concordance(matched).set_index("break")
    assert concordance.loc["none", ["groups", "same_sign", "spearman"]].tolist() == pytest.approx([4, 3, 0.8])
    assert np.isnan(concordance.spearman["reset"])
    assert replication.compare_reset_effects(effects, matched).published_mean.tolist() == pytest.approx([0.069035])
