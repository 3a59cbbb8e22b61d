"""`backflow.measure` against the plain loop, interleaved, on third-party models. See docs/library.md.

Each worker has a separate process with PyTorch's default settings, and starts from an optimizer that has taken a step.
A round is one call of `measure`, including validation and state restoration, under the breaks `none` and `reset`.

python -m benchmarks.speed_library [--models mlp shufflenet distilgpt2] [--repeats 1]
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import nn, optim
from torchvision.models import shufflenet_v2_x0_5

from backflow import measure
from backflow.protocol.rng import derive_seed, make_generator
from benchmarks import reference
from benchmarks.speed import time_interleaved
from benchmarks.speed_workers import BREAKS, WorkerProcess

MIN_RATIO = 1.25


def build_mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def build_shufflenet():
    return shufflenet_v2_x0_5(num_classes=10).to(memory_format=torch.channels_last)


class LanguageModel(nn.Module):
    """distilgpt2 with a row of logits for each token, as the plain loop expects."""

    def __init__(self):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.inner = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, tokens):
        return self.inner(tokens).logits.flatten(0, 1)


def sample_labelled(shape, count, generator):
    return torch.randn(count, *shape, generator=generator), torch.randint(10, (count,), generator=generator)


def sample_tokens(count, generator):
    tokens = torch.randint(50_257, (count, 17), generator=generator)
    return tokens[:, :-1], tokens[:, 1:].flatten()


@dataclass
class Case:
    model: Callable
    optimizer: Callable
    examples: Callable  # (count, generator) → (x, y)
    batch_size: int
    k: int
    probe: int
    repeats: int
    seconds: float  # rounds continue until both workers together have used this time


SGD, ADAMW = partial(optim.SGD, lr=0.01, momentum=0.9), partial(optim.AdamW, lr=5e-5)
CASES = {
    "mlp": Case(build_mlp, SGD, partial(sample_labelled, (64,)), batch_size=64, k=3, probe=256, repeats=32, seconds=4),
    "shufflenet": Case(
        build_shufflenet, SGD, partial(sample_labelled, (3, 64, 64)), 32, k=3, probe=64, repeats=32, seconds=20
    ),
    "distilgpt2": Case(LanguageModel, ADAMW, sample_tokens, batch_size=4, k=2, probe=8, repeats=8, seconds=50),
}


class Worker:
    def __init__(self, case, device):
        self.case = case
        torch.manual_seed(0)
        self.model = case.model()
        self.optimizers = self.build_optimizers(self.model)
        self.probe, _ = case.examples(case.probe, make_generator("probe"))
        batch = case.examples(case.batch_size, make_generator("warm"))
        torch.optim.swa_utils.update_bn([batch], self.model)  # or an untrained net's predictions would be constant
        reference.train_model(self.model, self.optimizers, [batch], [0], reference.cross_entropy, 1.0, "batch")
        self.model.zero_grad()

    def build_optimizers(self, model):
        return [self.case.optimizer(model.parameters())]

    def draw(self, generator):
        return [[self.case.examples(self.case.batch_size, generator) for _ in range(self.case.k)] for _ in range(3)]


class LibraryWorker(Worker):
    def run(self, seed):
        options = {"repeats": self.case.repeats, "breaks": BREAKS, "clip": 1.0, "seed": seed}
        rows = measure(self.model, self.optimizers, self.draw, self.probe, **options).rows
        return rows["d2"][rows["metric"] == "tv"].tolist()


class BaselineWorker(Worker):
    def run(self, seed):
        distances = []
        for repeat in range(self.case.repeats):
            phases = self.draw(make_generator(seed, repeat, "draw"))
            seeds = [[derive_seed(seed, repeat, phase, step) for step in range(self.case.k)] for phase in "ab"]
            for break_name in BREAKS:
                arguments = (
                    self.model,
                    self.build_optimizers,
                    phases,
                    [self.probe],
                    break_name,
                    self.optimizers,
                    seeds,
                )
                distances.append(reference.run_break(*arguments, batchnorm="batch")["tv"][1])
        return distances


def compare_workers(name, repeats):
    case = replace(CASES[name], repeats=repeats or CASES[name].repeats)
    with WorkerProcess(LibraryWorker, case, "cpu") as library, WorkerProcess(BaselineWorker, case, "cpu") as baseline:
        for started in [worker.submit(int) for worker in (library, baseline)]:  # both processes start at once
            started.result()
        (backflow_s, baseline_s), distances = time_interleaved(
            (library, baseline), "run", lambda index: index, case.seconds
        )
        row = {
            "model": name,
            "repeats": case.repeats,
            "seconds": backflow_s,
            "plain_seconds": baseline_s,
            "ratio": baseline_s / backflow_s,
        }
        row |= {"gb": library.get_peak_gb(), "plain_gb": baseline.get_peak_gb()}
    return row | {"d2_relative_gap": np.abs(np.divide(*distances) - 1).max()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--repeats", type=int, help="in a call; 1 gives its fixed cost the most weight")
    options = parser.parse_args()
    table = pd.DataFrame(compare_workers(name, options.repeats) for name in options.models)
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}, the median of the rounds")
    print(table.to_string(index=False, float_format="{:.3g}".format))
    slow_models = table["model"][table["ratio"] < MIN_RATIO]
    return f"Below {MIN_RATIO}×: {', '.join(slow_models)}" if len(slow_models) else 0


if __name__ == "__main__":
    sys.exit(main())
