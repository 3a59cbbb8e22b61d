"""The kernel command: its stored rows, statistics, report and input errors."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from backflow import BackflowError
from backflow.aggregate import aggregate
from backflow.cli import run_main
from backflow.config.composition import Composer
from backflow.jobs.job import RunContext
from backflow.kernel.__main__ import main
from backflow.kernel.config import DataConfig
from backflow.kernel.data import read_pool
from backflow.kernel.job import plan_kernel_jobs
from backflow.monitoring.sweep_status import read_sweep_status
from backflow.stats import kernel as statistics
from backflow.store.kernel import GAPS, PROBES
from tests.conftest import restore_process_settings

SMALL_OVERRIDES = {"setting.width": 8, "setting.horizon": 10, "setting.window": 4, "examples": 12, "seeds": "[0,1,2]"}
RNG = np.random.default_rng(0)
X, LABELS = RNG.integers(0, 256, (20, 2, 3)).astype(np.uint8), np.arange(20) % 3


def run_command(out, *arguments, defaults=SMALL_OVERRIDES):
    overridden_keys = {argument.partition("=")[0] for argument in arguments}
    extra_arguments = [f"{key}={value}" for key, value in defaults.items() if key not in overridden_keys]
    with restore_process_settings():
        return run_main(main, [*arguments, *extra_arguments, f"out={out}", "threads=1", "device=cpu"])


def read_gaps(out):
    return pd.read_parquet(out / "kernel")


def write_npz(directory, name="data.npz", **arrays):
    np.savez(directory / name, **arrays)
    return "data=npz", f"data.path={directory / name}"


@pytest.fixture(scope="module")
def two_settings_output(tmp_path_factory):
    out = tmp_path_factory.mktemp("kernel")
    assert run_command(out) == run_command(out, "setting=deep", "seeds=[0,1,2,3]") == 0
    return out


def test_table_has_one_row_per_setting_seed_and_predictor(two_settings_output):
    rows = read_gaps(two_settings_output)
    assert {"depth", "width", "horizon", "window", "loss_bp", "loss_fa", "gap"} <= set(rows)
    assert set(rows.predictor) == {"empirical", "fixed", "retangent", "linear", "path", "curvature", "measured"}
    assert len(rows) == len(rows.drop_duplicates(["depth", "seed", "predictor"])) == 7 * 7
    assert rows.notna().all(axis=None) and rows.gap.is_unique
    assert list(read_sweep_status(two_settings_output).rows.state) == ["done", "done"]


def test_added_seeds_give_same_rows_and_finished_job_writes_nothing(two_settings_output, tmp_path):
    assert run_command(tmp_path, "seeds=[2]") == run_command(tmp_path) == 0
    pd.testing.assert_frame_equal(
        read_gaps(tmp_path), read_gaps(two_settings_output).query("depth == 2").reset_index(drop=True)
    )
    (path,) = (tmp_path / "kernel").iterdir()
    modified_time = path.stat().st_mtime_ns
    assert run_command(tmp_path) == 0 and path.stat().st_mtime_ns == modified_time


def test_statistics_match_scipy_over_shared_seeds(two_settings_output):
    rows = statistics.add_labels(read_gaps(two_settings_output))
    gaps = rows.pivot(index=["seed", "depth"], columns="predictor", values="gap").drop(3)
    errors = gaps.sub(gaps.empirical, axis=0)
    table = statistics.select_overall(statistics.summarise_errors(rows)).set_index("predictor")
    for column, values in (("bias", errors), ("mae", errors.abs())):
        seeds = values.groupby("seed").mean()
        expected = (seeds.path.mean(), *stats.ttest_1samp(seeds.path, 0).confidence_interval())
        assert list(table.loc["path", [column, f"{column}_low", f"{column}_high"]]) == pytest.approx(expected)
        assert table.loc["path", f"{column}_ratio"] == pytest.approx(seeds.path.mean() / seeds.linear.mean())
    assert list(table.bias) == pytest.approx(list(table.fa_bias - table.bp_bias))
    bracket = statistics.select_overall(statistics.summarise_brackets(rows)).iloc[0]
    lower, upper = errors.linear <= 0, errors.retangent >= 0
    assert list(bracket[["lower", "upper", "holds"]]) == pytest.approx(
        [lower.mean(), upper.mean(), (lower & upper).mean()]
    )


def test_report_needs_neither_shards_nor_torch(two_settings_output):
    script = (
        "import sys; from backflow import aggregate, status; from backflow.kernel.__main__ import main;"
        "out = sys.argv[1:]; assert not (aggregate.main(out) or status.main(out) or main([*out, 'dry_run=true']));"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, f"out={two_settings_output}"], check=True)
    page = (two_settings_output / "report.html").read_text(encoding="utf-8")
    for name in ("kernel_bias", "kernel_curvature", "kernel_gain"):
        assert f'id="{name}"' in page and f'id="figure-{name}"' in page
        assert (two_settings_output / "summary" / f"{name}.tex").read_text(encoding="utf-8").isascii()
    probes = pd.read_parquet(two_settings_output / "kernel_probes").merge(
        read_gaps(two_settings_output).query("predictor == 'linear'")
    )
    table = pd.read_csv(two_settings_output / "summary" / "kernel_curvature.csv").query("step == 10 and rule == 'fa'")
    assert list(table.alpha) == pytest.approx(
        list(probes.query("step == 10 and rule == 'fa'").groupby("depth").alpha.mean())
    )
    assert list(table.linear_alpha) == [2.5, 2.5]


def test_diverged_prediction_is_reported_and_kept(two_settings_output, tmp_path, capsys):
    rows = read_gaps(two_settings_output).query("depth == 2")
    is_diverged = (rows.predictor == "linear") & (rows.seed == 0)
    GAPS.merge_rows(tmp_path, "x", rows.assign(gap=rows.gap.mask(is_diverged, np.inf), diverged=is_diverged), {})
    (tmp_path / "kernel" / "broken.parquet").write_text("x")
    assert aggregate(tmp_path) == 1
    captured = capsys.readouterr()
    assert "linear diverged in 1 run" in captured.out and "broken.parquet is corrupt" in captured.err
    assert pd.read_csv(tmp_path / "summary" / "kernel_errors.csv").set_index("predictor").mae["linear"] == np.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("setting.window=10", "setting.window=10 must be below setting.horizon=10"),
        ("-m setting.window=4,11", "setting.window=11 must be below"),
        ("setting.window=1", "setting.window=1: expected at least 2, for two checkpoints"),
        ("setting.depth=0", "setting.depth=0"),
        ("lr=0", "lr=0"),
        ("lr=50", "Training diverges at lr=50"),
        ("data=npz", "needs data.path"),
        ("data=npz data.path=absent.npz", "no such file"),
        ("data.path=mine.npz", "only by data=npz"),
        ("data=digits examples=5000", "the data have 1797 rows"),
        ("examples=null", "examples=null needs"),
        ("examples=100000000", "the limit is"),
    ],
)
def test_invalid_argument_is_reported_and_stores_no_rows(arguments, message, tmp_path, capsys):
    assert run_command(tmp_path, *arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "kernel").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": X}, "expected the arrays x and y, or train_x and train_y; found a"),
        ({"x": X, "y": LABELS[:5]}, r"shapes \(20, 2, 3\) and \(5,\)"),
        ({"x": X, "y": np.where(np.arange(20) == 7, np.nan, 1)}, "y holds NaN or infinity, first in row 7"),
        ({"x": X, "y": np.where(np.arange(20) == 7, "", "a")}, "row 7 has the empty or missing label"),
        ({"x": X.astype(str), "y": LABELS}, "x must hold real numbers"),
        ({"x": X.astype(object), "y": LABELS}, "it holds Python objects"),
        ({"x": 0 * X, "y": LABELS}, "every row of x is the same"),
        ({"x": np.arange(2000), "y": np.arange(2000)}, "2000 outputs"),
    ],
)
def test_invalid_npz_is_reported_with_cause(arrays, message, tmp_path):
    write_npz(tmp_path, **arrays)
    with pytest.raises(BackflowError, match=rf"data\.npz cannot be used: .*{message}"):
        read_pool(DataConfig(source="npz", path=str(tmp_path / "data.npz")))


def test_npz_variants_give_same_data(tmp_path):
    flat = X.reshape(20, 6).astype(float)
    for arrays in (
        {"x": X, "y": LABELS},
        {"X": np.asfortranarray(flat, np.float32), "y": LABELS[:, None] + 5},
        {"train_x": flat, "train_y": np.array(["a", "b", "c"])[LABELS]},
        {"x_train": X.astype(">i4"), "y_train": np.eye(3, dtype=int)[LABELS]},
    ):
        write_npz(tmp_path, **arrays)
        pool = read_pool(DataConfig(source="npz", path=str(tmp_path / "data.npz")))
        np.testing.assert_allclose(pool.x, (flat - flat.mean(0)) / (flat - flat.mean(0)).std())
        np.testing.assert_array_equal(pool.y, np.eye(3)[LABELS])


def test_group_id_depends_on_data_content_not_file_name(tmp_path):
    out, extra_arguments = tmp_path / "out", ("seeds=[0]", "examples=null")
    assert run_command(out, *write_npz(tmp_path, "é [1]=a.npz", x=X, y=LABELS), *extra_arguments) == 0
    assert run_command(out, *write_npz(tmp_path, "copy.npz", x=X, y=LABELS), *extra_arguments) == 0
    assert len(read_gaps(out)) == 7 and set(read_gaps(out).examples) == {20}
    arguments = [*write_npz(tmp_path, x=X, y=LABELS), *extra_arguments, f"out={out}"]
    composer = Composer("backflow.kernel", "kernel", ["data.path"], "", arguments)
    (planned_job,) = plan_kernel_jobs(composer, composer.expand_sweep())
    write_npz(tmp_path, x=X, y=LABELS[::-1])
    assert run_command(out, *write_npz(tmp_path, "é [1]=a.npz", x=X, y=LABELS.astype(float)), *extra_arguments) == 0
    assert statistics.add_labels(read_gaps(out)).study.nunique() == 2
    with restore_process_settings(), pytest.raises(BackflowError, match="has changed since"):
        planned_job.run(RunContext("cpu", 1))


def test_digits_loss_decreases(tmp_path):
    assert run_command(tmp_path, "data=digits", "lr=0.02", "seeds=[0]") == 0
    losses = PROBES.read_all(tmp_path).rows.query("rule == 'bp'").loss
    assert losses.is_monotonic_decreasing and losses.iloc[-1] < 0.9 * losses.iloc[0]


@pytest.mark.slow
def test_published_findings_hold_on_all_settings(tmp_path):
    assert run_command(tmp_path, "-m", "setting=glob(*)", defaults={}) == 0
    rows = statistics.add_labels(read_gaps(tmp_path))
    expected_settings = [
        (1, 64, 50, 20),
        (2, 32, 50, 20),
        (2, 64, 25, 10),
        (2, 64, 50, 20),
        (2, 64, 100, 40),
        (2, 96, 50, 20),
    ]
    assert list(rows.groupby(["depth", "width", "horizon", "window"]).groups) == [*expected_settings, (3, 64, 50, 20)]
    errors = statistics.select_overall(statistics.summarise_errors(rows)).set_index("predictor")
    measured = statistics.join_empirical_gaps(rows).query("predictor == 'measured'")
    assert measured.bp_bias.abs().mean() < 1e-3 and measured.fa_bias.abs().mean() < 1e-3
    assert errors.bias_low["fixed"] > 0 and errors.bias_low["retangent"] > 0 and errors.bias_high["linear"] < 0
    assert errors.bp_bias["linear"] > 3 * abs(errors.fa_bias["linear"])
    assert errors.mae_ratio["curvature"] < 1 / 2 and abs(errors.bias_ratio["curvature"]) < 1 / 3
    extrapolated = statistics.summarise_probes(PROBES.read_all(tmp_path).rows, rows).query("step > window")
    assert (extrapolated.alpha_high < extrapolated.linear_alpha).all()
