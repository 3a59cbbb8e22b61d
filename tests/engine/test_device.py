"""Each entry point on the device in BACKFLOW_TEST_DEVICE. `make gpu-check` runs these tests on CUDA."""

import copy
import json
import os

import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn
from torchvision.models import mobilenet_v2

import backflow
import backflow.kernel.__main__
from benchmarks import gpu_check, reference
from tests.conftest import restore_process_settings

DEVICE = os.environ.get("BACKFLOW_TEST_DEVICE", "cpu")
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="compares a GPU with the CPU; run by `make gpu-check`")


def build_convnet():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Dropout(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))


def start_training(model, batch_size, dtype=torch.float32):
    """An optimizer that has taken one step, and three batches on the CPU."""
    batches = [(torch.randn(batch_size, 3, 32, 32, dtype=dtype), torch.randint(4, (batch_size,))) for _ in range(3)]
    optimizer = torch.optim.SGD(model.to(DEVICE, dtype).parameters(), 0.05, momentum=0.9)
    torch.optim.swa_utils.update_bn(batches, model, DEVICE)
    reference.cross_entropy(model, [tensor.to(DEVICE) for tensor in batches[0]]).backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer, batches


@pytest.mark.parametrize("build_model", [build_convnet, pytest.param(mobilenet_v2, marks=requires_gpu)])
def test_measure_negative_control_is_exactly_zero(build_model):
    torch.manual_seed(0)
    model = build_model()
    optimizer, (a, b, probe) = start_training(model, 4 if DEVICE == "cpu" else 256)
    rows = backflow.measure(model, optimizer, lambda _: ([a, a], [a, a], [b, b]), probe[0], repeats=2).rows
    assert len(rows) == 18
    assert not rows[["d1", "d2", "delta"]].to_numpy().any()
    assert not torch.are_deterministic_algorithms_enabled()


def test_measure_matches_reference_and_restores_state():
    torch.manual_seed(0)
    model = build_convnet()
    model[6].p = 0
    optimizer, batches = start_training(model, 4, torch.float64)
    phases, probe = [[batch] * 2 for batch in batches], batches[0][0]
    get_rng_state = torch.get_rng_state if DEVICE == "cpu" else torch.cuda.get_rng_state
    weights, rng_state = copy.deepcopy(model.state_dict()), get_rng_state()
    rows = backflow.measure(model, optimizer, lambda _: phases, probe, repeats=1, breaks="mean", metrics="tv").rows
    assert torch.equal(get_rng_state(), rng_state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    phases = [[[tensor.to(DEVICE) for tensor in batch] for batch in phase] for phase in phases]
    options = {"optimizers": [optimizer], "clip": None, "batchnorm": "batch"}
    expected = reference.run_break(model, None, phases, [probe.to(DEVICE)], "mean", **options)["tv"]
    assert rows[["d1", "d2"]].iloc[0].tolist() == pytest.approx(expected, rel=1e-9)


@requires_gpu
def test_job_matches_cpu_job(run_job_in, tmp_path):
    job = ("model=smallcnn", "stage=init", "dtype=float64", "regime=resonant_strong", "diagnostics=true")
    gpu, cpu = (run_job_in(tmp_path / device, *job, f"device={device}") for device in (DEVICE, "cpu"))
    assert set(gpu.rows.device) == {"cuda"}
    assert gpu.rows.d2.tolist() == pytest.approx(cpu.rows.d2.tolist(), rel=1e-5)
    actual, expected = (pd.read_parquet(result.out / "diagnostics").value.tolist() for result in (gpu, cpu))
    assert actual == pytest.approx(expected, abs=1e-6)


@requires_gpu
def test_several_workers_match_one(run_job_in, tmp_path):
    sweep = ("-m", "regime=standard,resonant_strong", "model=smallcnn", "seeds=[0,1]")
    parallel = run_job_in(tmp_path / "parallel", *sweep, "workers=2").rows
    for regime in ("standard", "resonant_strong"):
        serial = run_job_in(tmp_path / "serial", f"regime={regime}", *sweep[2:]).rows
    assert set(parallel.device) == {"cuda"}
    assert_frame_equal(parallel, serial, check_exact=True)


@requires_gpu
@pytest.mark.parametrize(
    ("study", "table"),
    [
        (["experiment=tomography", "~arms", "tomography.first=[color,blur]", "tomography.second=[weak]"], "tomography"),
        (["experiment=linearised"], "linearised"),
        (["experiment=curriculum", "curriculum.stages=[weak,color]", "curriculum.steps=2"], "transitions"),
    ],
    ids=["tomography", "linearised", "curriculum"],
)
def test_study_matches_cpu_study(run_job_in, tmp_path, study, table):
    job = (*study, "stage=init", "regime.k=2", "dtype=float64")
    results = [run_job_in(tmp_path / device, *job, f"device={device}") for device in (DEVICE, "cpu")]
    actual, expected = (pd.read_parquet(result.out / table).d2.tolist() for result in results)
    assert actual == pytest.approx(expected, rel=1e-5)


@requires_gpu
def test_kernel_job_matches_cpu_job(tmp_path):
    for device in (DEVICE, "cpu"):
        with restore_process_settings():
            assert backflow.kernel.__main__.main(["seeds=[0,1]", f"device={device}", f"out={tmp_path / device}"]) == 0
    actual, expected = (pd.read_parquet(tmp_path / device / "kernel") for device in (DEVICE, "cpu"))
    assert_frame_equal(actual, expected, rtol=1e-6, atol=1e-9)


@requires_gpu
def test_dry_run_estimates_cost(run_job):
    result = run_job("model=smallcnn", "dry_run=true")
    assert "hours" in result.stdout


@pytest.mark.skipif("BACKFLOW_TEST_DEVICE" in os.environ, reason="already inside the GPU check")
def test_gpu_check_runs_on_cpu(tmp_path):
    with restore_process_settings():
        assert gpu_check.main(["--device=cpu", f"--results={tmp_path / 'results.json'}"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["passed"] and "passed" in results["tests"].values()
    assert [row["model"] for row in results["speed"]] == ["mlp"]
    assert results["speed"][0]["float32_ratio"] > 0
