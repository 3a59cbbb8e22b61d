"""The output of `backflow.run`, and its handling of paths."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from backflow.config.composition import CONFIG_DIRECTORY
from backflow.config.schema import flatten_dict
from backflow.jobs import progress


def test_help_lists_options_and_keys_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "backflow.run", "--help"], capture_output=True, text=True, check=True
    )
    assert "regime: negative, orthogonal, resonant_mid, resonant_strong, standard" in result.stdout
    assert "repeats: 128" in result.stdout and "workers: 1" in result.stdout
    imported = set(re.findall(r"\| +(\S+)$", result.stderr, re.MULTILINE))
    assert "hydra" in imported and not imported & {"torch", "pandas"}


def test_cfg_prints_each_config_and_writes_nothing(run_job):
    result = run_job("-m", "regime.k=2,5", "--cfg", "job")
    assert [config["regime"]["k"] for config in yaml.safe_load_all(result.stdout)] == [2, 5]
    assert not result.out.exists()


def test_docs_name_every_key_and_option(run_job):
    docs = (CONFIG_DIRECTORY.parent / "docs" / "configuration.md").read_text(encoding="utf-8")
    config = yaml.safe_load(run_job("--cfg", "job").stdout)
    keys = flatten_dict({key: value for key, value in config.items() if key not in ("model", "breaks", "metrics")})
    groups = ("dataset", "model", "regime", "break", "stage", "metric", "optimizer")
    options = [path.stem for group in groups for path in (CONFIG_DIRECTORY / group).glob("*.yaml")]
    assert [name for name in (*keys, *options) if f"`{name}`" not in docs and "_target_" not in name] == []


@pytest.mark.parametrize("name", ["Data (1) [old] {a,b}", 'chèvre\'s "猫" a=b', "100%d ${HOME} *?\\ #~"])
def test_paths_are_taken_literally(run_job_in, toy_data, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    shutil.copy(toy_data, tmp_path / name / "custom.npz")
    out = tmp_path / name / "out"
    first = run_job_in(out, "-m", f"dataset.path={name}/custom.npz", "break=none")
    assert str(out / "shards") in first.stdout
    base = shutil.copy(next((out / "checkpoints").iterdir()), tmp_path / name / "last.safetensors")
    second = run_job_in(out, "dataset=custom", f"data_root={name}", "break=none", f"stage.checkpoint={base}")
    assert second.rows.group.nunique() == 2
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_progress_without_terminal_is_plain_lines_with_remaining_time(run_job, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", 0)
    result = run_job()
    assert re.search(r"base, seed 0, steps: 2/3, \d:\d\d:\d\d left\n", result.stdout)
    assert re.search(r"seed 0, repeats: 1/2, \d:\d\d:\d\d left\n", result.stdout)
    assert not set(result.stdout) & {"\x1b", "\r"}
    assert "seed 0, repeats: 1/2" in next((result.out / "logs").iterdir()).read_text()


def test_progress_on_terminal_is_bar(start_job):
    primary_fd, secondary_fd = os.openpty()
    process = start_job(stdout=secondary_fd, env={"TERM": "xterm", "COLUMNS": "100"})
    os.close(secondary_fd)
    output = b""
    with (
        os.fdopen(primary_fd, "rb", buffering=0) as terminal,
        pytest.raises(OSError),
    ):  # reading a closed pty raises EIO
        while chunk := terminal.read(4096):
            output += chunk
    text = re.sub(r"\x1b\[[\d;?]*\w", "", output.decode())
    assert process.wait() == 0
    assert re.search(r"base, seed 0, steps ━+ 3/3 0:00:00", text) and re.search(r"repeats ━+ 2/2 0:00:00", text)
