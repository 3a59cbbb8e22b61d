"""The scripts in launch/, and the paper's 100 groups at toy size from an installed wheel."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import backflow
from benchmarks.sweeps import write_toy_data

ROOT = Path(__file__).parents[2]


def run_script(script, *arguments, cwd, python=sys.executable):
    env = os.environ | {"PATH": f"{Path(python).parent}:{os.environ['PATH']}", "PYTHONPATH": ""}
    command = [ROOT / "launch" / script, *arguments]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install_wheel(directory):
    """Create an environment with the built wheel and this one's dependencies, and return its interpreter."""
    from hatchling.builders.wheel import WheelBuilder

    venv.create(directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    with zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=str(directory), versions=["standard"]))) as wheel:
        wheel.extractall(packages)
    (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "bin" / "python"


def test_paper_script_plans_100_groups(tmp_path):
    write_toy_data(tmp_path)
    stdout = run_script("paper.sh", f"data_root={tmp_path}", "dry_run=true", cwd=tmp_path)
    assert "Jobs: 50 missing\nGroups: 100\nBase checkpoints to train: 50" in stdout


@pytest.mark.slow
def test_smoke_script_writes_report(slurm):
    slurm.out = slurm.directory / "outputs" / "smoke"
    run_script("smoke.sh", "--config-dir=.", "hydra/launcher=site", cwd=slurm.directory)
    slurm.wait_for_empty_queue()
    assert slurm.read_states() == ["done"] * 6
    (slurm.out / "report.html").unlink()
    assert "negligible" in run_script("aggregate.sh", "out=outputs/smoke", cwd=slurm.directory)
    assert "resonant_strong" in slurm.read_report()


@pytest.mark.slow
def test_installed_wheel_gives_same_100_groups_on_slurm_and_locally(slurm):
    directory, python = slurm.directory, install_wheel(slurm.directory / "env")
    imported = subprocess.check_output(
        [python, "-c", "import backflow; print(backflow.__file__)"], cwd=directory, text=True
    )
    assert imported.startswith(str(directory))
    write_toy_data(directory)
    toy = ["model=mlp", "+model.width=4,5,6,7,8", "stage=init", "seeds=[0]", "repeats=2", "batch_size=8"]
    toy += ["probe.size=16", "diagnostics=false", "threads=1", f"data_root={directory}"]
    resources = ["hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=1"]
    submitted = run_script("paper.sh", *toy, *resources, f"out={slurm.out}", cwd=directory, python=python)
    assert "Submitted 50 jobs and 10 base checkpoints" in submitted
    slurm.wait_for_empty_queue(timeout_s=1200)
    assert set(slurm.query_queue().values()) == {"COMPLETED"}
    assert slurm.read_states() == ["done"] * 100
    assert pd.read_csv(slurm.out / "summary" / "groups.csv").group.nunique() == 100
    assert "unfinished" not in slurm.read_report()

    run_script("paper.sh", *toy, "hydra/launcher=basic", "aggregate=false", "out=local", cwd=directory, python=python)
    rows = backflow.load(slurm.out)
    assert len(rows) == 100 * 2 * 3
    pd.testing.assert_frame_equal(rows, backflow.load(directory / "local"), check_exact=True)
