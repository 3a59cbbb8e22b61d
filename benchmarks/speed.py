"""A repeat and base training, in backflow and in the plain loop, interleaved. `make bench`; see docs/speed.md.

python -m benchmarks.speed [--models smallcnn mobilenetv2] [--regimes standard]
"""

import argparse
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import gmean
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from backflow.engine.cpu.matmul import linear
from backflow.vision import backbones
from benchmarks.speed_workers import BREAKS, BackflowWorker, ReferenceWorker, WorkerProcess, plan_job

MODELS = ("smallcnn", "mobilenetv2", "vgg11", "resnet18", "vit_b16")
CLASSES = 100
CASE_BUDGET_S = 20  # rounds continue until both workers together have used this time


def write_data(directory):
    """Blocks of random colour. The content of an image does not affect the time."""
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 10_000), ("test", 2000)):
        arrays[f"{split}_x"] = rng.integers(256, size=(count, 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
        arrays[f"{split}_y"] = np.arange(count) % CLASSES
    np.savez(directory / "images.npz", **arrays)
    return ["dataset=custom", f"dataset.path={directory / 'images.npz'}", "seeds=[0]"]


def write_weights(name, directory):
    """An untrained model whose predictions depend on its input. Returns the FLOPs of one example's forward pass."""
    torch.manual_seed(0)
    model, images = getattr(backbones, name)(CLASSES), functional.interpolate(torch.randn(64, 3, 4, 4), 32)
    [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1].reset_parameters()
    torch.optim.swa_utils.update_bn([images], model)
    torch.save(model.state_dict(), directory / f"{name}.pt")
    with FlopCounterMode(display=False) as counter:
        model(images[:2])
    return counter.get_total_flops() / 2


def measure_gemm_rate():
    """FLOP/s of the faster of this machine's matrix products."""
    x = torch.randn(2048, 2048)
    products = (functional.linear, linear)
    return 2 * 2048**3 / min(min(timeit.repeat(lambda f=f: f(x, x)[0, 0].item(), number=1)) for f in products)


def time_interleaved(workers, method, get_argument, budget):
    """Each worker's median seconds and last result. `get_argument` maps the round's index to the argument."""
    rounds = []
    while sum(seconds for timings in rounds for seconds, _ in timings) < budget:
        rounds.append([worker.time_method(method, get_argument(len(rounds))) for worker in workers])
    return np.median([[seconds for seconds, _ in timings] for timings in rounds], axis=0), [
        result for _, result in rounds[-1]
    ]


def compare_workers(job, flops, with_base):
    with WorkerProcess(BackflowWorker, job) as backflow, WorkerProcess(ReferenceWorker, job) as baseline:
        workers = (backflow, baseline)
        for worker in workers:
            worker.time_method("warm_up")
        (backflow_s, baseline_s), distances = time_interleaved(
            workers, "run_repeats", lambda index: index, CASE_BUDGET_S
        )
        config = job.common
        flop_count = 2 * (1 + len(BREAKS)) * (3 * config.regime.k * config.batch_size + config.probe.size) * flops
        row = {
            "seconds": backflow_s,
            "plain_seconds": baseline_s,
            "ratio": baseline_s / backflow_s,
            "gflop_s": flop_count / backflow_s / 1e9,
        }
        row |= {"gb": backflow.get_peak_gb(), "plain_gb": baseline.get_peak_gb()}
        row["d2_relative_gap"] = np.abs(np.divide(*distances) - 1).max()
        if with_base:
            for worker in workers:
                worker.time_method("start_pretraining")
                worker.time_method("run_pretraining_steps", 2)
            (backflow_s, baseline_s), _ = time_interleaved(
                workers, "run_pretraining_steps", lambda _: 2, CASE_BUDGET_S / 4
            )
            row["base_ratio"] = baseline_s / backflow_s
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*MODELS, "mlp"])
    parser.add_argument("--regimes", nargs="+", default=["standard", "resonant_strong"])
    options, rows = parser.parse_args(), []
    rate = measure_gemm_rate() / 1e9
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}, GEMM {rate:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        common = [*write_data(directory), f"out={directory}"]
        for model in options.models:
            flops = write_weights(model, directory)
            for regime in options.regimes:
                job = plan_job(
                    [*common, f"model={model}", f"regime={regime}", f"stage.checkpoint={directory / model}.pt"]
                )
                row = compare_workers(job, flops, with_base=regime == options.regimes[0])
                rows.append({"model": model, "regime": regime, **row, "share_of_gemm": row["gflop_s"] / rate})
                print(f"{model} {regime}: {row['ratio']:.2f}×", flush=True)
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.3g}".format, na_rep=""))
    print(f"Geometric mean of the ratios: {gmean(table.ratio):.2f}×")


if __name__ == "__main__":
    main()
