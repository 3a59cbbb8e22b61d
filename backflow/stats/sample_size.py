"""The numbers of seeds and repeats for a target interval width, estimated from a pilot. See docs/speed.md."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from backflow.stats.intervals import Mean

MIN_SEEDS = 3
MAX_SEARCH_REPEATS = 100_000


class Variances(NamedTuple):
    between: float  # the variance of the checkpoints' true means
    within: float  # the variance of one repeat about its checkpoint's mean

    @classmethod
    def from_pilot(cls, deltas: pd.Series, seeds: pd.Series) -> "Variances":
        """Estimate both variances. A small pilot can underestimate `between`, so its standard error is its minimum."""
        by_seed = deltas.groupby(seeds)
        within = by_seed.var().mean()
        noise = within * (1 / by_seed.count()).mean()
        floor = noise * np.sqrt(2 / max(1, by_seed.ngroups - 1))
        return cls(np.maximum(by_seed.mean().var() - noise, floor), within)

    def half_width(self, seeds: np.ndarray | int, repeats: np.ndarray | int) -> np.ndarray:
        """Return the expected half-width of the default 95% interval."""
        error = np.sqrt((self.between + self.within / repeats) / seeds)
        return np.asarray(Mean(0, error, seeds - 1).half_width)


class SampleSize(NamedTuple):
    seeds: int
    repeats: int
    half_width: float  # the largest expected half-width of any group; NaN if the pilot is too small


def optimise_sample_size(
    groups: Sequence[Variances], target: float, seeds: int, repeats: int, base_cost: float
) -> SampleSize:
    """Return the cheapest size that meets `target` in every group or, if none does, the maximum `seeds` and `repeats`.

    `base_cost` is the cost of training one checkpoint, in units of one repeat.

    >>> optimise_sample_size([Variances(0.01**2, 0.02**2)], 0.01, seeds=40, repeats=128, base_cost=10)[:2]
    (9, 6)
    """
    seed_counts, repeat_counts = np.mgrid[MIN_SEEDS : seeds + 1, 1 : min(repeats, MAX_SEARCH_REPEATS) + 1]
    widths = np.max([group.half_width(seed_counts[:, :1], repeat_counts) for group in groups], axis=0)
    costs = np.where(widths <= target, seed_counts * (base_cost + repeat_counts), np.inf)
    best = costs.argmin() if np.isfinite(costs).any() else -1
    return SampleSize(int(seed_counts.flat[best]), int(repeat_counts.flat[best]), float(widths.flat[best]))
