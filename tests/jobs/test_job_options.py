"""Stages, optimizers, breaks, warm-up and precision, each through a job."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from backflow.config.composition import CONFIG_DIRECTORY

SMALL_JOB = ("+model.width=16", "metric=tv")


def list_options(group):
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


def pivot_deltas(rows, column):
    return rows.pivot(index="repeat", columns=column, values="delta")


def test_stages_train_for_0_3_and_20_epochs(run_job):
    job = (*SMALL_JOB, "break=none", "stage.batch_size=32", "stage.lr=0.003")
    init, early, late = (run_job(*job, f"stage={stage}") for stage in ("init", "early", "late"))
    assert "steps: 9 in" in early.stdout and "steps: 60 in" in late.stdout
    assert "no better than chance" in init.stdout and "no better than chance" not in late.stdout
    bases = late.rows.drop_duplicates("stage").set_index("stage")
    assert bases.start_hash.nunique() == 3 and bases.base_accuracy["late"] > bases.base_accuracy["init"]


def test_init_stage_sets_batchnorm_statistics_and_no_weight(run_job):
    for batch in (32, 48):
        out = run_job(
            "model=smallcnn", "model.batchnorm=true", "stage=init", f"stage.batch_size={batch}", "repeats=1"
        ).out
    first, second = map(load_file, (out / "checkpoints").iterdir())
    assert all(np.array_equal(first[name], second[name]) for name in first if name.endswith(("weight", "bias")))
    assert np.abs(first["4.running_mean"]).min() > 0


def test_jobs_share_base(run_job):
    run_job(*SMALL_JOB)
    result = run_job(*SMALL_JOB, "regime=orthogonal", "optimizer=adamw", "batch_size=4")
    assert "held-out accuracy" not in result.stdout and result.rows.start_hash.nunique() == 1


def test_each_optimizer_gives_distinct_deltas(run_job):
    for name in list_options("optimizer"):
        rows = run_job(*SMALL_JOB, f"optimizer={name}", "warmup=2").rows
    assert sorted(set(rows.optimizer)) == list_options("optimizer")
    assert set(rows.status) == {"ok"} and (rows.d1 > 0).all() and rows.delta.is_unique


def test_each_break_gives_distinct_deltas_under_adamw(run_job):
    rows = run_job(*SMALL_JOB, "optimizer=adamw", f"break=[{','.join(list_options('break'))}]").rows
    assert sorted(set(rows["break"])) == list_options("break") and rows.delta.is_unique


def test_mean_first_moment_equals_mean_for_sgd(run_job):
    deltas = pivot_deltas(run_job(*SMALL_JOB, "break=[mean,mean_first_moment]").rows, "break")
    assert deltas["mean"].tolist() == deltas["mean_first_moment"].tolist()


def test_warmup_changes_start_and_keeps_control_at_zero(run_job):
    for steps in (0, 3):
        rows = run_job(*SMALL_JOB, "break=none", f"warmup={steps}").rows
    assert rows.group.nunique() == 2 and rows.d1.is_unique
    control = run_job(*SMALL_JOB, "regime=negative", "optimizer=adamw", "warmup=3").rows.query("regime == 'negative'")
    assert len(control) == 6 and not control[["d1", "d2"]].any(axis=None)


@pytest.mark.parametrize(("override", "tolerance"), [("amp=true", 0.2), ("dtype=float64", 1e-4)])
def test_precision_setting_creates_group_with_similar_results(run_job, override, tolerance):
    default_rows = run_job(*SMALL_JOB, "break=none").rows
    rows = run_job(*SMALL_JOB, "break=none", override).rows
    other = rows[~rows.group.isin(default_rows.group)]
    assert override in other.variant.iloc[0] and rows.d2.is_unique
    np.testing.assert_allclose(other[["d1", "d2"]], default_rows[["d1", "d2"]], rtol=tolerance)


def test_oversized_probe_and_base_batch_are_clamped_with_warning(run_job):
    result = run_job(*SMALL_JOB, "probe.size=2000")
    assert "32 held-out examples, so the probe is all of them" in result.stdout
    assert "96 training examples, so the base's batch is all of them" in result.stdout
    assert "already done" in run_job(*SMALL_JOB, "probe.size=32").stdout
