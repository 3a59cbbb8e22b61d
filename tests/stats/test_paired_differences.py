import pandas as pd
import pytest
from scipy import stats

from backflow.errors import BackflowError
from backflow.stats import paired
from backflow.stats.groups import summarise
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group


def estimate_effects(*frames):
    rows = pd.concat(frames, ignore_index=True)
    return paired.estimate_break_effects(rows, summarise(rows)).set_index("contrast")


def compare_by_key(key, *groups):
    rows = pd.concat([group.make_rows() for group in groups], ignore_index=True)
    settings = {synthetic.group.id: synthetic.group.settings for synthetic in groups}
    return paired.compare_groups(rows, summarise(rows), settings, key)


def test_every_break_has_effect_and_reset_effect_is_sum_of_two_contrasts():
    deltas = {"none": 0.03, "reset": -0.02, "mean": 0.0, "my_break": 0.06}
    effects = estimate_effects(
        *(SyntheticGroup(make_job_group(name), delta).make_rows() for name, delta in deltas.items())
    )
    assert effects["verdict"].to_dict() == {
        "none − reset": "positive",
        "none − mean": "positive",
        "none − my_break": "negative",
        "mean − reset": "positive",
    }
    assert effects["mean"][paired.RESET] == pytest.approx(effects["mean"][[paired.HISTORY, paired.STEPS]].sum())


def test_pairs_use_only_the_repeats_and_checkpoints_that_both_have():
    none, reset = SyntheticGroup().make_rows(), SyntheticGroup(make_job_group("reset"), delta=0.018).make_rows()
    reset = reset[reset["repeat"] < 10]
    reset.loc[reset["seed"] == 4, "start_hash"] = "another"
    effect = estimate_effects(none, reset.sample(frac=1, random_state=0)).loc[paired.RESET]
    means = [rows.query("repeat < 10 and seed < 4").groupby("seed")["delta"].mean() for rows in (none, reset)]
    expected = stats.ttest_rel(*means)
    assert (effect["n"], effect["seeds"]) == (40, 4)
    assert (effect["ci_low"], effect["ci_high"]) == pytest.approx(tuple(expected.confidence_interval()))


def test_breaks_without_a_common_seed_have_no_effect():
    none, reset = SyntheticGroup().make_rows(), SyntheticGroup(make_job_group("reset")).make_rows()
    effect = estimate_effects(none[none["seed"] < 2], reset[reset["seed"] >= 2]).loc[paired.RESET]
    assert (effect["n"], effect["verdict"]) == (0, "inconclusive")


def test_compare_subtracts_the_parent_from_its_ablation_and_pairs_nothing_else():
    parent = SyntheticGroup(delta=0.04)
    ablation = SyntheticGroup(make_job_group(changes={"regime.momentum": 0}), delta=0)
    two_overrides = SyntheticGroup(make_job_group(changes={"regime.momentum": 0.5, "batch_size": 64}))
    other_break = SyntheticGroup(make_job_group("reset"))
    (pair,) = compare_by_key("regime.momentum", ablation, two_overrides, parent, other_break).to_dict("records")
    assert (pair["change"], pair["verdict"]) == ("regime.momentum: 0.9 → 0", "negative")
    assert pair["mean"] == pytest.approx(ablation.make_rows()["delta"].mean() - parent.make_rows()["delta"].mean())


def test_compare_accepts_key_missing_from_parent():
    pairs = compare_by_key("probe.part", SyntheticGroup(), SyntheticGroup(make_job_group(changes={"probe.part": 256})))
    assert list(pairs["change"]) == ["probe.part: unset → 256"]


def test_compare_pairs_seeds_across_different_checkpoints():
    pairs = compare_by_key("model", SyntheticGroup(), SyntheticGroup(make_job_group(model="vgg11")))
    assert pairs[["n", "seeds"]].to_numpy().tolist() == [[80, 5]]


def test_compare_names_the_settings_when_the_key_is_unknown():
    with pytest.raises(BackflowError, match=r"compare=momentum: .*regime\.momentum"):
        compare_by_key("momentum", SyntheticGroup())
