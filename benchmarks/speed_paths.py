"""Data loading, start-up, sweeps, diagnostics and curves against plain code. `make bench`; see docs/speed.md.

python -m benchmarks.speed_paths
"""

import io
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.speed import time_interleaved, write_data, write_weights
from benchmarks.speed_workers import BackflowWorker, CommandWorker, ReferenceWorker, WorkerProcess, plan_job

REGIMES = ("standard", "resonant_strong", "resonant_mid", "orthogonal", "negative")
BASELINE_STARTUP = "import pandas, torch, torchvision; torch.optim.SGD(torch.nn.Linear(1, 1).parameters())"


def time_process(*arguments):
    """The seconds that a Python process takes."""
    command = [sys.executable, *arguments]
    return timeit.timeit(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL), number=1)


def time_job(*arguments):
    return time_process("-m", "backflow.run", "diagnostics=false", *arguments)


def time_data_loading(directory):
    """53,000 PNG images in parquet, like CIFAR-100. backflow's time includes planning the job."""
    rng, source = np.random.default_rng(0), directory / "parquet"
    source.mkdir()
    encoded = [io.BytesIO() for _ in range(100)]
    for buffer in encoded:
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(buffer, "png")
    for split, count in (("train", 500), ("test", 30)):
        images = [{"bytes": buffer.getvalue(), "path": None} for buffer in encoded] * count
        pd.DataFrame({"image": images, "label": list(range(100)) * count}).to_parquet(source / f"{split}.parquet")
    arguments = ["dataset=custom", f"dataset.path={source}", f"out={directory / 'loading'}"]

    def decode_with_pillow():
        for path in source.iterdir():
            np.stack([Image.open(io.BytesIO(image["bytes"])).convert("RGB") for image in pd.read_parquet(path).image])

    baseline = timeit.timeit(decode_with_pillow, number=1)
    for case in ("data, first", "data, cached"):
        with WorkerProcess(CommandWorker) as command:
            yield case, command.time_method("plan", arguments)[0], baseline


def time_startup(common):
    """A job of one tiny repeat, against the imports of a minimal training script."""
    minimal_job = [*common, "model=mlp", "stage=init", "regime=negative", "batch_size=2", "probe.size=2"]
    time_job(*minimal_job, "repeats=1")
    yield "start-up and one tiny repeat", time_job(*minimal_job, "repeats=2"), time_process("-c", BASELINE_STARTUP)


def time_sweep(common):
    """One repeat in each regime, as whole commands. The baseline is one process that loops over the regimes."""
    arguments = [*common, "repeats=1", "break=[none,reset]"]
    jobs = [plan_job([*arguments, f"regime={regime}"]) for regime in REGIMES]
    backflow_s, started = time_job("-m", "regime=glob(*)", *arguments), time.perf_counter()
    with WorkerProcess(ReferenceWorker, jobs[0], "cpu") as worker:
        for job in jobs:
            worker.time_method("set_regime", job.common.regime)
            worker.time_method("run_repeats", 0)
    yield "five-regime sweep", backflow_s, time.perf_counter() - started


def time_diagnostics_and_curves(common):
    spec = plan_job([*common, "regime=standard", "probe.size=512"])
    with (
        WorkerProcess(BackflowWorker, spec, "cpu") as backflow,
        WorkerProcess(ReferenceWorker, spec, "cpu") as baseline,
    ):
        for worker in (backflow, baseline):
            worker.time_method("warm_up")
        for case, method, argument in (
            ("diagnostics", "run_diagnostics", 0),
            ("memory curve, horizon=4", "run_curves", 4),
        ):
            seconds, _ = time_interleaved((backflow, baseline), method, lambda _, argument=argument: argument, budget=1)
            yield case, *seconds


def print_memory_growth(common, directory):
    arguments = [*common[:2], "model=mlp", "stage=init", "probe.size=256", f"out={directory / 'growth'}"]
    for seeds, repeats in (([0], 4), ([1, 2, 3, 4, 5], 20)):
        with WorkerProcess(CommandWorker) as command:
            command.time_method("run", [*arguments, f"seeds={seeds}", f"repeats={repeats}"])
            print(f"Peak memory of an MLP's job with {len(seeds)} × {repeats} repeats: {command.get_peak_gb():.2f} GB")


def main():
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        common = [*write_data(directory), f"out={directory}"]
        write_weights("mobilenetv2", directory)
        mobilenet = [*common, "model=mobilenetv2", f"stage.checkpoint={directory / 'mobilenetv2.pt'}"]
        cases = [
            *time_data_loading(directory),
            *time_startup(common),
            *time_sweep(mobilenet),
            *time_diagnostics_and_curves(mobilenet),
        ]
        table = pd.DataFrame(cases, columns=["path", "seconds", "plain"]).eval("ratio = plain / seconds")
        print(table.to_string(index=False, float_format="{:.3g}".format))
        print_memory_growth(common, directory)


if __name__ == "__main__":
    main()
