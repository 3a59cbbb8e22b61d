"""Every experiment at toy size, in one output directory with one report."""

import contextlib
import html
import io
import itertools
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import backflow
from backflow.aggregate import aggregate
from backflow.engine.witness import sample_seeded
from backflow.launchers import dispatch
from backflow.launchers.local import run_locally
from backflow.monitoring.sweep_status import read_sweep_status
from backflow.report.studies import build_studies_part
from backflow.studies.curriculum import CurriculumStudy

TOY = ("aggregate=false", "+model.width=8", "stage.lr=0.01")
COMMANDS = {
    "[placebo,no_momentum]": ("regime.k=2", "break=[none,reset]"),
    "stages": ("regime.k=2", "break=none"),
    "open_choices": ("regime.k=2", "break=none", "stage.batch_size=32"),
    "dose_response": ("regime.momentum=0,0.99", "regime.overlap=0,1", "regime.k=1,2", "batch_size=4"),
    "tomography": ("regime.k=2", "tomography.second=[weak,blur]", "break=[none,reset]"),
    "linearised": ("regime.k=2",),
    "curriculum": ("regime.k=1", "curriculum.stages=[none,color,blur]", "curriculum.steps=2"),
}
SMALL_CURRICULUM = ("experiment=curriculum", "curriculum.stages=[none,blur]", "curriculum.random_orders=1")


def add_toy_arguments(*arguments):
    return *TOY, *arguments


@pytest.fixture(scope="module")
def out(run_job_in, tmp_path_factory):
    out = tmp_path_factory.mktemp("studies")
    with pytest.MonkeyPatch.context() as patch:
        # One at a time, so that no sweep spends seconds starting a worker.
        patch.setattr(dispatch, "run_locally", lambda jobs: [failure for job in jobs for failure in run_locally([job])])
        for name, arguments in COMMANDS.items():
            run_job_in(out, *add_toy_arguments(f"experiment={name}", "seeds=[0,1]", *arguments))
    return out


def load_parent_rows(out):
    rows = backflow.load(out).query("metric == 'tv' and stage == 'early'")
    rows = rows[~rows.variant.str.contains("momentum|aug|batch_size=4") & (rows.experiment != "open_choices")]
    assert rows.setup.nunique() == 1
    return rows.set_index(["break", "seed", "repeat"]).sort_index()


def test_placebo_is_zero_only_with_shared_draws(out):
    rows = backflow.load(out)
    placebos = rows[rows.variant.str.contains("aug_a_prime=color")]
    same = placebos.variant.str.contains("shared_look")
    assert same.sum() == (~same).sum() == 24
    assert not placebos.loc[same, ["d1", "d2"]].any(axis=None) and (placebos.d1[~same] > 0).all()


def test_each_open_choice_has_separate_group_with_same_seeds_and_repeats(out):
    rows = backflow.load(out).query("experiment == 'open_choices' and metric == 'tv'")
    changes = [set(variant.split(", ")) for variant in rows.variant.unique()]
    changes = [", ".join(sorted(items - {"stage.batch_size=32"} - set.intersection(*changes))) for items in changes]
    assert sorted(changes) == [
        *("", "augment.per_example=false", "augment.per_step=false", "augment.shared_crop=true"),
        *("batchnorm=batch", "normalise=false", "shared_dropout=false", "stage.batch_size=256", "stage.schedule=epoch"),
    ]
    assert (rows.groupby(["seed", "repeat"]).delta.nunique() == 7).all()  # an MLP has no BatchNorm or dropout


def test_tomography_cell_of_regime_matches_witness(out):
    rows = pd.read_parquet(out / "tomography")
    assert len(rows) == 2 * 2 * 2 * 2 * 2 * 6  # momenta, seeds, repeats, breaks, second instruments, pairs
    cell = rows[~rows.variant.str.contains("momentum")].query(
        "first == 'blur' and other == 'color' and second == 'weak'"
    )
    cell = cell.set_index(["condition", "seed", "repeat"]).sort_index()
    np.testing.assert_allclose(cell[["d1", "d2"]], load_parent_rows(out)[["d1", "d2"]], rtol=1e-10)


def test_linearised_measurement_matches_witness(out):
    rows = pd.read_parquet(out / "linearised").query("scale == 1 and predictor == 'full'")
    np.testing.assert_allclose(rows[["d1", "d2"]], load_parent_rows(out).loc["none", ["d1", "d2"]], rtol=1e-3)


