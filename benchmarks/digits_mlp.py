"""A 64–64–10 MLP on digits, set up for `backflow.measure`. The benchmarks of the statistics' thresholds share it."""

from collections.abc import Callable
from functools import partial

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn, optim

import backflow

TRAIN_SIZE, BATCH_SIZE = 1500, 64
OptimizerFactory = Callable[..., optim.Optimizer]


def build_measure(build_optimizer: OptimizerFactory, seed: int, train_steps: int = 100, k: int = 3) -> partial:
    """Train the MLP, and return `backflow.measure` bound to it. Each phase is `k` steps on one random batch."""
    images, labels = load_digits(return_X_y=True)
    inputs, targets = torch.tensor(images / 16).float(), torch.tensor(labels)

    def sample_batch(generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        indices = torch.randint(TRAIN_SIZE, (BATCH_SIZE,), generator=generator)
        return inputs[indices], targets[indices]

    def draw_phases(generator: torch.Generator) -> tuple:
        return tuple([sample_batch(generator)] * k for _ in range(3))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        optimizer = build_optimizer(model.parameters())
        for batch_inputs, batch_targets in (sample_batch() for _ in range(train_steps)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch_inputs), batch_targets).backward()
            optimizer.step()
    probe = inputs[TRAIN_SIZE:]
    return partial(backflow.measure, model, optimizer, draw_phases, probe, fresh=sample_batch, metrics="tv", seed=seed)
