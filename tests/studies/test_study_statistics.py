"""The ablations' and studies' statistics, on synthetic rows with known effects."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from backflow.report.analysis import WitnessAnalysis
from backflow.report.sections import ablations
from backflow.stats import curricula, factorial, studies
from backflow.store.tables import TableContents
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group


def analyse_deltas(*deltas, **noise):
    """Build an analysis from tuples of (break, changed settings, true Δ)."""
    groups = [
        SyntheticGroup(make_job_group(name, changes), delta, repeats=2, **noise) for name, changes, delta in deltas
    ]
    rows = pd.concat([group.make_rows() for group in groups], ignore_index=True)
    metadata = {group.group.id: {"settings": group.group.settings} for group in groups}
    return WitnessAnalysis(TableContents(rows, metadata), pd.DataFrame(), pd.DataFrame(), margin=0.01)


def analyse_exact(*deltas):
    return analyse_deltas(*deltas, between=0, within=0)


def get_means(section):
    return section.tables[0].frame.set_index(["arm", "break"])["mean"].to_dict()


def make_cell(momentum, overlap, k):
    return dict(zip(factorial.FACTORS, (momentum, overlap, k), strict=True))


def estimate_effects(analysis):
    (grid,) = factorial.find_grids(analysis.valid_groups, analysis.settings)
    return factorial.estimate_effects(analysis.shards.rows, analysis.valid_groups, grid).set_index(
        ["outcome", "effect"]
    )


def test_factorial_separates_factors_and_ignores_job_outside_grid():
    levels = list(itertools.product((0, 0.5, 0.9), (0, 1), (1, 3)))
    plain = [("none", make_cell(m, o, k), 0.1 * m + 0.02 * m * o) for m, o, k in levels]
    averaged = [("mean", make_cell(m, o, k), 0.1 * m) for m, o, k in levels]
    actual = estimate_effects(analyse_exact(*plain, *averaged, ("none", make_cell(0.95, 0.75, 3), 5.0)))["mean"]
    overlap = 0.02 * (0.5 + 0.9) / 3
    expected = {"momentum 0 → 0.9": 0.099, "overlap 0 → 1": overlap, "k 1 → 3": 0, "momentum × overlap": 0.018}
    assert actual["Δ"][[*expected, "overlap × k"]].to_dict() == pytest.approx(expected | {"overlap × k": 0}, abs=1e-12)
    assert actual["none − mean", "momentum 0 → 0.9"] == pytest.approx(0.009)


def test_factorial_recovers_paper_slopes():
    levels = itertools.product((0.5, 0.9), (0, 1), (1, 3))
    actual = estimate_effects(
        analyse_exact(*(("none", make_cell(m, o, k), 0.3 * (1 - m**k) / (1 - m) - 0.2 * o) for m, o, k in levels))
    )
    assert list(actual.loc["Δ", "mean"][list(factorial.SLOPES)]) == pytest.approx([0.3, -0.2])


def test_main_effect_interval_is_paired_t_interval_over_seeds():
    analysis = analyse_deltas(*(("none", make_cell(m, o, 3), 0.1 * m) for m in (0, 0.9) for o in (0, 1)))
    rows = analysis.shards.rows
    by_seed = rows.groupby([rows.variant.str.contains("momentum=0.9"), "seed"]).delta.mean()
    expected = stats.ttest_rel(by_seed[True], by_seed[False]).confidence_interval()
    assert list(estimate_effects(analysis).loc[("Δ", "momentum 0 → 0.9"), ["ci_low", "ci_high"]]) == pytest.approx(
        expected
    )


def test_cell_with_extra_repeats_uses_common_draws():
    analysis = analyse_deltas(*(("none", make_cell(m, o, 3), 0.1) for m in (0, 0.9) for o in (0, 1)))
    (grid,), rows = factorial.find_grids(analysis.valid_groups, analysis.settings), analysis.shards.rows
    extra = rows[rows.group == rows.group[0]].assign(repeat=lambda more: more.repeat + 2, delta=9.0)
    assert list(factorial.average_cells(pd.concat([rows, extra]), grid)["mean"]) == pytest.approx(list(grid["mean"]))


def test_regimes_differing_in_two_factors_form_no_grid_or_ablation():
    analysis = analyse_exact(("none", make_cell(0.99, 1, 6), 0.1), ("none", make_cell(0.95, 0.75, 6), 0.1))
    sections = ablations.build_factorial, ablations.build_placebo, ablations.build_no_momentum, ablations.build_stages
    assert [build(analysis) for build in sections] == [None] * 4


def test_placebo_is_compared_with_its_parent():
    redrawn = {"regime.aug_a_prime": "weak"}
    analysis = analyse_exact(("none", {}, 0.05), ("none", redrawn, 0.02), ("none", {"regime.k": 9}, 0.7))
    expected = {"A against A′": 0.05, "A drawn again": 0.02, "A against A′ − A drawn again": 0.03}
    assert get_means(ablations.build_placebo(analysis)) == pytest.approx(
        {(arm, "none"): delta for arm, delta in expected.items()}
    )


@pytest.mark.parametrize(
    ("name", "shared", "control"),
    [
        ("weak", ["crop"], True),
        ("color", ["crop"], False),
        ("color", ["look"], False),
        ("blur", ["crop", "look"], True),
    ],
)
def test_placebo_is_control_only_if_all_draws_are_shared(name, shared, control):
    changes = {"regime.aug_a": name, "regime.aug_a_prime": name} | {f"augment.shared_{part}": True for part in shared}
    assert analyse_exact(("none", changes, 0)).groups["control"].item() == control


def test_no_momentum_is_compared_with_regime_momentum_and_reset():
    others = ("none", {"regime.momentum": 0}, -0.01), ("none", {"regime.momentum": 0.999}, 0.9)
    actual = get_means(ablations.build_no_momentum(analyse_exact(("none", {}, 0.05), ("reset", {}, -0.04), *others)))
    assert actual["with momentum − momentum 0", "none"] == pytest.approx(0.06)
    assert actual["momentum 0 − a reset with momentum", "none"] == pytest.approx(0.03)


def test_each_stage_is_compared_with_previous_stage():
    actual = get_means(
        ablations.build_stages(
            analyse_exact(*(("none", {"stage.epochs": epochs}, epochs / 100) for epochs in (20, 0, 3)))
        )
    )
    assert actual["3 epochs − 0 epochs", "none"] == pytest.approx(0.03)
    assert actual["20 epochs − 3 epochs", "none"] == pytest.approx(0.17)


def make_grid_rows(**levels):
    rows = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    return rows.assign(start_hash=rows.seed.astype(str))


def test_orders_are_compared_within_seeds_without_diverged_seed():
    runs = make_grid_rows(seed=range(6), condition=["none", "reset"], order=[*curricula.ORDERS, "random"])
    runs["accuracy"] = 10 * runs.seed + np.random.default_rng(0).normal(size=len(runs))
    runs.loc[2, "accuracy"] = np.nan  # one of seed 0's random orders, without a break
    actual = curricula.compute_contrasts(runs).set_index(["contrast", "within"]).loc["most amplifying − random", "none"]
    by_seed = runs.query("seed > 0 and condition == 'none'").groupby(["order", "seed"]).accuracy.mean()
    expected = stats.ttest_rel(by_seed["most amplifying"], by_seed["random"])
    assert [actual.seeds, actual.p, actual.ci_low] == pytest.approx(
        [5, expected.pvalue, expected.confidence_interval().low]
    )


def test_channel_history_dependence_is_paired_over_seeds():
    rows = make_grid_rows(seed=range(4), repeat=range(2), condition=["none"], second=["weak", "blur"], fit=studies.FITS)
    rows["residual"] = np.random.default_rng(0).random(len(rows))
    by_seed = rows.groupby(["fit", "seed"]).residual.mean()
    actual = studies.contrast_residuals(rows, None).set_index("contrast").loc["joint − separate"]
    assert actual.p == pytest.approx(stats.ttest_rel(by_seed["joint"], by_seed["separate"]).pvalue)
    shares = studies.summarise_residuals(rows, None).set_index("fit").share
    assert shares["joint"] == pytest.approx(by_seed["joint"].mean() / by_seed["identity"].mean())
