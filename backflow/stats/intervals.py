"""Intervals and tests whose independent unit is the checkpoint. See docs/statistics.md."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf, nan, sqrt
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from backflow.stats.duplicates import is_within_rounding

ALPHA = 0.05


class Mean(NamedTuple):
    """Student's t inference on the mean of independent values. The standard error of fewer than two is NaN."""

    value: float
    standard_error: float
    dof: int

    @classmethod
    def from_values(cls, values: np.ndarray) -> "Mean":
        count = len(values)
        return cls(values.mean() if count else nan, values.std(ddof=1) / sqrt(count) if count > 1 else nan, count - 1)

    @property
    def half_width(self) -> float:
        return special.stdtrit(self.dof, 1 - ALPHA / 2) * self.standard_error

    def compute_p_above(self, bound: float) -> float:
        """Return the one-sided p-value for the alternative that the true mean exceeds `bound`."""
        if self.standard_error == 0:
            return 0.0 if self.value > bound else 1.0
        return special.stdtr(self.dof, (bound - self.value) / self.standard_error)

    @property
    def p(self) -> float:
        """The two-sided p-value for the null hypothesis that the true mean is 0."""
        return np.minimum(1.0, 2 * self._replace(value=abs(self.value)).compute_p_above(0))

    def to_columns(self) -> dict[str, float]:
        low, high = self.value - self.half_width, self.value + self.half_width
        return {"mean": self.value, "ci_low": low, "ci_high": high, "p": self.p}


@dataclass(frozen=True)
class Repeats:
    """The repeats of one estimate: an array for each column, and each repeat's checkpoint index, starting at 0."""

    values: dict[str, np.ndarray]
    checkpoint: np.ndarray

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Repeats":
        checkpoints = pd.factorize(frame.index.get_level_values("start_hash"))[0]
        return cls({name: frame[name].to_numpy(float) for name in frame}, checkpoints)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.checkpoint)

    def get_unit_values(self, column: str) -> np.ndarray:
        """Return the independent values: each checkpoint's mean or, with only one checkpoint, its repeats."""
        values = self.values[column]
        return np.bincount(self.checkpoint, values) / self.counts if len(self.counts) > 1 else values

    def estimate_mean(self, column: str = "value") -> dict[str, Any]:
        estimate = Mean.from_values(self.get_unit_values(column))
        return {"n": len(self.checkpoint), "seeds": len(self.counts), **estimate.to_columns()}

    def estimate_ratio(self, numerator: str, denominator: str) -> tuple[float, float, float]:
        return estimate_ratio(self.get_unit_values(numerator), self.get_unit_values(denominator))

    def compute_within_variance(self, column: str) -> float:
        """Return the variance of one repeat about its checkpoint's mean."""
        values, counts = self.values[column], self.counts
        if len(values) == len(counts):
            return nan
        means = np.bincount(self.checkpoint, values) / counts
        return np.sum((values - means[self.checkpoint]) ** 2) / (len(values) - len(counts))

    def compute_intraclass_correlation(self, column: str) -> float:
        """Return the fraction of one repeat's variance that lies between checkpoints, from a one-way ANOVA."""
        values, counts = self.values[column], self.counts
        repeat_count, seed_count = len(values), len(counts)
        if seed_count < 2 or repeat_count == seed_count or np.ptp(values) == 0:
            return nan
        means, within = self.get_unit_values(column), self.compute_within_variance(column)
        mean_square = np.sum(counts * (means - values.mean()) ** 2) / (seed_count - 1)
        effective_count = (repeat_count - np.sum(counts**2) / repeat_count) / (seed_count - 1)
        between = max(0.0, (mean_square - within) / effective_count)
        return between / (between + within)


