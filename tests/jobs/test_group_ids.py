"""A group's id depends only on the settings that change its results."""

import shutil

import numpy as np
import pytest

from backflow.config.composition import Composer
from backflow.config.schema import LEGACY_DEFAULTS, flatten_dict
from backflow.jobs import planning
from backflow.run import PATH_KEYS
from backflow.store.dataset_cache import DataInfo
from backflow.vision import task_spec

# A new key must be added either here or to the keys of the id.
NON_ID_OVERRIDES = {
    **{"out": "elsewhere", "data_root": "elsewhere", "device": "cuda", "workers": 2, "threads": 3, "dry_run": "true"},
    **{"aggregate": "true", "seeds": "[7]", "repeats": 9, "diagnostics": "true", "horizon": 4, "lag": 2},
    **{"stopping.half_width": "null", "stopping.after": 8, "stopping.every": 2, "save_every": 1},
    **{"deterministic": "false", "channels_last": "false", "tuned": "false", "engine": "static", "replicas": 2},
    **{"precision": "null", "pilot.seeds": 3, "pilot.repeats": 2},
}


def plan_jobs(*arguments):
    composer = Composer("backflow.run", "config", PATH_KEYS, "", arguments)
    return planning.plan_witness_jobs(composer, composer.expand_sweep())