def test_each_seed_trains_extreme_orders_of_its_measurements(out):
    for seed, runs in pd.read_parquet(out / "curricula").groupby("seed"):
        pairs = pd.read_parquet(out / "transitions").query(f"seed == {seed}")
        totals = {
            " → ".join(order): sum(
                pairs.delta[((pairs["first"] == stage) | (pairs.other == stage)) & (pairs.second == following)].mean()
                for stage, following in itertools.pairwise(order)
            )
            for order in itertools.permutations(["none", "color", "blur"])
        }
        chosen = runs.groupby("order").stages.first()
        assert chosen["most amplifying"] == max(totals, key=totals.get)
        assert chosen["least amplifying"] == min(totals, key=totals.get)
        assert list(runs.flow) == pytest.approx([totals[stages] for stages in runs.stages])
        assert runs.value_counts("order").to_dict() == {"random": 8, "most amplifying": 2, "least amplifying": 2}


def test_report_has_figures_and_conclusion_of_each_experiment(out):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert aggregate(out) == 0
    names = [f"ablation_{name}" for name in ("placebo", "no_momentum", "stages", "dose_response", "dose_effects")]
    names += ["tomography_map_1", "tomography_channel_1", "linearised", "curriculum_flow", "curriculum_accuracy"]
    assert [name for name in names if not any(out.glob(f"figures/{name}*.png"))] == []
    page = html.unescape((out / "report.html").read_text(encoding="utf-8")).partition("<nav>")[0]
    for phrase in (
        *("With the same draws Δ is exactly 0", "No momentum, for", "after 20 epochs", "In a grid of 8 cells"),
        *("With momentum 0, the joint residual is", "(no curvature)", "The most amplifying order minus the least"),
    ):
        assert phrase in page and phrase in stdout.getvalue()
    assert [path.name for path in out.glob("summary/*.tex") if not path.read_bytes().isascii()] == []  # for pdfLaTeX
    assert "not exactly 0" not in page and set(read_sweep_status(out).rows.state) == {"done"}
    rows = pd.read_parquet(out / "channels")
    joint = rows[rows.variant.str.contains("momentum")].query("fit == 'joint' and condition == 'none'")
    summary = pd.read_csv(out / "summary" / "tomography_channel.csv").set_index(["run", "fit"])
    assert summary.loc[("momentum 0", "joint"), "mean"] == pytest.approx(joint.residual.mean())


def test_extended_study_matches_single_run(run_job, out):
    arguments = add_toy_arguments("experiment=linearised", *COMMANDS["linearised"])
    run_job(*arguments, "seeds=[1]", "repeats=1")
    result = run_job(*arguments, "seeds=[0,1]")
    assert "seed 1, linearised: 1 in" in result.stdout
    pd.testing.assert_frame_equal(*(pd.read_parquet(directory / "linearised") for directory in (result.out, out)))
    assert "already done" in run_job(*arguments, "seeds=[0,1]").stdout


def test_curriculum_matches_reference_training_loop(run_job, monkeypatch):
    """Compare the final state of each run with that of a plain loop on the same batches."""
    ends, accuracy = [], CurriculumStudy._compute_accuracy
    monkeypatch.setattr(
        CurriculumStudy, "_compute_accuracy", lambda *arguments: ends.append(arguments) or accuracy(*arguments)
    )
    out = run_job(*add_toy_arguments(*SMALL_CURRICULUM, "curriculum.steps=17", "tuned=false")).out
    (study, start), *trained = ends
    task, runs = study.task, pd.read_parquet(out / "curricula")
    assert len(trained) == len(runs) == 6

    def read_weights(snapshot):
        study.witness.trainer.load_model(snapshot)
        return torch.nn.utils.parameters_to_vector(study.witness.trainer.model.parameters()).detach()

    for (_, end), row in zip(trained[:4], runs.itertuples(), strict=False):
        model = task.build_model(torch.float32)
        torch.nn.utils.vector_to_parameters(read_weights(start), model.parameters())
        for position, stage in enumerate(row.stages.split(" → ")):
            if position == 0 or row.condition == "reset":
                optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=1e-4)
            for step in range(17 * position, 17 * position + 17):
                x, y = sample_seeded(partial(task.build_sampler(1).sample_batch, name=stage), 0, "curriculum", step)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x), y).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        torch.testing.assert_close(torch.nn.utils.parameters_to_vector(model.parameters()).detach(), read_weights(end))
        held_out, probe = task.images.get_held_out(torch.arange(32)), task.images.get_probe(16, torch.float32)
        unprobed = ~(held_out[:, None] == probe).flatten(2).all(2).any(1)
        correct = model(held_out).argmax(1) == task.images.test_y
        assert unprobed.sum() == 16 and row.accuracy == correct[unprobed].double().mean()


