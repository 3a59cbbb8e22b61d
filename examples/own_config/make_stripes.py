"""Generate a small data set, to measure with the model, regime, break and metric in this directory:

python examples/own_config/make_stripes.py
python -m backflow.run --config-dir examples/own_config experiment=stripes
"""

from pathlib import Path

import numpy as np


def generate_stripes(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy grey images in 0–1. The class is the stripes' width, which no crop or flip changes."""
    labels = rng.integers(4, size=count)
    periods, phases = np.array([3, 5, 8, 16])[labels], rng.uniform(0, 2 * np.pi, count)
    waves = np.sin(2 * np.pi * np.arange(32) / periods[:, None] + phases[:, None])
    return 0.5 + 0.2 * waves[:, :, None] + rng.uniform(-0.3, 0.3, (count, 32, 32)), labels


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    (train_x, train_y), (test_x, test_y) = generate_stripes(1024, rng), generate_stripes(256, rng)
    path = Path("outputs/stripes.npz")
    path.parent.mkdir(exist_ok=True)
    np.savez(path, train_x=train_x, train_y=train_y, test_x=test_x, test_y=test_y)
    print(path)
