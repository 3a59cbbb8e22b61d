"""`Result`: its statistics, its formatting, and saving it to shards."""

import subprocess
import sys

import library_cases as cases
import matplotlib as mpl
import pandas as pd
import pytest
import torch
from scipy import stats

import backflow
from backflow.report.witness import build_witness_part
from backflow.stats.groups import summarise


def run_measurement(model_seed=0, probe=None, **options):
    model = cases.make_network(seed=model_seed)
    probe = cases.make_probe() if probe is None else probe
    options = {"repeats": 3, "breaks": ("none", "mean"), "metrics": "tv"} | options
    return backflow.measure(model, cases.make_momentum_sgd(model), cases.make_draw(), probe, **options)


def approx_t_interval(values):
    return pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_summary_and_effects_are_t_intervals_over_repeats():
    result = run_measurement(repeats=5)
    deltas = result.rows.pivot(index="repeat", columns="break", values="delta")
    for row in result.summary.to_dict("records"):
        assert (row["ci_low"], row["ci_high"]) == approx_t_interval(deltas[row["break"]])
    (effect,) = result.effects.itertuples()
    assert effect.contrast == "none − mean"
    assert (effect.ci_low, effect.ci_high) == approx_t_interval(deltas["none"] - deltas["mean"])


def test_text_html_and_plot_show_result_and_escape_names():
    result, settings = run_measurement(breaks={"none": "none", "<b>$\x1b": "mean"}, horizon=2), dict(mpl.rcParams)
    text, page = repr(result), result._repr_html_()
    for output in (text, page):
        assert f"{result.summary['mean'][0]:#.3g}" in output
        assert "this checkpoint alone" in output
        assert "\x1b" not in output
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    titles = [axes.get_title() for axes in result.plot().axes]
    assert titles == ["Back-flow, by break", "Persistence", "The optimizer's memory"]
    assert dict(mpl.rcParams) == settings


def test_overflowing_repeats_are_counted_and_excluded(tmp_path):
    result = run_measurement(loss=lambda model, batch: cases.cross_entropy(model, batch) * torch.inf, horizon=1)
    assert set(result.rows["status"]) == {"failed"}
    assert list(result.summary["n"]) == [0, 0]
    assert "Excluded because of non-finite values: 6 repeats" in repr(result)
    assert result.save(tmp_path) == result.save(tmp_path)


def test_non_finite_metric_does_not_affect_other_metrics(tmp_path):
    result = run_measurement(metrics={"tv": "tv", "infinite": lambda p, q: (p - q)[:, 0].abs() / 0})
    tv = result.rows[result.rows["metric"] == "tv"].reset_index(drop=True)
    pd.testing.assert_frame_equal(tv, run_measurement().rows, check_exact=True)
    assert result.summary.groupby("metric")["failed"].sum().to_dict() == {"infinite": 6, "tv": 0}
    result.save(tmp_path)
    assert any("A metric was not finite" in caution for caution in build_witness_part(tmp_path, 0.01, None).cautions)


def test_saved_rows_equal_result_rows(tmp_path):
    result = run_measurement(horizon=1)
    paths = result.save(tmp_path / "a [b]", name="my net", run=2, step=300)
    stored = backflow.load(tmp_path / "a [b]").sort_values(["repeat", "break"], ascending=[True, False])
    pd.testing.assert_frame_equal(stored[result.rows.columns].reset_index(drop=True), result.rows)
    assert stored[["model", "run", "step"]].drop_duplicates().to_numpy().tolist() == [["my net", "2", 300]]
    assert sorted(paths) == sorted((tmp_path / "a [b]" / "shards").iterdir())
    assert len(pd.read_parquet(tmp_path / "a [b]" / "curves")) == 3 * len(result.curves)


def test_statistical_units_are_distinct_checkpoints(tmp_path):
    for seed in range(5):
        run_measurement(seed=seed, breaks="none").save(tmp_path / "one", run=seed % 2)
    assert summarise(backflow.load(tmp_path / "one"))[["n", "seeds"]].to_numpy().tolist() == [[15, 1]]
    results = [run_measurement(model_seed, breaks="none") for model_seed in range(3)]
    for run, result in enumerate(results):
        result.save(tmp_path / "three", run=run)
    (group,) = summarise(backflow.load(tmp_path / "three")).itertuples()
    assert group.seeds == 3
    assert (group.ci_low, group.ci_high) == approx_t_interval([result.rows["delta"].mean() for result in results])


def test_repeated_save_adds_new_rows_and_rejects_conflicts(tmp_path):
    run_measurement(breaks="mean", horizon=1).save(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.glob("*/*.parquet")}
    for message, other in [
        ("other values", run_measurement(probe=cases.make_probe()[:6])),
        ("other values", run_measurement(horizon=1, fresh=lambda generator: cases.make_batch(generator, size=4))),
        ("from other weights", run_measurement(model_seed=1, seed=1, breaks="none")),
    ]:
        with pytest.raises(backflow.BackflowError, match=message):
            other.save(tmp_path)
        assert {path: path.read_bytes() for path in tmp_path.glob("*/*.parquet")} == files
    run_measurement(repeats=4).save(tmp_path)
    assert len(backflow.load(tmp_path)) == 2 * 4


def test_different_settings_with_same_name_are_not_pooled(tmp_path):
    run_measurement(breaks="none").save(tmp_path, run=0)
    run_measurement(model_seed=1, breaks="none", clip=0.1).save(tmp_path, run=1)
    assert backflow.load(tmp_path)["group"].nunique() == 2


@pytest.mark.parametrize("result_key", [{"step": -1}, {"step": 1.5}, {"run": ""}, {"name": None}])
def test_invalid_result_key_is_reported(tmp_path, result_key):
    with pytest.raises(backflow.BackflowError, match=f"^{next(iter(result_key))}="):
        run_measurement(repeats=1).save(tmp_path, **result_key)


def test_package_import_does_not_import_torch():
    code = "import sys, backflow; assert 'measure' in dir(backflow) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