@pytest.mark.parametrize("study", ["tomography", "linearised"])
def test_non_finite_values_are_reported_and_excluded(run_job, study):
    overrides = ("tomography.first=[weak,blur]", "tomography.second=[weak]", "~arms") if study == "tomography" else ()
    part = build_studies_part(
        run_job(*add_toy_arguments(f"experiment={study}", "regime.lr=1e30", "regime.k=2", *overrides)).out, 0.01
    )
    assert any("non-finite values excluded" in caution for caution in part.cautions)
    assert not part.findings and not part.sections[0].figures


def test_curriculum_rejects_non_finite_transitions(run_job):
    result = run_job(*add_toy_arguments(*SMALL_CURRICULUM, "regime.lr=1e30"), check=False)
    assert result.exit_code == 1 and "no order can be derived" in result.stderr
    assert not build_studies_part(result.out, 0.01).findings


def test_curriculum_rejects_transitions_from_another_checkpoint(run_job):
    arguments = add_toy_arguments(*SMALL_CURRICULUM, "curriculum.steps=1", "regime.k=1", "repeats=1", "seeds=[0,1]")
    out = run_job(*arguments).out
    shutil.rmtree(out / "curricula")  # as if it had been stopped before any order was trained
    shutil.copy(*(out / "checkpoints").iterdir())
    result = run_job(*arguments, check=False)
    assert result.exit_code == 1 and "has changed" in result.stderr
    assert pd.read_parquet(out / "curricula").seed.nunique() == 1


@pytest.mark.parametrize("model", ["smallcnn", pytest.param("mobilenetv2", marks=pytest.mark.slow)])
def test_convolutional_model_is_linearised_with_torch_layers(run_job, model):
    arguments = "experiment=linearised", f"model={model}", "stage=init", "regime.k=2", "repeats=1", "dtype=float64"
    rows = pd.read_parquet(run_job(*arguments, "linearised.scales=[1e-7]", "aggregate=false").out / "linearised")
    (full,) = rows.query("predictor == 'full'").itertuples()
    assert full.predicted / full.delta == pytest.approx(1, abs=1e-3)


EXPECTED_ERRORS = {
    "experiment=[tomography,fast] seeds=[0,1,2]": "precision, which `fast` sets, is unsupported in studies",
    "experiment=tomography break=mean": "break=mean is unsupported in single-branch studies",
    "experiment=tomography tomography.first=[weak]": "tomography.first=['weak']: List should have at least 2",
    "experiment=tomography tomography.second=[weak,weak]": "each value may appear only once",
    "experiment=tomography probe.part=1": "the probe needs at least 2",
    "experiment=linearised optimizer=adamw": "requires SGD, got optimizer=adamw",
    "experiment=linearised linearised.scales=[0]": "linearised.scales.0=0",
    "experiment=linearised metric=[tv,js]": "expected one metric, got 2",
    "experiment=curriculum probe.size=32": "leaves none of the 32 held-out examples",
    "experiment=curriculum horizon=2": "horizon must be 0",
    "+arms.other.out=elsewhere": "arms.other.out: an arm cannot override this key",
    "+arms.other.regime.k=0": "regime.k=0",
}


@pytest.mark.parametrize("command", EXPECTED_ERRORS)
def test_unsupported_study_setting_is_rejected_before_start(run_job, command):
    result = run_job(*command.split(), check=False)
    assert result.exit_code == 1 and EXPECTED_ERRORS[command] in result.stderr
    assert not (result.out / "checkpoints").exists()


def test_arms_inherit_command_line_and_combine_with_fast(run_job):
    arguments = "experiment=[placebo,fast]", "regime=standard", "regime.aug_a_prime=blur", "seeds=[0,1,2]"
    jobs = run_job(*arguments, "--cfg", "job").stdout
    assert "precision: 0.01" in jobs
    stdout = run_job(*arguments, "dry_run=true", "hydra/launcher=slurm").stdout
    assert stdout.count("regime.aug_a_prime=weak") == 2 and stdout.count("regime.aug_a_prime=blur") == 1
