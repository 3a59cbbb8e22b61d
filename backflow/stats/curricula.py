"""Statistics of the curriculum study."""

import pandas as pd

from backflow.stats.intervals import add_verdicts, estimate_by_key, estimate_series, select_finite
from backflow.store.studies import ORDERS

MOST, LEAST, RANDOM = ORDERS


def compute_flows(transitions: pd.DataFrame) -> pd.DataFrame:
    """Compute each repeat's back-flow from `stage` to `next`: the mean Δ of `stage` against each other stage."""
    flows = pd.concat(transitions.assign(stage=transitions[side]) for side in ("first", "other"))
    flows = flows.rename(columns={"second": "next", "delta": "value"})
    key = ["group", "start_hash", "seed", "repeat", "stage", "next"]
    return flows[flows["stage"] != flows["next"]].groupby(key, as_index=False)["value"].mean(skipna=False)


def _average_by_seed(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the mean accuracy by seed (rows) and by break and order (columns). A diverged run gives NaN."""
    means = runs.groupby(["start_hash", "seed", "condition", "order"])["accuracy"].mean(skipna=False)
    return means.unstack(["condition", "order"])


def summarise_accuracy(runs: pd.DataFrame) -> pd.DataFrame:
    """Estimate one study's held-out accuracy for each break and kind of order."""
    means = _average_by_seed(runs)
    cells = sorted(means, key=lambda cell: (ORDERS.index(cell[1]), cell[0]))
    return estimate_series({cell: means[cell] for cell in cells}, ["condition", "order"]).drop(columns="p")


def compute_contrasts(runs: pd.DataFrame) -> pd.DataFrame:
    """Estimate one study's accuracy differences between orders and between breaks, paired by seed."""
    means, values = _average_by_seed(runs), {}
    for condition in sorted(set(runs["condition"])):
        for order, baseline in ((MOST, LEAST), (MOST, RANDOM), (LEAST, RANDOM)):
            if (condition, order) in means and (condition, baseline) in means:
                values[f"{order} − {baseline}", condition] = means[condition, order] - means[condition, baseline]
    for order in ORDERS:
        if ("reset", order) in means and ("none", order) in means:
            values["reset − none", order] = means["reset", order] - means["none", order]
    return add_verdicts(estimate_series(values, ["contrast", "within"]))


def summarise_flows(transitions: pd.DataFrame) -> pd.DataFrame:
    return add_verdicts(estimate_by_key(select_finite(compute_flows(transitions)), ["stage", "next"]))
