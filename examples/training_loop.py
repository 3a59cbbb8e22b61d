"""Measure every few hundred steps inside a plain training loop, on scikit-learn's digits.

python examples/training_loop.py
python -m backflow.aggregate out=outputs/training_loop
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import backflow


def add_noise(image: torch.Tensor) -> torch.Tensor:
    return image + 0.3 * torch.randn_like(image)


def train_and_measure(run: int, steps: int, every: int, repeats: int, out: str) -> None:
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    dataset, probe = TensorDataset(x[:1500], y[:1500]), x[1500:]

    torch.manual_seed(run)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=steps)
    draw = backflow.draw_from(dataset, a_prime=add_noise, batch_size=64, k=3, overlap=0.5)

    for step in range(1, steps + 1):
        inputs, targets = dataset[torch.randint(len(dataset), (64,))]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
        if step % every == 0:
            result = backflow.measure(model, optimizer, draw, probe, scheduler=scheduler, repeats=repeats, seed=run)
            result.save(out, name="digits-mlp", run=run, step=step)
            print(f"Run {run}, step {step}. {result}\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=3, help="number of training runs, the report's statistical unit")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--every", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=16)
    parser.add_argument("--out", default="outputs/training_loop")
    options = parser.parse_args(arguments)
    for run in range(options.runs):
        train_and_measure(run, options.steps, options.every, options.repeats, options.out)


if __name__ == "__main__":
    main()
