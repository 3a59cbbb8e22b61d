"""Check that a reported half-life does not depend on `lag`, on a 64–64–10 MLP trained for 100 steps on digits."""

import argparse
import itertools
from functools import partial

import pandas as pd
from torch import optim

from backflow.stats.half_lives import DECAYS, find_half_life
from benchmarks.digits_mlp import OptimizerFactory, build_measure

LAGS = (1, 4, 8)
OPTIMIZERS: dict[str, OptimizerFactory] = {
    **{f"AdamW, lr={lr}": partial(optim.AdamW, lr=lr) for lr in (5e-5, 2e-4, 2e-3, 5e-3)},
    **{f"SGD, lr={lr}": partial(optim.SGD, lr=lr, momentum=0.8) for lr in (5e-4, 2e-3, 0.05)},
    **{f"Nesterov, lr={lr}": partial(optim.SGD, lr=lr, momentum=0.9, nesterov=True) for lr in (2e-3, 0.05)},
    **{f"RMSprop, lr={lr}": partial(optim.RMSprop, lr=lr, momentum=0.9) for lr in (3e-6, 3e-4)},
}


def measure_half_lives(build_optimizer: OptimizerFactory, seed: int, repeats: int = 16) -> pd.DataFrame:
    """Return `Result.half_lives` at each lag, and `crossing`: the step at which the curve first falls to one half."""
    measure, frames = build_measure(build_optimizer, seed), []
    for lag in LAGS:
        result = measure(breaks="none", horizon=32, lag=lag, repeats=repeats)
        curve = result.curves.query("curve == 'memory'").sort_values("h")
        frames.append(result.half_lives.assign(crossing=find_half_life(*curve[["h", "relative"]].to_numpy().T)))
    return pd.concat(frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12])
    frames = []
    for (name, build_optimizer), seed in itertools.product(OPTIMIZERS.items(), parser.parse_args().seeds):
        frames.append(frame := measure_half_lives(build_optimizer, seed))
        cells = [f"{row.crossing:.2f} ({row.outcome})" for row in frame.itertuples()]
        print(f"{name}, seed {seed}: {', '.join(cells)}", flush=True)
    for has_half_life, title in ((True, "with a half-life at some lag"), (False, "without one")):
        selected = [frame["crossing"] for frame in frames if (frame["outcome"] == DECAYS).any() == has_half_life]
        factor = max((crossings.max() / crossings.min() for crossings in selected), default=float("nan"))
        print(f"{len(selected)} runs {title}: the crossing differs between lags by a factor of up to {factor:.2f}.")


if __name__ == "__main__":
    main()
