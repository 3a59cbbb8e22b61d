"""Test and time backflow on this machine's GPU, and write one results file. Needs no network and no data set.

python -m benchmarks.gpu_check [--device cuda] [--results outputs/gpu-check.json]

With `--device cpu` it runs a subset at toy size, which tests this script.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch
from joblib import cpu_count

from benchmarks.speed import MODELS
from benchmarks.speed_gpu import format_rows, measure_speed

PROJECT_DIRECTORY = Path(__file__).parents[1]
DEVICE_TESTS = "tests/engine/test_device.py"
NUMERICAL_TESTS = (
    "tests/engine/test_static_engine.py",
    "tests/protocol/test_against_reference.py",
    "tests/jobs/test_job_rows.py",
)
MAX_TEST_PROCESSES = 8
GB_PER_TEST_PROCESS = 6


def run_tests(arguments, device):
    """The exit code of pytest, and each test's outcome."""
    environment = os.environ | {"BACKFLOW_TEST_DEVICE": device, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PROJECT_DIRECTORY), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as temporary:
        report = Path(temporary) / "junit.xml"
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "", f"--junitxml={report}", *arguments]
        exit_code = subprocess.call(command, cwd=PROJECT_DIRECTORY, env=environment)
        cases = list(ElementTree.parse(report).iter("testcase"))
    return exit_code, {f"{x.get('classname')}.{x.get('name')}": x[0].tag if len(x) else "passed" for x in cases}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--results", type=Path, default=Path("outputs/gpu-check.json"))
    options, started = parser.parse_args(arguments), time.perf_counter()
    if options.device == "cpu":
        device_name, models, overrides = "cpu", ["mlp"], ["batch_size=4", "probe.size=4", "regime.k=1"]
        tests = [f"{DEVICE_TESTS}::test_measure_negative_control_is_exactly_zero"]
    elif torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(0)
        device_name, models, overrides = properties.name, MODELS, []
        process_count = min(MAX_TEST_PROCESSES, cpu_count(), int(properties.total_memory / 1e9 / GB_PER_TEST_PROCESS))
        tests = [f"--numprocesses={process_count}", "--dist=worksteal", DEVICE_TESTS, *NUMERICAL_TESTS]
    else:
        return "PyTorch finds no CUDA device on this machine."
    exit_code, outcomes = run_tests(tests, options.device)
    results = {"device": device_name, "torch": torch.__version__, "passed": False, "tests": outcomes, "speed": []}
    try:
        results["speed"].extend(measure_speed(models, options.device, overrides))
        results["passed"] = exit_code == 0
    finally:
        results["seconds"] = time.perf_counter() - started
        options.results.parent.mkdir(parents=True, exist_ok=True)
        options.results.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print(format_rows(results["speed"]))
    verdict = "Passed" if results["passed"] else "FAILED"
    print(f"{verdict} on {device_name} in {results['seconds']:.0f} s: {options.results}")
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
