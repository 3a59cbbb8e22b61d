"""A break that inflates the size of B's steps has a verdict of its own."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from backflow.report.witness import build_witness_part
from backflow.stats.groups import summarise
from backflow.store.shards import SHARDS, GroupWriter
from benchmarks.digits_mlp import build_measure
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group


def make_rows(break_name, update_ratio, **parameters):
    return SyntheticGroup(make_job_group(break_name), **parameters).make_rows().assign(update_ratio=update_ratio)


def summarise_by_break(*frames):
    return summarise(pd.concat(frames, ignore_index=True)).set_index("break")


def test_inflation_is_paired_with_none_by_repeat():
    baseline = np.geomspace(1, 1e4, 80)
    summary = summarise_by_break(make_rows("none", baseline), make_rows("mean", 3 * baseline).iloc[::-1])
    assert summary["step_inflation"].to_dict() == pytest.approx({"none": 1, "mean": 3})
    assert set(summary["verdict"]) == {"amplifies"}


def test_repeats_that_none_lacks_use_its_median():
    summary = summarise_by_break(make_rows("none", 500.0, seeds=2), make_rows("mean", 1000.0))
    assert summary["step_inflation"]["mean"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("update_ratio", "inflation", "verdict"),
    [
        (99.0, 99, "amplifies"),
        (101.0, 101, "inflated"),
        ([2000.0] + [0.0] * 79, 2000 / 80**0.5, "inflated"),
        (np.nan, np.nan, "amplifies"),
    ],
)
def test_update_ratio_itself_is_used_without_none(update_ratio, inflation, verdict):
    group = summarise_by_break(make_rows("mean", update_ratio)).loc["mean"]
    assert (group["step_inflation"], group["verdict"]) == (pytest.approx(inflation, nan_ok=True), verdict)


def test_exact_control_stays_negligible():
    rows = make_rows("mean", 1e4, delta=0, d1=0, between=0, within=0)
    assert summarise_by_break(rows)["verdict"].item() == "negligible"


def test_report_does_not_infer_memory_from_an_inflated_break(tmp_path):
    for name, update_ratio, delta in (("none", 1.0, 0.02), ("mean", 1e4, 0.5), ("unchecked", np.nan, 0.5)):
        GroupWriter(tmp_path, make_job_group(name), {}).write(SHARDS, make_rows(name, update_ratio, delta=delta))
    part = build_witness_part(tmp_path, 0.01, None)
    assert "did not show that the optimizer carries memory" in " ".join(part.answer)
    inflated, unchecked = part.cautions
    assert inflated.startswith("B's steps are inflated") and inflated.endswith("(mean).")
    assert "is not stored" in unchecked and unchecked.endswith("(unchecked).")


def test_measure_flags_a_reset_of_the_second_moment_and_no_whole_state_break():
    measure = build_measure(partial(torch.optim.AdamW, lr=1e-2), seed=1)
    result = measure(breaks=("none", "reset", "mean", "swap", "reset_second_moment"), repeats=4)
    assert list(result.summary.query("verdict == 'inflated'")["break"]) == ["reset_second_moment"]
    effects = result.effects.query("verdict == 'inflated'")
    assert effects[["contrast", "meaning"]].values.tolist() == [["none − reset_second_moment", "inflated steps"]]
    assert "no evidence about memory: reset_second_moment." in repr(result)


def test_job_prints_the_verdict(run_job):
    result = run_job("stage=init", "optimizer=adamw", "break=[none,mean,mean_first_moment]")
    assert "no evidence about memory: mean_first_moment." in result.stdout
