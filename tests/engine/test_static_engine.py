"""The static engine gives the eager engine's rows. `make gpu-check` runs these tests on CUDA."""

import os
import shutil
from collections import Counter
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from backflow.engine.graphs import GraphCache
from backflow.engine.static import StaticEngine
from backflow.engine.witness import Witness

CASES = "tests.engine.static_engine_cases"
FALLBACK = "Using engine=eager"
ALL_BREAKS = "break=[none,reset,mean,swap]"
SMALL = ["regime=resonant_strong", "regime.k=2", "batch_size=2", "probe.size=2"]
IS_CUDA = os.environ.get("BACKFLOW_TEST_DEVICE", "cpu") != "cpu"


@pytest.fixture
def compare_engines(run_job_in, tmp_path):
    """Run a job on both engines, require identical stored tables, and return the static run."""

    def compare(*arguments, replicas=2):
        eager = run_job_in(tmp_path / "eager", *arguments, "engine=eager")
        output_directory = tmp_path / f"static{replicas}"
        if IS_CUDA:  # captured base training rounds the learning rate to float32, so its weights may differ
            shutil.copytree(eager.out / "checkpoints", output_directory / "checkpoints")
        static = run_job_in(output_directory, *arguments, "engine=static", f"replicas={replicas}")
        assert eager.rows.d1.min() > 0
        for table in ("shards", "curves", "diagnostics"):
            if (eager.out / table).exists():
                assert_frame_equal(*(pd.read_parquet(run.out / table) for run in (static, eager)), check_exact=True)
        return static.stdout + static.stderr

    return compare


@pytest.mark.parametrize(
    "model",
    [
        *(["model=" + name, "stage=init"] for name in ("mlp", "smallcnn", "mobilenetv2")),
        *(pytest.param(["model=" + name, "stage=init"], marks=pytest.mark.slow) for name in ("vgg11", "resnet18")),
        [
            "model=vit_b16",
            "model._target_=tests.protocol.test_against_reference.build_shallow_vit",
            "stage.batch_size=32",
        ],
        pytest.param(["model=vit_b16", "stage.epochs=1", "stage.batch_size=32"], marks=pytest.mark.slow),
    ],
    ids=["mlp", "smallcnn", "mobilenetv2", "vgg11", "resnet18", "shallow_vit", "vit_b16"],
)
def test_backbone_matches_eager(compare_engines, model):
    assert FALLBACK not in compare_engines(*model, *SMALL, "dtype=float64", "repeats=1", ALL_BREAKS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adamw", "rmsprop", "muon"])
def test_optimizer_and_breaks_match_eager(compare_engines, optimizer, dtype):
    moments = ",mean_first_moment,mean_second_moment" if optimizer in ("adamw", "rmsprop", "muon") else ""
    breaks = f"break=[none,reset,mean,swap{moments}]"
    assert FALLBACK not in compare_engines(f"optimizer={optimizer}", f"dtype={dtype}", breaks, "stage=init")


@pytest.mark.parametrize(
    "options",
    [
        ["warmup=3", "optimizer=adamw"],
        ["horizon=2", "lag=1", "diagnostics=true"],
        ["probe.part=5", "metric=js"],
        ["regime.momentum=0", "diagnostics=true"],
        ["amp=true"],
        ["tf32=true", "clip=null"],
        ["augment.per_step=false", "augment.per_example=false"],
        [f"breaks.mean._target_={CASES}.damp_momentum"],
        ["stopping.after=2", "stopping.every=2", "stopping.half_width=1", "repeats=5"],
    ],
    ids=lambda options: options[0].partition("=")[0],
)
def test_option_matches_eager(compare_engines, options):
    assert FALLBACK not in compare_engines(f"model._target_={CASES}.build_dropout_mlp", "stage.batch_size=32", *options)


@pytest.mark.parametrize("batchnorm", ["running", "batch"])
def test_base_training_with_batchnorm_matches_eager(compare_engines, batchnorm):
    model = ["model=smallcnn", "model.batchnorm=true", "stage.batch_size=32", "stage.epochs=2"]
    assert FALLBACK not in compare_engines(*model, *SMALL, f"batchnorm={batchnorm}")


def test_captured_base_training_matches_eager(run_job_in, tmp_path):
    job = (f"model._target_={CASES}.build_dropout_mlp", "stage.batch_size=32", "repeats=1")
    eager, static = (run_job_in(tmp_path / name, *job, f"engine={name}") for name in ("eager", "static"))
    assert FALLBACK not in static.stdout + static.stderr
    actual, expected = (load_file(next((result.out / "checkpoints").iterdir())) for result in (static, eager))
    torch.testing.assert_close(actual, expected)


def test_rows_are_independent_of_replica_count(compare_engines):
    for replicas in (1, 3, 8):
        arguments = (f"model._target_={CASES}.build_dropout_mlp", "seeds=[0,1]", "repeats=7")
        assert FALLBACK not in compare_engines(*arguments, replicas=replicas)


def test_retries_match_eager(compare_engines, tmp_path):
    assert FALLBACK not in compare_engines(f"optimizer._target_={CASES}.build_overflowing_sgd", "repeats=8")
    assert set(pd.read_parquet(tmp_path / "eager" / "shards").status) == {"ok", "retried"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([f"model._target_={CASES}.Scaled", "+model.source=counter"], "changes model.call_count"),
        ([f"model._target_={CASES}.Scaled", "+model.source=random"], "Python's random generator"),
        ([f"model._target_={CASES}.build_closure_mlp"], "on the static engine"),
        ([f"optimizer._target_={CASES}.build_dampened_sgd"], "on the static engine"),
        pytest.param(
            [f"model._target_={CASES}.Scaled", "+model.source=item"],
            "synchronizing",
            marks=pytest.mark.skipif(not IS_CUDA, reason="only a CUDA capture forbids reading a value"),
        ),
    ],
    ids=["counter", "random", "closure", "dampening", "item"],
)
def test_unsupported_code_falls_back_and_reports_cause(compare_engines, arguments, cause):
    output = compare_engines(*arguments, "seeds=[0,1]")
    (message,) = (line for line in output.splitlines() if f"{FALLBACK} for the repeats" in line)
    assert cause in message


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