def select_finite(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows whose `value` is NaN or infinite, for example after an overflow."""
    return rows[np.isfinite(rows["value"])]


def estimate_by_key(
    rows: pd.DataFrame,
    by: Sequence[str],
    columns: Sequence[str] = ("value",),
    analyse: Callable[[Repeats], dict[str, Any]] = Repeats.estimate_mean,
) -> pd.DataFrame:
    """Group `rows` by the columns `by`, and return one row per group: the result of `analyse` on its `columns`."""
    arrays = {column: rows[column].to_numpy(float) for column in columns}
    checkpoints = pd.factorize(rows["start_hash"], sort=True)[0]

    def analyse_rows(indices: np.ndarray) -> dict[str, Any]:
        renumbered = np.unique(checkpoints[indices], return_inverse=True)[1]
        return analyse(Repeats({column: array[indices] for column, array in arrays.items()}, renumbered))

    partitions = list(rows.groupby(list(by)).indices.values())
    keys = rows[list(by)].iloc[[indices[0] for indices in partitions]].reset_index(drop=True)
    results = pd.DataFrame([analyse_rows(indices) for indices in partitions or [np.arange(0)]])
    return pd.concat([keys, results.iloc[: len(partitions)]], axis=1)


def estimate_series(values: Mapping[Any, pd.Series], names: Sequence[str]) -> pd.DataFrame:
    """Estimate the mean of each series' finite values, by `start_hash`. `names` are the columns for its key."""
    records = []
    for key, series in values.items():
        if len(finite := series[np.isfinite(series)]):
            estimate = Repeats.from_frame(finite.to_frame("value")).estimate_mean()
            records.append(dict(zip(names, key, strict=True)) | estimate)
    return pd.DataFrame(records, columns=[*names, "n", "seeds", "mean", "ci_low", "ci_high", "p"])


def add_verdicts(estimates: pd.DataFrame, family: Sequence[str] = ()) -> pd.DataFrame:
    """Add `q` and a `verdict` (positive, negative or inconclusive) for a quantity without an equivalence margin.

    Equal values other than 0 give no estimate of the variance, and so no interval and no test.
    """
    is_constant = is_within_rounding(*estimates[["ci_low", "ci_high"]].to_numpy(float).T) & (estimates["mean"] != 0)
    estimates = estimates.assign(**{name: estimates[name].mask(is_constant) for name in ("ci_low", "ci_high", "p")})
    q = compute_q_values(estimates.assign(single_family=0), "p", family or ["single_family"])
    sign = np.where(estimates["mean"] > 0, "positive", "negative")
    return estimates.assign(q=q, verdict=np.where(q <= ALPHA, sign, "inconclusive"))


def estimate_ratio(numerator: np.ndarray, denominator: np.ndarray) -> tuple[float, float, float]:
    """Return mean(numerator) / mean(denominator) for paired values, and the bounds of Fieller's interval.

    The interval contains every r for which a t test does not reject mean(numerator − r·denominator) = 0. It is
    unbounded if mean(denominator) does not differ significantly from 0.
    """
    divisor = Mean.from_values(denominator)
    if not len(denominator) or divisor.value == 0:
        return nan, nan, nan
    ratio = numerator.mean() / divisor.value
    if len(denominator) < 2:
        return ratio, nan, nan
    # Solve for r − ratio, which avoids cancellation when the two arrays are almost proportional.
    quantile = special.stdtrit(divisor.dof, 1 - ALPHA / 2)
    covariance = np.cov(numerator - ratio * denominator, denominator) * quantile**2 / len(denominator)
    curvature = divisor.value**2 - covariance[1, 1]
    if curvature <= 0:
        return ratio, -inf, inf
    root = sqrt(covariance[0, 1] ** 2 + curvature * covariance[0, 0])
    return ratio, ratio + (-covariance[0, 1] - root) / curvature, ratio + (-covariance[0, 1] + root) / curvature


def compute_tost_p(values: np.ndarray, margins: np.ndarray | float) -> float:
    """Return the TOST p-value for |mean(values)| < mean(margins). An array of margins is paired with `values`."""
    return np.max([Mean.from_values(margins + sign * values).compute_p_above(0) for sign in (1, -1)])


def compute_bootstrap_interval(values: np.ndarray, samples: int = 2000) -> tuple[float, float]:
    """Return the seeded percentile bootstrap interval of the mean. It does not depend on the order of `values`."""
    if len(values) < 2:
        return nan, nan
    batch = max(1, 2**17 // len(values))  # the number of resamples that fit in the CPU cache
    data, rng = (np.sort(values),), np.random.default_rng(0)
    result = stats.bootstrap(data, np.mean, n_resamples=samples, batch=batch, method="percentile", rng=rng)
    return result.confidence_interval


def compute_q_values(frame: pd.DataFrame, column: str, family: Sequence[str]) -> np.ndarray:
    """Apply the Benjamini–Hochberg correction within each family. Rows without a p-value are excluded and get NaN."""
    p = frame[column].to_numpy(float)
    q = np.full(len(p), nan)
    for indices in frame.groupby(list(family)).indices.values():
        tested = indices[~np.isnan(p[indices])]
        q[tested] = stats.false_discovery_control(p[tested])
    return q
