"""Measure how much each break increases the size of B's steps, on a 64–64–10 MLP on digits."""

import itertools
from functools import partial

import pandas as pd
from torch import optim

from benchmarks.digits_mlp import OptimizerFactory, build_measure

OPTIMIZERS: dict[str, list[OptimizerFactory]] = {
    "SGD": [partial(optim.SGD, lr=lr, momentum=momentum) for lr, momentum in ((0.05, 0.9), (0.005, 0.99))],
    "AdamW": [partial(optim.AdamW, lr=lr) for lr in (1e-3, 1e-2)],
}
WHOLE_STATE_BREAKS = ["reset", "mean", "swap"]
MOMENT_BREAKS = [f"{rule}_{order}_moment" for rule in WHOLE_STATE_BREAKS for order in ("first", "second")]


def main() -> None:
    frames = []
    for name, train_steps, k in itertools.product(OPTIMIZERS, (0, 100, 2000), (1, 6)):
        breaks = ["none", *WHOLE_STATE_BREAKS, *(MOMENT_BREAKS if name == "AdamW" else ())]
        for build_optimizer in OPTIMIZERS[name]:
            summary = build_measure(build_optimizer, 0, train_steps, k)(breaks=breaks, repeats=8).summary
            baseline = summary.loc[summary["break"] == "none", "d2"].item()
            frames.append(summary.assign(optimizer=name, d2_factor=summary["d2"] / baseline))
    results = pd.concat(frames).assign(inflated=lambda frame: frame["verdict"] == "inflated")
    table = results.groupby(["optimizer", "break", "inflated"])[["step_inflation", "d2_factor"]]
    print(table.agg(["count", "min", "max"]).to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    main()
