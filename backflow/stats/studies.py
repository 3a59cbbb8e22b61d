"""Statistics of tomography and of the linearised prediction. Each function takes one study's rows."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from backflow.stats.duplicates import drop_identical_repeats
from backflow.stats.groups import assign_verdicts, estimate_delta
from backflow.stats.intervals import Repeats, add_verdicts, compute_q_values, estimate_by_key, estimate_series
from backflow.store.studies import FITS, LINEAR_PREDICTORS

IDENTITY, JOINT, SEPARATE = FITS
REPEAT_KEY = ["start_hash", "seed", "repeat"]
WITHOUT_MOMENTUM = "momentum 0"


def summarise_map(rows: pd.DataFrame, margin: float) -> pd.DataFrame:
    """Estimate Δ and its verdict for each break, second instrument and pair of first instruments."""
    key, finite = ["condition", "second", "first", "other"], rows[np.isfinite(rows["delta"])]
    distinct = drop_identical_repeats(finite, key, ["d1", "d2"])
    cells = estimate_by_key(distinct, key, ("d1", "delta"), partial(estimate_delta, margin=margin))
    cells["q"] = compute_q_values(cells, "p", ["condition"])
    degenerate = pd.Series((rows["base_quality"] == "degenerate").any(), cells.index)
    return cells.assign(verdict=assign_verdicts(cells, degenerate, "amplifies", "attenuates"))


def _average_residuals(rows: pd.DataFrame, no_momentum: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    """Average each repeat's residuals over the second instruments, for each break and for the run at momentum 0."""
    runs = dict(list(rows.groupby("condition")))
    if no_momentum is not None and (no_momentum["condition"] == "none").any():
        runs[WITHOUT_MOMENTUM] = no_momentum[no_momentum["condition"] == "none"]
    means = {run: runs[run].groupby([*REPEAT_KEY, "fit"])["residual"].mean(skipna=False) for run in runs}
    return {run: complete for run in runs if len(complete := means[run].unstack().dropna())}


def summarise_residuals(rows: pd.DataFrame, no_momentum: pd.DataFrame | None) -> pd.DataFrame:
    """Estimate each fit's held-out residual, and its ratio (`share`) to the identity's, which is the change under B."""
    runs = _average_residuals(rows, no_momentum)
    means = estimate_series(
        {(run, fit): residuals[fit] for run, residuals in runs.items() for fit in FITS}, ["run", "fit"]
    )
    shares = [Repeats.from_frame(runs[run]).estimate_ratio(fit, IDENTITY) for run, fit in means[["run", "fit"]].values]
    return means.drop(columns="p").join(pd.DataFrame(shares, columns=["share", "share_low", "share_high"]))


def contrast_residuals(rows: pd.DataFrame, no_momentum: pd.DataFrame | None) -> pd.DataFrame:
    """Estimate paired differences of residuals. joint − separate measures the dependence on the first instrument."""
    runs, values = _average_residuals(rows, no_momentum), dict[tuple[str, ...], pd.Series]()
    for run, residuals in runs.items():
        values[run, f"{JOINT} − {SEPARATE}"] = residuals[JOINT] - residuals[SEPARATE]
        values[run, f"{JOINT} − {IDENTITY}"] = residuals[JOINT] - residuals[IDENTITY]
        if WITHOUT_MOMENTUM in runs and run != WITHOUT_MOMENTUM:
            values[run, f"{JOINT} − {JOINT} at {WITHOUT_MOMENTUM}"] = residuals[JOINT] - runs[WITHOUT_MOMENTUM][JOINT]
    return add_verdicts(estimate_series(values, ["run", "contrast"]))


def summarise_predictions(rows: pd.DataFrame) -> pd.DataFrame:
    """Estimate predicted Δ − measured Δ, as `mean` with its interval, for each break, scale and predictor."""
    rows = rows.assign(error=rows["predicted"] - rows["delta"])
    columns = ("delta", "predicted", "error", "clipped_steps")
    key = ["condition", "scale", "predictor"]
    errors = estimate_by_key(rows[np.isfinite(rows["error"])], key, columns, _compare_predictions)
    errors["rank"] = errors["predictor"].map(LINEAR_PREDICTORS.index)
    return errors.sort_values(["condition", "scale", "rank"], ascending=[True, False, True]).drop(columns="rank")


def _compare_predictions(repeats: Repeats) -> dict[str, Any]:
    values, result = repeats.values, repeats.estimate_mean("error")
    for name, column in (("measured", "delta"), ("predicted", "predicted")):
        estimate = repeats.estimate_mean(column)
        result |= {name: estimate["mean"], f"{name}_low": estimate["ci_low"], f"{name}_high": estimate["ci_high"]}
    ratio = repeats.estimate_ratio("predicted", "delta")
    varied = len(values["delta"]) > 2 and np.ptp(values["delta"]) and np.ptp(values["predicted"])
    return result | {
        **dict(zip(("ratio", "ratio_low", "ratio_high"), ratio, strict=True)),
        "mean_absolute_error": pd.Series(values["error"]).abs().mean(),
        "correlation": np.corrcoef(values["delta"], values["predicted"])[0, 1] if varied else np.nan,
        "clipped_steps": pd.Series(values["clipped_steps"]).mean(),
    }
