"""Log levels and destinations, user code that configures logging, and tracebacks of user code."""

import logging
import re
import subprocess
import sys

import pytest

from backflow.logs import get_logger, route_logs

TRACEBACK = "Traceback (most recent call last):"
USER_MODULE = """
import logging.config

import torch

from backflow import BackflowError
from backflow.protocol.divergences import tv
from backflow.vision.backbones import mlp


def raise_error(*arguments, **keywords):
    raise KeyError("user bug")


def raise_backflow_error(*arguments):
    raise BackflowError("expected failure")


def fail_in_job(p, q, error):
    if len(p) > 3:  # preflight passes 3 examples
        raise {"key": KeyError, "os": OSError, "backflow": BackflowError}[error]("user bug")
    return tv(p, q)


def configure_logging(classes):
    logging.config.dictConfig({"version": 1})
    logging.basicConfig(level=logging.DEBUG, force=True)
    logging.disable(logging.CRITICAL)
    return mlp(classes, width=8)


def add_root_handler(classes):
    logging.basicConfig(level=logging.INFO, force=True)
    return mlp(classes, width=8)
"""
FAILING_METRIC = "metrics.tv._target_=user_code.fail_in_job"


@pytest.fixture(autouse=True)
def user_directory(tmp_path, monkeypatch):
    (tmp_path / "user_code.py").write_text(USER_MODULE)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for name in ("user_code", "user_package"):
        sys.modules.pop(name, None)


def test_levels_select_stream_and_all_reach_log_file(tmp_path, capsys):
    logger, log_path = get_logger("backflow.example"), tmp_path / "job.log"
    with route_logs(log_path, label="job 1"):
        for level in ("debug", "info", "warning", "error"):
            getattr(logger, level)("%s [bold]:smile: 100%%", level)
    captured = capsys.readouterr()
    assert captured.out == "job 1: info [bold]:smile: 100%\njob 1: warning [bold]:smile: 100%\n"
    assert captured.err == "error [bold]:smile: 100%\n"
    assert [line.split()[2] for line in log_path.read_text().splitlines()] == ["debug", "info", "warning", "error"]


def test_full_disk_does_not_raise_from_log_file(tmp_path, capsys):
    (log_path := tmp_path / "job.log").symlink_to("/dev/full")
    with route_logs(log_path):
        get_logger("backflow.example").info("progress")
    assert tuple(capsys.readouterr()) == ("progress\n", "")


def test_job_logs_with_levels_and_restores_configuration(run_job, caplog, monkeypatch):
    package_logger = logging.getLogger("backflow")
    monkeypatch.setattr(package_logger, "handlers", [caplog.handler])
    run_job("stage=init")
    levels = {record.getMessage(): record.levelname for record in caplog.records}
    assert {level for text, level in levels.items() if "no better than chance" in text} == {"WARNING"}
    assert {level for text, level in levels.items() if "held-out accuracy" in text} == {"INFO"}
    assert (package_logger.handlers, package_logger.level, package_logger.propagate) == ([caplog.handler], 0, True)


def test_import_and_measure_configure_no_logging():
    script = """
import logging, torch, backflow, backflow.run, backflow.launchers.dispatch
model, data = torch.nn.Linear(2, 2), torch.utils.data.TensorDataset(torch.randn(32, 2), torch.arange(32) % 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
backflow.measure(model, optimizer, backflow.draw_from(data, batch_size=4), probe=torch.randn(4, 2), repeats=2)
logger = logging.getLogger("backflow")
assert (logger.handlers, logger.level, logger.propagate, logging.root.handlers) == ([], 0, True, [])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("builder", ["configure_logging", "add_root_handler"])
def test_user_logging_configuration_neither_drops_nor_duplicates_lines(run_process, builder):
    result = run_process(f"model._target_=user_code.{builder}")
    log_text = next((result.out / "logs").iterdir()).read_text()
    for text in ("held-out accuracy", "seed 0, repeats: 2 in"):
        assert (result.stdout.count(text), result.stderr.count(text), log_text.count(text)) == (1, 0, 1)


@pytest.mark.parametrize("key", ["model", "optimizer", "breaks.mean", "metrics.tv"])
def test_preflight_error_shows_user_traceback(run_job, key):
    result = run_job(f"{key}._target_=user_code.raise_error", check=False)
    assert result.exit_code == 1 and "failed in preflight: KeyError: 'user bug'" in result.stderr
    assert re.search(r'last\):\n  File ".*user_code.py", line \d+, in raise_error', result.stderr)
    assert not (result.out / "sweeps").exists()


@pytest.mark.parametrize("source", ["1 / 0", "def broken(:", "import missing_dependency"])
def test_import_error_shows_user_traceback(run_job, user_directory, source):
    (user_directory / "user_package").mkdir()
    (user_directory / "user_package" / "models.py").write_text(source)
    result = run_job("model._target_=user_package.models.build", check=False)
    assert result.exit_code == 1 and "_target_=user_package.models.build cannot be imported" in result.stderr
    assert TRACEBACK in result.stderr and 'models.py", line 1' in result.stderr


@pytest.mark.parametrize(
    "overrides",
    ["+metrics.tv.error=key", "+metrics.tv.error=os", "+metrics.tv.error=key workers=2"],
)
def test_job_error_shows_user_traceback_once(run_job, overrides):
    result = run_job(FAILING_METRIC, *overrides.split(), check=False)
    assert result.exit_code == 1 and result.stderr.count(TRACEBACK) == 1 and "in fail_in_job" in result.stderr
    assert TRACEBACK not in result.stdout


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model._target_=user_code.raise_backflow_error", "expected failure"),
        (f"{FAILING_METRIC} +metrics.tv.error=backflow", "user bug"),
        ("model._target_=missing_module.build", "No module named 'missing_module'"),
    ],
)
def test_backflow_error_and_missing_target_show_no_traceback(run_job, overrides, message):
    result = run_job(*overrides.split(), check=False)
    assert result.exit_code == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert TRACEBACK not in result.stdout
