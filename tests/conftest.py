"""Fixtures that run `python -m backflow.run` at toy size. Prefer `run_job`: a subprocess spends seconds on imports."""

import contextlib
import io
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import backflow
from backflow.cli import run_main


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str
    out: Path

    @property
    def rows(self):
        return backflow.load(self.out)


def make_learnable_images(count, classes, seed):
    """Return noisy 32×32 images whose colour determines the class, and their labels."""
    labels = np.arange(count) % classes
    colours = np.random.default_rng(0).uniform(40, 215, (classes, 1, 1, 3))
    noise = np.random.default_rng(seed).uniform(-40, 40, (count, 32, 32, 3))
    return (colours[labels] + noise).astype(np.uint8), labels


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """An .npz of 96 training and 32 held-out images in 4 classes."""
    path = tmp_path_factory.mktemp("toy") / "toy.npz"
    (train_x, train_y), (test_x, test_y) = make_learnable_images(96, 4, seed=1), make_learnable_images(32, 4, seed=2)
    np.savez(path, train_x=train_x, train_y=train_y, test_x=test_x, test_y=test_y)
    return path


@pytest.fixture(scope="session")
def make_arguments(toy_data):
    """`make_arguments(out, *arguments)`: `arguments`, preceded by the toy default of each key that they leave unset."""

    def add_defaults(out, *arguments):
        arguments = [str(argument) for argument in arguments]
        given_keys = {argument.partition("=")[0].lstrip("+") for argument in arguments}
        defaults = {"model": "mlp", "seeds": "[0]", "repeats": 2, "batch_size": 8, "probe.size": 16}
        defaults |= {"diagnostics": "false"}
        defaults |= {"device": os.environ.get("BACKFLOW_TEST_DEVICE", "cpu"), "threads": 1, "out": out}
        if "dataset" not in given_keys:
            defaults |= {"dataset": "custom", "dataset.path": toy_data}
        return [*(f"{key}={value}" for key, value in defaults.items() if key not in given_keys), *arguments]

    return add_defaults


@contextlib.contextmanager
def restore_process_settings():
    """Restore the process-wide settings that a job changes."""
    import torch

    backends = torch.backends
    flags = [(backends.cudnn, "benchmark"), (backends.cudnn, "allow_tf32"), (backends.cuda.matmul, "allow_tf32")]
    flags.append((torch.utils.deterministic, "fill_uninitialized_memory"))
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    previous, import_path = [getattr(owner, name) for owner, name in flags], list(sys.path)
    with torch.random.fork_rng(devices=[]):
        try:
            yield
        finally:
            for (owner, name), value in zip(flags, previous, strict=True):
                setattr(owner, name, value)
            sys.path[:] = import_path
            torch.set_num_threads(threads)
            torch.use_deterministic_algorithms(deterministic)


@pytest.fixture(scope="session")
def run_job_in(make_arguments):
    """`run_job_in(out, *arguments)` runs the toy job in this process. It must succeed, unless `check=False`."""
    from backflow.run import main

    def run(out, *arguments, check=True):
        stdout, stderr = io.StringIO(), io.StringIO()
        with restore_process_settings(), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            exit_code = run_main(main, make_arguments(out, *arguments))
        assert exit_code == 0 or not check, stderr.getvalue()
        return CommandResult(exit_code, stdout.getvalue(), stderr.getvalue(), Path(out))

    return run


@pytest.fixture
def run_job(run_job_in, tmp_path):
    """`run_job(*arguments)` is `run_job_in` with the test's own `tmp_path / "out"`."""
    return lambda *arguments, check=True: run_job_in(tmp_path / "out", *arguments, check=check)


@pytest.fixture
def start_job(make_arguments, tmp_path):
    """`start_job(*arguments)` returns the Popen of the toy job in `tmp_path / "out"`. It is killed at teardown."""
    processes = []

    def start(*arguments, out=tmp_path / "out", env=None, **options):
        command = [sys.executable, "-m", "backflow.run", *make_arguments(out, *arguments)]
        popen_defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
        processes.append(subprocess.Popen(command, env=os.environ | (env or {}), **popen_defaults | options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_process(start_job, tmp_path):
    """`run_job`, in a subprocess."""

    def run(*arguments, check=True, out=tmp_path / "out", **options):
        process = start_job(*arguments, out=out, **options)
        stdout, stderr = process.communicate(timeout=300)
        assert process.returncode == 0 or not check, stderr
        return CommandResult(process.returncode, stdout, stderr, Path(out))

    return run


@dataclass(frozen=True)
class UnpickleSentinel:
    marker: Path

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)

    @property
    def was_unpickled(self):
        return self.marker.exists()


@pytest.fixture
def unpickle_sentinel(tmp_path):
    """An object that creates a directory if it is ever unpickled."""
    return UnpickleSentinel(tmp_path / "unpickled")
