"""Correlations and regressions of Δ without a break on the diagnostics, momentum and overlap, across set-ups."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.regression.linear_model import OLS

from backflow.stats.cross_group import MissingData
from backflow.stats.intervals import Mean

MIN_POINTS = 4
SINGLE_INTERCEPT, BLOCK_INTERCEPTS = "one", "one for each data set × model"


def split_cohorts(groups: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each cohort's groups without a break, excluding controls, from the largest cohort to the smallest.

    A cohort is yielded with its unmodified regimes and, if any regime has overrides, again with all its regimes.
    """
    points = groups[(groups["break"] == "none") & ~groups["control"] & (groups["regime"] != "")]
    for name, cohort in sorted(points.groupby("cohort"), key=lambda item: -len(item[1])):
        unmodified = cohort[~cohort["regime_modified"]]
        if len(unmodified):
            yield name, unmodified
        if len(unmodified) < len(cohort):
            yield f"{name}, with changed regimes", cohort


def map_cohorts(groups: pd.DataFrame, analyse: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    """Apply `analyse` to each cohort. If none has enough data, raise the `MissingData` of the largest."""
    results, errors = [], []
    for name, cohort in split_cohorts(groups):
        try:
            results.append(analyse(cohort))
            results[-1].insert(0, "cohort", name)
        except MissingData as error:
            errors.append(error)
    if not results:
        raise errors[0] if errors else MissingData("jobs measured without a break, other than controls")
    return pd.concat(results, ignore_index=True)


def correlate_diagnostic(points: pd.DataFrame, diagnostic: str) -> pd.DataFrame:
    """Compute the Pearson and Spearman correlations of the set-ups' mean Δ with the column `diagnostic`."""
    points = points.dropna(subset=diagnostic)
    x, y = points[diagnostic], points["mean"]
    if len(points) < MIN_POINTS or x.nunique() < 2 or y.nunique() < 2:
        raise MissingData(f"{MIN_POINTS} comparable set-ups that differ in this diagnostic and in Δ; found {len(x)}")
    pearson = stats.pearsonr(x, y)
    low, high = pearson.confidence_interval()
    result = {"diagnostic": diagnostic, "n": len(points), "pearson": pearson.statistic, "ci_low": low, "ci_high": high}
    spearman, spearman_p = stats.spearmanr(x, y)
    if len(points) <= 8:  # use the exact test, because the approximation gives p = 0 for any monotone sequence
        spearman_p = stats.pearsonr(x.rank(), y.rank(), method=stats.PermutationMethod(n_resamples=np.inf)).pvalue
    return pd.DataFrame([result | {"pearson_p": pearson.pvalue, "spearman": spearman, "spearman_p": spearman_p}])


def select_dose_points(points: pd.DataFrame) -> pd.DataFrame:
    """Select the set-ups with aug_b=weak, and add `overlap` and `amplification` = (1 − μᵏ)/(1 − μ)."""
    points = points[points["regime.aug_b"] == "weak"]
    return points.assign(amplification=compute_amplification(points), overlap=points["regime.overlap"])


def compute_amplification(points: pd.DataFrame) -> list[float]:
    doses = zip(points["regime.momentum"], points["regime.k"], strict=True)
    return [sum(momentum**step for step in range(int(k))) for momentum, k in doses]


def fit_dose_response(points: pd.DataFrame) -> pd.DataFrame:
    """Fit Δ = α + β·amplification + γ·overlap by least squares, with one α (as in the paper) and one per block."""
    points = select_dose_points(points)
    intercepts = {SINGLE_INTERCEPT: np.ones((len(points), 1))}
    if points["block"].nunique() > 1:
        intercepts[BLOCK_INTERCEPTS] = pd.get_dummies(points["block"]).to_numpy(float)
    fits = [fit for name, columns in intercepts.items() if (fit := _fit_least_squares(points, name, columns))]
    if not fits:
        expected = f"{MIN_POINTS} comparable set-ups with aug_b=weak whose amplification and overlap are not collinear"
        raise MissingData(f"{expected}; found {len(points)}")
    return pd.DataFrame(fits)


def _fit_least_squares(points: pd.DataFrame, name: str, intercepts: np.ndarray) -> dict[str, object] | None:
    doses = points[["amplification", "overlap"]].to_numpy(float)
    design = np.hstack([doses, intercepts])
    if len(points) <= design.shape[1] or np.linalg.matrix_rank(design) < design.shape[1] or np.ptp(points["mean"]) == 0:
        return None
    fit = OLS(points["mean"].to_numpy(), design, hasconst=True).fit()
    collinearity = np.corrcoef([OLS(dose, intercepts).fit().resid for dose in doses.T])[0, 1]
    result = {"intercept": name, "n": len(points), "r_squared": fit.rsquared}
    for index, term in enumerate(("beta", "gamma")):
        result |= {term: fit.params[index], f"{term}_se": fit.bse[index], f"{term}_p": fit.pvalues[index]}
        result[f"{term}_normal_p"] = 2 * stats.norm.sf(abs(fit.tvalues[index]))  # the p-value that the paper reports
    return result | {"collinearity": collinearity, "variance_inflation": 1 / (1 - collinearity**2)}


def compare_resonant_regimes(points: pd.DataFrame) -> pd.DataFrame:
    """Run a paired t test of resonant_strong against resonant_mid, with one pair per data set and model."""
    unmodified = points[~points["regime_modified"]]
    strong, mid = (unmodified[unmodified["regime"] == name] for name in ("resonant_strong", "resonant_mid"))
    pairs = strong.merge(mid, on="block", suffixes=("", "_mid")).drop_duplicates("block")
    if len(pairs) < 2 or points["regime_modified"].any():
        raise MissingData(f"resonant_strong and resonant_mid on two data sets or models; found {len(pairs)}")
    differences = (pairs["mean"] - pairs["mean_mid"]).to_numpy()
    estimate = Mean.from_values(differences).to_columns()
    return pd.DataFrame([{"pairs": len(differences), "positive": int((differences > 0).sum()), **estimate}])
