"""Names and values that contain the separators of labels and variants do not change the analysis."""

import pandas as pd
import pytest

from backflow.report.analysis import WitnessAnalysis
from backflow.report.sections import ablations
from backflow.stats.labels import find_overrides
from backflow.stats.published import join_published
from backflow.store.shards import SHARDS
from backflow.store.tables import TableContents
from benchmarks.synthetic_shards import SyntheticGroup, make_job_group

NAME = "a · early · stage.epochs · a − b → c, regime.k=3, d"


def make_analysis(groups):
    rows = pd.concat([SyntheticGroup(group, repeats=2).make_rows() for group in groups], ignore_index=True)
    metadata = {group.id: {"settings": group.settings} for group in groups}
    return WitnessAnalysis(TableContents(rows, metadata), pd.DataFrame(), pd.DataFrame(), margin=0.01)


@pytest.mark.parametrize(
    ("changes", "variant"),
    [
        ({"model.tag": NAME}, f"model.tag={NAME}"),
        ({"stage.checkpoint": "0f3a"}, "stage.checkpoint=run, regime.k=9/last.pt"),  # the setting is the file's hash
    ],
)
def test_value_with_separators_is_one_override(changes, variant):
    analysis = make_analysis([make_job_group(), make_job_group(changes=changes, variant=variant)])
    group = analysis.groups.iloc[1]
    assert group["label"] == f"smallcnn · standard · {variant}"
    assert (group["cohort"], group["regime_label"]) == (f"early · sgd · {variant}", "standard")


def test_overrides_match_variant_written_by_job(run_job):
    overrides = ["clip=null", "regime.overlap=1", "augment.per_step=false", "optimizer.beta2=0.9"]
    shards = SHARDS.read_all(run_job("optimizer=adamw", *overrides).out)
    group, variant = shards.rows[["group", "variant"]].iloc[0]
    actual = find_overrides(variant, shards.metadata[group]["settings"])
    assert set(overrides) <= set(actual.values())
    assert "variant" not in actual


def test_value_with_separators_counts_as_one_difference_from_paper():
    analysis = make_analysis([make_job_group(changes={"model.tag": NAME})])
    assert list(join_published(analysis.summary, analysis.settings)["differs_count"]) == [1]


def test_stage_ablation_keeps_name_with_separators():
    stages = [make_job_group(changes={"stage.epochs": epochs}, dataset=NAME) for epochs in (0, 20)]
    section = ablations.build_stages(make_analysis([*stages, make_job_group()]))
    assert set(section.tables[0].frame["label"]) == {f"smallcnn · standard · {NAME}"}
    (answer,) = section.answer
    assert answer.count(" after ") == 2  # the two stages, without their difference


def test_factorial_keeps_name_with_separators():
    cells = [{"regime.momentum": momentum, "regime.overlap": overlap} for momentum in (0, 0.5) for overlap in (0, 1)]
    section = ablations.build_factorial(make_analysis([make_job_group(changes=cell, model=NAME) for cell in cells]))
    assert set(section.tables[0].frame["label"]) == {f"{NAME} · standard"}
    (answer,) = section.answer
    assert answer.count("by ") == 2  # the two main effects, without their interaction
