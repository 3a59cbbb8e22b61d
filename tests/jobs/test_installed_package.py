"""The package as pip installs it, run outside the checkout with this environment's dependencies."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import backflow

CHECKOUT = Path(__file__).parents[2]


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_pip(action, *arguments):
    run_command(sys.executable, "-m", "pip", action, "--no-deps", "--no-build-isolation", "--no-index", *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("source_type", ["wheel", "git"])
def test_demo_runs_from_installed_package(tmp_path, monkeypatch, source_type):
    source, site, working_directory = tmp_path / "source", tmp_path / "site", tmp_path / "cwd"
    for name in ("backflow", "conf"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in CHECKOUT.iterdir():
        if file.is_file() and file.name != ".git":
            shutil.copy(file, source)
    if source_type == "wheel":
        run_pip("wheel", "--wheel-dir", tmp_path, source)
        run_pip("install", "--target", site, next(tmp_path.glob("*.whl")))
    else:
        git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in (("init",), ("add", "."), ("commit", "-m", "Test")):
            run_command(*git, *step)
        run_pip("install", "--target", site, f"git+{source.as_uri()}")
    shutil.rmtree(source)

    working_directory.mkdir()
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("PYTHONPATH", str(site))
    conf = run_command(
        sys.executable, "-c", "from backflow.config.composition import CONFIG_DIRECTORY as path; print(path)"
    )
    assert conf.strip() == str(site / "backflow" / "conf")
    run_command(
        sys.executable, "-m", "backflow.run", "experiment=demo", "seeds=[0,1]", "repeats=2", "diagnostics=false"
    )
    assert backflow.load(working_directory / "outputs").regime.nunique() == 5
    assert (working_directory / "outputs" / "report.html").is_file()
    assert [path.name for path in working_directory.iterdir()] == ["outputs"]