@pytest.fixture
def plan_job(make_arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: plan_jobs(*make_arguments(tmp_path, *arguments))[0]


def get_ids(job):
    return {name: group.id for name, group in job.groups.items()}


def test_default_job_ids_are_pinned(monkeypatch, tmp_path):
    data = DataInfo(name="cifar100", content="0123456789abcdef", classes=100, train_size=50_000, test_size=10_000)
    monkeypatch.setattr(task_spec, "prepare_dataset", lambda *_: data)
    default, unclipped = plan_jobs("-m", "stage.clip=1,null", f"out={tmp_path}")
    assert get_ids(unclipped) == {
        "none": "223006416c594f5d86",
        "reset": "223006416c59091a14",
        "mean": "223006416c595dc6d5",
    }
    assert unclipped.get_pretrain_job(0).id == "b942752370f5"
    assert (default.names["variant"], unclipped.names["variant"]) == ("", "stage.clip=null")
    assert (get_ids(default)["none"], default.get_pretrain_job(0).id) == ("7d94da1bebfb4f5d86", "46de2a9056b3")


def test_clip_is_outside_id_of_base_that_is_not_trained(plan_job):
    expected = plan_job("stage=init")
    assert "stage.clip" not in expected.settings
    for overrides in (["stage.epochs=0"], ["stage=init", "stage.clip=2"]):
        job = plan_job(*overrides)
        assert (job.settings, job.get_pretrain_job(0).id) == (expected.settings, expected.get_pretrain_job(0).id)


@pytest.mark.parametrize(
    ("override", "changes_base"),
    [("stage.schedule=epoch", True), ("normalise=false", True), ("shared_dropout=false", False)],
)
def test_open_choice_changes_id_and_label(plan_job, override, changes_base):
    default, changed = plan_job(), plan_job(override)
    assert get_ids(changed)["none"] != get_ids(default)["none"] and override in changed.names["variant"]
    assert (changed.get_pretrain_job(0).id != default.get_pretrain_job(0).id) == changes_base


def test_random_head_arm_applies_only_to_vit(make_arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_check_targets", lambda *_: None)  # it would build the ViT
    arguments = make_arguments(tmp_path, "-m", "experiment=open_choices", "model=mlp,vit_b16")
    composer = Composer("backflow.run", "config", PATH_KEYS, "", arguments)
    jobs = planning.plan_jobs(composer, composer.expand_sweep())
    assert [job.names["model"] for job in jobs if "model.random_head=true" in job.names["variant"]] == ["vit_b16"]
    default, explicit, changed = (
        plan_jobs(*make_arguments(tmp_path, "model=vit_b16", *overrides))[0].get_pretrain_job(0).id
        for overrides in ([], ["+model.random_head=false"], ["+model.random_head=true"])
    )
    assert default == explicit != changed


def test_stage_file_without_clip_is_unclipped(plan_job, tmp_path):
    (tmp_path / "stage").mkdir()
    (tmp_path / "stage" / "own.yaml").write_text("epochs: 3")
    for overrides in ([], ["stage.clip=null"]):
        job = plan_job("--config-dir", tmp_path, "stage=own", *overrides)
        assert get_ids(job) == get_ids(plan_job("stage.clip=null")) and "stage.clip" not in job.names["variant"]


def test_data_hash_is_pinned(plan_job, tmp_path):
    pixels, labels = (np.arange(24 * 3072) % 251).astype(np.uint8).reshape(24, 32, 32, 3), np.arange(24) % 2
    np.savez(tmp_path / "fixed.npz", train_x=pixels, train_y=labels, test_x=pixels[:4], test_y=labels[:4])
    assert plan_job("dataset.path=fixed.npz").settings["data"] == "088aa2cf017190be"


def test_every_key_is_classified_as_inside_or_outside_id(plan_job):
    config = plan_job().common.model_dump(exclude={"dataset", "model", "optimizer", "breaks", "metrics"})
    spec = task_spec.VisionTaskSpec()
    id_keys = {*spec.group_keys, *spec.legacy_defaults, *LEGACY_DEFAULTS, "stage.checkpoint"}
    assert {*flatten_dict(config), "dataset.task"} == {*id_keys, *NON_ID_OVERRIDES}


def test_extent_paths_and_launcher_do_not_change_id(plan_job):
    overrides = [f"{key}={value}" for key, value in NON_ID_OVERRIDES.items()]
    assert get_ids(plan_job(*overrides, "metric=js", "hydra/launcher=slurm")) == get_ids(plan_job())


def test_option_names_and_number_formats_do_not_change_id(plan_job):
    assert get_ids(plan_job("stage=late", "stage.epochs=3", "clip=1", "regime.lr=2e-2")) == get_ids(plan_job())


def test_numerical_settings_change_id_and_label(plan_job):
    default = plan_job()
    for override in ("regime.momentum=0", "stage.lr=0.2", "augment.per_step=false", "clip=null", "warmup=1"):
        changed = plan_job(override)
        assert not set(get_ids(changed).values()) & set(get_ids(default).values())
        assert set(changed.names["variant"].split(", ")) - set(default.names["variant"].split(", ")) == {override}
        assert (changed.get_pretrain_job(0).id == default.get_pretrain_job(0).id) != override.startswith("stage.")
    others = [plan_job(override) for override in ("model=vgg11", "optimizer=nesterov", "optimizer.weight_decay=0")]
    assert len({get_ids(job)["none"] for job in (default, *others)}) == 4


def test_id_depends_on_data_content_not_path(plan_job, toy_data, tmp_path):
    shutil.copy(toy_data, tmp_path / "moved.npz")
    assert get_ids(plan_job("dataset.path=moved.npz")) == get_ids(plan_job())
    arrays = dict(np.load(toy_data))
    arrays["test_x"][0, 0, 0, 0] ^= 1
    np.savez(tmp_path / "moved.npz", **arrays)
    assert get_ids(plan_job("dataset.path=moved.npz"))["none"] != get_ids(plan_job())["none"]


def test_paper_experiment_has_100_groups(toy_data, tmp_path):
    arrays = dict(np.load(toy_data))
    np.savez(tmp_path / "cifar100.npz", **arrays)
    np.savez(tmp_path / "imagenette.npz", **arrays | {"test_y": arrays["test_y"][::-1]})
    jobs = plan_jobs(
        "experiment=paper", f"data_root={tmp_path}", f"out={tmp_path}", "dataset.classes=4", "batch_size=8"
    )
    assert len({group for job in jobs for group in get_ids(job).values()}) == 100
