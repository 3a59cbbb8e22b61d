"""Simulate the bias and interval coverage of `precision=`, and compare them with sequential stopping over seeds.

python -m benchmarks.precision
"""

import numpy as np
import pandas as pd
from scipy import stats

from backflow.stats.sample_size import MIN_SEEDS, Variances, optimise_sample_size

TARGET, SEEDS, REPEATS, BASE_COST = 0.01, 30, 128, 10
PILOT_SEEDS, PILOT_REPEATS = 5, 4


def simulate_coverage(between, within, cases):
    """Simulate `cases` groups with a true mean of 0 and the standard deviations `between` and `within` seeds."""
    rng = np.random.default_rng(0)

    def sample_deltas(seeds, repeats):
        return rng.normal(0, between, (seeds, 1)) + rng.normal(0, within, (seeds, repeats))

    quantiles = stats.t.ppf(0.975, np.arange(SEEDS))

    def compute_half_width(means):
        return quantiles[len(means) - 1] * means.std(ddof=1) / np.sqrt(len(means))

    records = []
    for _ in range(cases):
        pilot = pd.Series(sample_deltas(PILOT_SEEDS, PILOT_REPEATS).ravel())
        variances = Variances.from_pilot(pilot, pd.Series(pilot.index // PILOT_REPEATS))
        design = optimise_sample_size([variances], TARGET, SEEDS, REPEATS, BASE_COST)
        means = sample_deltas(SEEDS, design.repeats).mean(1)
        prefixes = (means[:seed_count] for seed_count in range(MIN_SEEDS, SEEDS))
        sequential = next((prefix for prefix in prefixes if compute_half_width(prefix) <= TARGET), means)
        planned = means[: design.seeds]
        is_covered = abs(sequential.mean()) <= compute_half_width(sequential)
        records.append((planned.mean(), compute_half_width(planned), is_covered))
    mean, width, sequential_covers = np.array(records).T
    return {
        "coverage": np.mean(np.abs(mean) <= width),
        "bias": mean.mean(),
        "bias_error": stats.sem(mean),
        "median_width_over_target": np.median(width) / TARGET,
        "within_1.5_targets": np.mean(width <= 1.5 * TARGET),
        "coverage_when_adding_seeds": sequential_covers.mean(),
    }


if __name__ == "__main__":
    deviations = [(0, 0.02), (0.005, 0.02), (0.01, 0.02), (0.02, 0.02)]
    print(pd.DataFrame({pair: simulate_coverage(*pair, cases=5000) for pair in deviations}).T.to_string())
