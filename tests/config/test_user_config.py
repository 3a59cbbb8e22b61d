"""A model, data set, regime, break and metric from a directory outside the package."""

import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_config"


@pytest.fixture
def config_directory(tmp_path, monkeypatch):
    """A copy of the example. Its modules are removed from `sys.modules` at teardown."""
    monkeypatch.chdir(tmp_path)
    yield shutil.copytree(EXAMPLE, tmp_path / "my config", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("own_model", "own_protocol"):
        sys.modules.pop(name, None)


def test_example_config_runs(run_job, config_directory):
    runpy.run_path(str(config_directory / "make_stripes.py"), run_name="__main__")
    arguments = ("--config-dir", config_directory, "experiment=stripes", "dataset=stripes", "model=tiny_net")
    rows = run_job(*arguments).rows
    assert set(zip(rows.dataset, rows.model, rows.regime, strict=True)) == {("stripes", "tiny_net", "longer")}
    assert set(rows.base_quality) == {"ok"}
    deltas = rows.pivot(index=["metric", "repeat"], columns="break", values="delta")
    assert (deltas.halve != deltas.none).all() and (deltas.halve != deltas.reset).all()
    distances = rows.pivot(index=["break", "repeat"], columns="metric", values="d1")
    assert (distances.largest_gap <= distances.tv).all() and (distances.largest_gap >= distances.tv / 2).all()

    all_rows = run_job(*arguments, "break=halve", "breaks.halve.factor=0").rows
    zero_factor_rows = all_rows[~all_rows.group.isin(rows.group)].sort_values(["metric", "repeat"])
    np.testing.assert_allclose(zero_factor_rows.delta, deltas.reset, atol=1e-7)


def test_editing_target_source_creates_new_group(run_job, config_directory):
    arguments = ("--config-dir", config_directory, "model=tiny_net", "break=none")
    run_job(*arguments)
    assert "already done" in run_job(*arguments).stdout
    source = config_directory / "own_model.py"
    source.write_text(source.read_text().replace("nn.ReLU()", "nn.Sigmoid()"))
    del sys.modules["own_model"]
    rows = run_job(*arguments).rows
    assert rows.group.nunique() == rows.start_hash.nunique() == 2


def test_missing_option_value_is_taken_from_command_line(run_job, config_directory):
    (config_directory / "model/open.yaml").write_text("_target_: own_model.build_tiny_net\nwidth: ???\n")
    assert "model.width" in run_job("--config-dir", config_directory, "model=open", check=False).stderr
    assert "model.width=4" in run_job("--config-dir", config_directory, "model=open", "model.width=4").rows.variant[0]


@pytest.mark.parametrize(
    ("file", "text", "override", "message"),
    [
        ("break/bare.yaml", "_target_: own_protocol.scale_momentum", "break=bare", "`# @package breaks.<its name>`"),
        ("regime/standard.yaml", "k: 9", "regime=standard", "has the name of a built-in config file"),
        ("regime/short.yaml", "k: 9", "regime=short", "regime.lr: a value is required"),
        ("regime/broken.yaml", "k: [9", "regime=broken", "broken.yaml"),
        ("model/wide.yaml", "_target_: torch.nn.Identity", "model=wide", "(2, 4) for 2 images, got (2, 3, 32, 32)"),
    ],
)
def test_invalid_option_file_is_reported(run_job, config_directory, file, text, override, message):
    (config_directory / file).write_text(text)
    result = run_job("--config-dir", config_directory, override, check=False)
    assert result.exit_code == 1 and message in result.stderr
    assert not (result.out / "sweeps").exists()
