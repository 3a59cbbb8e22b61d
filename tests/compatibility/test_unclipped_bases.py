"""Commit 624bd8f did not clip base training. Its groups can be finished, and are never mixed with clipped ones."""

import shlex
import shutil

import compatibility_cases as cases
import pandas as pd
import pytest
import yaml

import backflow
import backflow.run
import backflow.status
from backflow.jobs.upgrade import get_resume_command
from backflow.report.analysis import WitnessAnalysis
from backflow.stats.ablations import find_stages
from backflow.store.shards import CURVES, DIAGNOSTICS, SHARDS
from backflow.store.sweeps import Sweep

WARNING = "To continue the unclipped groups, add stage.clip=null."


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cases, "RELEASED_BEHAVIOUR_OVERRIDES", ())
    cases.write_input_files(tmp_path)
    return shutil.copytree(cases.RELEASED_OUTPUT, tmp_path / "output")


def build_analysis(output_directory, compare=None):
    return WitnessAnalysis(
        SHARDS.read_all(output_directory), DIAGNOSTICS.make_empty_frame(), CURVES.make_empty_frame(), 0.01, compare
    )


def test_status_prints_command_that_finishes_released_sweep(output_directory, capsys):
    for path in output_directory.glob("shards/*standard-reset*"):
        path.unlink()
    backflow.status.main([f"out={output_directory}"])
    words = shlex.split(capsys.readouterr().out.partition("To finish, run:")[2])
    with cases.preserve_process_settings():
        assert backflow.run.main(words[words.index("backflow.run") + 1 :]) == 0
    assert WARNING not in capsys.readouterr().out
    assert cases.read_ids(output_directory) == cases.read_ids(cases.RELEASED_OUTPUT)
    columns = ["group", "seed", "repeat", "metric", "d1", "d2"]
    actual, expected = (backflow.load(path)[columns] for path in (output_directory, cases.RELEASED_OUTPUT))
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-6, atol=1e-11)


def test_resume_command_of_open_choices_plans_only_released_arms(output_directory, capsys):
    arguments = cases.build_arguments("experiment=open_choices model=vit_b16", output_directory)[1]
    record = {"common": {"stage": {"epochs": 3}}, "names": {"experiment": "open_choices"}}
    command = get_resume_command(Sweep(command=shlex.join(arguments), jobs=[record]))
    backflow.run.main([*shlex.split(command), "--cfg", "job"])
    config = yaml.safe_load(capsys.readouterr().out)
    released_arms = ["base_batch", "batch_statistics", "one_draw_a_batch", "one_draw_a_phase", "shared_crop"]
    assert (list(config["arms"]), config["stage"]["clip"]) == (released_arms, None)


@pytest.mark.parametrize(
    ("command", "is_warning_expected"),
    [
        ("seeds=[7]", True),
        (cases.FIXTURE_COMMANDS["tomography"], True),
        ("-m stage.clip=1,null", False),
        ("regime.k=5", False),
    ],
)
def test_command_warns_about_stored_unclipped_groups(output_directory, capsys, command, is_warning_expected):
    cases.run_command(f"{command} dry_run=true hydra/launcher=slurm", output_directory)
    assert (WARNING in capsys.readouterr().out) == is_warning_expected


def test_released_groups_share_a_cohort_only_with_unclipped_groups(output_directory):
    cases.run_command("regime=resonant_mid stage.clip=null", output_directory)
    cases.run_command("regime=resonant_strong", output_directory)
    cohorts = build_analysis(output_directory).groups.groupby("regime")["cohort"].first()
    assert cohorts["standard"] == cohorts["resonant_mid"] == cohorts["resonant_strong"] + " · stage.clip=null"


def test_untrained_base_is_compared_with_clipped_and_unclipped_bases(output_directory):
    for command in ("stage=init", "stage=early", "stage.epochs=1"):
        cases.run_command(command, output_directory)
    analysis = build_analysis(output_directory, compare="stage.epochs")
    pairs = find_stages(analysis.groups, analysis.settings).pairs
    assert sorted(("stage.clip=null" in pair["label"], pair["contrast"]) for pair in pairs) == [
        *((False, "1 epoch − 0 epochs"), (False, "3 epochs − 1 epoch"), (True, "3 epochs − 0 epochs"))
    ]
    assert len(analysis.differences) == 4  # those three, and 3 clipped epochs against 0
