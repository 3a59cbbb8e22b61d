"""A group's q-value depends only on its family of tests, which later commands do not change."""

import shutil

import pandas as pd
import pytest
import torch
from scipy import stats

import backflow
from backflow.report.witness import build_witness_part
from backflow.stats.groups import summarise
from backflow.store.shards import SHARDS, GroupWriter
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group

OPTIONS = ("stage=init", "metric=tv", "repeats=3")


def read_table(out, name="groups"):
    tables = [table for section in build_witness_part(out, 0.01, None).sections for table in section.tables]
    frame = next(table.frame for table in tables if table.name == name)
    return frame.set_index(["group", "group_other"] if name == "break_effects" else "group")


def assert_single_family(groups):
    assert list(groups["q"]) == pytest.approx(list(stats.false_discovery_control(groups["p"])))


def test_later_commands_change_no_earlier_q_value(run_job):
    first = run_job(*OPTIONS, "break=[none,reset]")
    before = {name: read_table(first.out, name) for name in ("groups", "break_effects")}
    assert_single_family(before["groups"])
    later = run_job(*OPTIONS, "break=[none,reset]", "regime.momentum=0.5"), run_job(*OPTIONS, "break=[none,reset,mean]")
    assert not any("provisional" in result.stdout for result in (first, *later))
    shutil.rmtree(first.out / "sweeps")
    for name, expected in before.items():
        assert list(read_table(first.out, name).loc[expected.index, "q"]) == list(expected["q"])
    groups = read_table(first.out)
    assert sorted(groups["family"].value_counts()) == [1, 2, 2]
    assert summarise(backflow.load(first.out)).set_index("group")["q"].to_dict() == groups["q"].to_dict()


def test_group_stays_in_the_family_of_the_command_that_first_requested_it(run_job):
    out = run_job(*OPTIONS, "break=[none,reset]").out
    next((out / "shards").glob("*-reset-*")).unlink()
    assert "provisional" in run_job(*OPTIONS, "break=none").stdout  # the family is unfinished
    assert "provisional" in run_job(*OPTIONS, "break=reset").stdout  # the family has another job's group
    assert read_table(out)["family"].nunique() == 1
    assert_single_family(read_table(out))


def test_shards_without_a_family_stay_one_family_when_extended(tmp_path):
    groups = [SyntheticGroup(make_job_group(model=name), delta=0.005) for name in "abc"]
    for synthetic in groups[:2]:
        synthetic.write(tmp_path)
    expected = read_table(tmp_path)
    assert_single_family(expected)
    for synthetic in groups[1:]:
        GroupWriter(tmp_path, synthetic.group, {}, "later").write(SHARDS, synthetic.make_rows())
    pd.testing.assert_series_equal(read_table(tmp_path).loc[expected.index, "q"], expected["q"])


def test_saved_results_keep_the_q_values_of_their_summaries(tmp_path):
    inputs, model = torch.randn(32, 4), torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def draw_phases(generator):
        return [[(inputs[rows], rows % 3)] for rows in torch.randint(32, (3, 8), generator=generator)]

    results = [backflow.measure(model, optimizer, draw_phases, inputs, repeats=4, seed=seed) for seed in (0, 1)]
    for step, result in enumerate(results):
        result.save(tmp_path, step=step)
    groups = read_table(tmp_path)
    for step, result in enumerate(results):
        assert list(groups.loc[groups["step"] == step, "q"]) == list(result.summary["q"])
