"""Time neural-tangents' structured derivatives for benchmarks/kernel_speed.py. It needs a separate environment:

python3.11 -m venv peer
peer/bin/pip install neural-tangents==0.6.5 jax==0.4.23 jaxlib==0.4.23 tensorflow==2.15.1 tf2jax==0.3.6 \\
    numpy==1.26.4 scipy==1.12.0
python -m benchmarks.kernel_speed --peer peer/bin/python
"""

import os
import sys
import time

import numpy as np


def time_call(compute, min_seconds=1.5):
    """Return the median seconds per call, excluding a first call that may compile, and the result."""
    result, times = compute(), []
    while len(times) < 3 or sum(times) < min_seconds:
        start = time.perf_counter()
        compute()
        times.append(time.perf_counter() - start)
    return float(np.median(times)), result


def main(input_path: str, output_path: str) -> None:
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", JAX_PLATFORMS="cpu")
    import jax
    import neural_tangents

    def forward(layers, x):
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    x, *arrays = np.load(input_path).values()
    x, layers = jax.device_put((x, [(w.T.copy(), b) for w, b in zip(arrays[::2], arrays[1::2], strict=True)]))
    compute_kernel = jax.jit(neural_tangents.empirical_ntk_fn(forward, trace_axes=(), vmap_axes=0, implementation=3))
    elapsed, kernel = time_call(lambda: compute_kernel(x, None, layers).block_until_ready())
    example_major = np.asarray(kernel).transpose(0, 2, 1, 3)
    np.savez(output_path, seconds=elapsed, kernel=example_major.reshape(len(x) * kernel.shape[2], -1))


if __name__ == "__main__":
    main(*sys.argv[1:])