def list_addresses(replica):
    state = [value for optimizer in replica.update.optimizers for x in optimizer.state.values() for value in x.values()]
    return [tensor.data_ptr() for tensor in (*replica.model.state_dict().values(), *state)]


def test_repeat_has_few_operators_no_host_reads_and_fixed_addresses(run_job, monkeypatch):
    counters, capture, run_repeat = {}, GraphCache._capture, Witness.run_repeat

    def capture_uncounted(self, function):
        return _disable_current_modes_around(capture(self, function))

    def run_counted(self, repeat, *arguments):
        if repeat == 0:  # includes the eager comparison and the captures
            return run_repeat(self, repeat, *arguments)
        addresses = list_addresses(self.trainer)
        with _forbid_synchronisation(), OperatorCounter() as counters[repeat]:
            readings = run_repeat(self, repeat, *arguments)
        assert list_addresses(self.trainer) == addresses
        return readings

    monkeypatch.setattr(GraphCache, "_capture", capture_uncounted)
    monkeypatch.setattr(Witness, "run_repeat", run_counted)
    monkeypatch.setattr(StaticEngine, "verify", lambda _: None)
    job = ["model=mobilenetv2", "stage=init", "regime=resonant_strong", "break=[none,reset]", "batch_size=2"]
    run_job(*job, "probe.size=2", "engine=static", "replicas=1")
    counts = counters[1].counts
    assert counts["_foreach_copy_"] >= 36  # one for each step
    assert counts.total() <= 400, counts
    assert not {"_local_scalar_dense", "nonzero", "equal"} & set(counts)


def _disable_current_modes_around(function):
    def run_uncounted():
        with _disable_current_modes():
            return function()

    return run_uncounted


@contextmanager
def _forbid_synchronisation():
    if IS_CUDA:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if IS_CUDA:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("engine", ["eager", "static"])
def test_job_refuses_model_whose_replay_differs(run_job, engine):
    result = run_job(
        f"model._target_={CASES}.Scaled", "+model.source=iterator", "stage=init", f"engine={engine}", check=False
    )
    assert result.exit_code == 1
    assert "Replaying phase A from the snapshot changes the predictions" in result.stderr
    assert not list((result.out / "shards").glob("*.parquet"))
