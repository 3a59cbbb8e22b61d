"""Training loss of the MLP on digits for each optimizer, at multiples of its configured learning rate.

Each cell is the loss over the training split after 100 clipped steps from one initialisation, in the regime `standard`.

python -m benchmarks.optimizer_rates
"""

from pathlib import Path

import pandas as pd
import torch
import yaml
from hydra.utils import call
from sklearn.datasets import load_digits
from torch.nn import functional

from backflow.library.options import to_list
from backflow.vision.backbones import mlp
from benchmarks.reference import cross_entropy, train_model

CONFIG_DIRECTORY = Path(__file__).parents[1] / "conf"
STEP_COUNT, BATCH_SIZE = 100, 64
LR_FACTORS = (0.1, 0.3, 1, 3, 10, 30)


def load_digit_images():
    images, labels = load_digits(return_X_y=True)
    x = functional.interpolate(torch.tensor(images).float().view(-1, 1, 8, 8), 32, mode="bilinear").repeat(1, 3, 1, 1)
    return (x - x.mean()) / x.std(), torch.tensor(labels)


def compute_final_loss(settings, lr, momentum, x, y):
    torch.manual_seed(0)
    model = mlp(10)
    optimizers = to_list(call(settings, model, lr, momentum))
    batches = ((x[rows], y[rows]) for rows in torch.randint(len(x), (STEP_COUNT, BATCH_SIZE)))
    train_model(model, optimizers, batches, range(STEP_COUNT), cross_entropy, clip=1.0, batchnorm="running")
    return cross_entropy(model, (x, y)).item()


def main():
    regime, data, losses = (
        yaml.safe_load((CONFIG_DIRECTORY / "regime" / "standard.yaml").read_text()),
        load_digit_images(),
        {},
    )
    for name in ("sgd", "nesterov", "adamw", "rmsprop", "muon"):
        settings = yaml.safe_load((CONFIG_DIRECTORY / "optimizer" / f"{name}.yaml").read_text())
        losses[name] = {
            f"×{factor}": compute_final_loss(settings, factor * regime["lr"], regime["momentum"], *data)
            for factor in LR_FACTORS
        }
    print(pd.DataFrame(losses).T.round(3))


if __name__ == "__main__":
    main()
