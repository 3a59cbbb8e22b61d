"""A repeat on the static engine against the plain loop, in float32 and with TF32. See docs/gpu.md.

python -m benchmarks.speed_gpu [--models smallcnn mobilenetv2] [--device cuda] [key=value ...]

Both run in this process, one after the other: on a GPU, only the flags that are set here affect the other's time.
"""

import argparse
import gc
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pandas as pd
import torch

from backflow.engine.static import DEFAULT_REPLICAS, StaticEngine
from benchmarks.speed import MODELS, write_data, write_weights
from benchmarks.speed_workers import BackflowWorker, ReferenceWorker, override_config, plan_job

# (convolutions, matrix products) in TF32
BASELINE_PRECISIONS = {"default": (True, False), "float32": (False, False), "tf32": (True, True)}
MIN_TIMED_S = 1.0


def time_repeats(worker, block_size):
    """Seconds per repeat, over blocks of `block_size` repeats. Each block ends by reading its distances."""
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < MIN_TIMED_S:
        worker.run_repeats(*range(count, count + block_size))
        count += block_size
    return seconds / count


def time_backflow(job, device):
    """The seconds per repeat and the peak GB, after the replicas are built."""
    with closing(BackflowWorker(job, device)) as worker:
        if not isinstance(worker.engine, StaticEngine):
            raise RuntimeError(f"{job.label} fell back to the eager engine")
        worker.run_repeats(*range(DEFAULT_REPLICAS))
        return time_repeats(worker, DEFAULT_REPLICAS), torch.cuda.memory_reserved() / 1e9


def time_baseline(job, device):
    """The seconds per repeat for each of BASELINE_PRECISIONS, with nondeterministic kernels allowed."""
    worker = ReferenceWorker(job, device)
    torch.use_deterministic_algorithms(False)
    for name, flags in BASELINE_PRECISIONS.items():
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = flags
        worker.warm_up()
        yield f"plain_{name}_s", time_repeats(worker, 1)


def measure_speed(models, device, overrides=()):
    """A row for each model: the regime `resonant_strong` under the breaks `none` and `reset`."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        common = [*write_data(directory), f"out={directory}", "regime=resonant_strong", "engine=static", *overrides]
        for model in models:
            write_weights(model, directory)
            job = plan_job([*common, f"model={model}", f"stage.checkpoint={directory / model}.pt"])
            row = {"model": model}
            for name in ("float32", "tf32"):
                row[f"{name}_s"], row[f"{name}_gb"] = time_backflow(override_config(job, tf32=name == "tf32"), device)
                gc.collect()
                torch.cuda.empty_cache()
            row.update(time_baseline(job, device))
            for name in ("float32", "tf32"):
                row[f"{name}_ratio"] = row[f"plain_{name}_s"] / row[f"{name}_s"]
                row[f"{name}_ratio_to_default"] = row["plain_default_s"] / row[f"{name}_s"]
            yield row


def format_rows(rows):
    return pd.DataFrame(rows).set_index("model").T.to_string(float_format="{:.3g}".format)


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*MODELS, "mlp"])
    parser.add_argument("--device", default="cuda")
    options, overrides = parser.parse_known_args()
    return options.models, options.device, overrides


if __name__ == "__main__":
    print(format_rows(measure_speed(*parse_arguments(__doc__))))
