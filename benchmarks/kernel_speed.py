"""Time `tangent_kernel` against torch.func and neural-tangents, or the command on the grid and at N = 10,000.

python -m benchmarks.kernel_speed [--peer PYTHON]   # PYTHON has neural-tangents; see benchmarks/kernel_peer.py
python -m benchmarks.kernel_speed --command
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.kernel_peer import time_call

# The layer sizes, N, and the minimum speed-up over torch.func.
NETWORKS = (((16, 64, 64, 4), 128, 10), ((16, 512, 512, 4), 128, 100), ((784, 256, 256, 10), 64, 1))
COMMANDS = (  # the overrides, maximum seconds and maximum bytes
    (["-m", "setting=glob(*)"], 60, float("inf")),
    (["examples=10000", "seeds=[0]"], float("inf"), 2e9),
)


def contract_jacobians(model, x):
    """Compute the Jacobian contraction of torch.func's tutorial on tangent kernels."""
    from torch.func import functional_call, jacrev, vmap

    weights = {name: value.detach() for name, value in model.named_parameters()}
    jacobians = vmap(jacrev(lambda values, row: functional_call(model, values, (row,))), (None, 0))(weights, x)
    return sum(matrix @ matrix.T for matrix in (part.flatten(0, 1).flatten(1) for part in jacobians.values()))


def time_peer(python: str, model, x) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        np.savez(input_path, x.numpy(), *(parameter.detach().numpy() for parameter in model.parameters()))
        subprocess.run([python, Path(__file__).with_name("kernel_peer.py"), input_path, output_path], check=True)
        with np.load(output_path) as result:
            return float(result["seconds"]), result["kernel"]


def time_kernels(peer: str | None) -> bool:
    import torch
    from torch import nn

    from backflow.kernel import tangent_kernel

    print(f"float32, {torch.get_num_threads()} threads, median milliseconds")
    passed = True
    for sizes, example_count, min_speedup in NETWORKS:
        torch.manual_seed(0)
        layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
        model, x = nn.Sequential(*layers[:-1]), torch.randn(example_count, sizes[0])
        seconds, kernel = time_call(partial(tangent_kernel, model, x))
        baselines = {"torch.func": (*time_call(partial(contract_jacobians, model, x)), min_speedup)}
        if peer:
            baselines["neural-tangents"] = (*time_peer(peer, model, x), 1)
        print(f"{'-'.join(map(str, sizes))}, N={example_count}: backflow {seconds * 1e3:.2f}")
        for name, (baseline_seconds, baseline_kernel, min_ratio) in baselines.items():
            np.testing.assert_allclose(kernel, baseline_kernel, atol=1e-4 * float(kernel.max()))
            ratio = baseline_seconds / seconds
            print(f"  {name} {baseline_seconds * 1e3:.2f}: {ratio:.1f} times backflow's time (minimum: {min_ratio})")
            passed &= baseline_seconds >= min_ratio * seconds
    return passed


def time_commands() -> bool:
    passed = True
    for overrides, max_seconds, max_bytes in COMMANDS:
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            command = [sys.executable, "-m", "backflow.kernel", *overrides, f"out={out}"]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            elapsed = time.perf_counter() - start
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{' '.join(overrides)}: {elapsed:.1f} s, {peak / 1e9:.2f} GB in the largest process")
        passed &= not status and elapsed < max_seconds and peak < max_bytes
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--command", action="store_true")
    options = parser.parse_args()
    sys.exit(
        0
        if (time_commands() if options.command else time_kernels(options.peer))
        else "A speed or memory limit was not met."
    )
