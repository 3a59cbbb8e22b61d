"""The kernel predictors' errors. Settings with one seed share their draws, so the independent unit is the seed."""

import numpy as np
import pandas as pd

from backflow.stats.intervals import Mean, estimate_ratio
from backflow.store.kernel import EMPIRICAL, KERNEL_PREDICTORS, SETTING_COLUMNS, format_setting_label

ALL_SETTINGS = "all settings"
SETTING_KEY = ["study", "setting"]


def add_labels(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the labels `setting` and `study` (data, N and lr) to rows in the schema of `GAPS`."""
    rows = rows.sort_values(["examples", "lr", *SETTING_COLUMNS, "seed"], ignore_index=True)
    data = rows.groupby("data_hash")["data"].transform("first")
    ambiguous = rows["data_hash"].groupby(data).transform("nunique") > 1  # the file changed between runs
    data = data.mask(ambiguous, data + " #" + rows["data_hash"].str[:6])
    studies = [f"{name}, N={count}, lr={lr}" for name, count, lr in zip(data, rows.examples, rows.lr, strict=True)]
    settings = [format_setting_label(*values) for values in rows[list(SETTING_COLUMNS)].to_numpy()]
    return rows.assign(study=studies, setting=settings)


def join_empirical_gaps(rows: pd.DataFrame) -> pd.DataFrame:
    """Add to each prediction its seed's `empirical` gap and its errors, predicted − empirical."""
    is_empirical = rows["predictor"] == EMPIRICAL
    empirical = rows.loc[is_empirical, ["group", "seed", "gap", "loss_bp", "loss_fa"]]
    pairs = rows[~is_empirical].merge(empirical, on=["group", "seed"], suffixes=("", "_true"))
    pairs = pairs.sort_values("predictor", key=lambda names: names.map(KERNEL_PREDICTORS.index), kind="stable")
    differences = {f"{rule}_bias": pairs[f"loss_{rule}"] - pairs[f"loss_{rule}_true"] for rule in ("bp", "fa")}
    bias = pairs["gap"] - pairs["gap_true"]
    return pairs.rename(columns={"gap_true": EMPIRICAL}).assign(bias=bias, mae=bias.abs(), **differences)


def summarise_errors(rows: pd.DataFrame) -> pd.DataFrame:
    """Estimate the gap's bias and mean absolute error, and each rule's loss bias, by setting and predictor.

    `bias_ratio` and `mae_ratio` are relative to `linear`, with Fieller's interval. Diverged predictions are included,
    because excluding them would underestimate the predictor's error.
    """
    columns = [EMPIRICAL, "gap", "bias", "mae", "bp_bias", "fa_bias"]
    units = _add_overall_means(join_empirical_gaps(rows), columns, "predictor")
    units = units.merge(units[units["predictor"] == "linear"], on=[*SETTING_KEY, "seed"], suffixes=("", "_linear"))
    records = []
    for key, seeds in units.groupby([*SETTING_KEY, "predictor"], sort=False):
        record = dict(zip([*SETTING_KEY, "predictor"], key, strict=True)) | _estimate_columns(seeds, columns)
        for column in ("bias", "mae"):
            with np.errstate(all="ignore"):
                ratio = estimate_ratio(seeds[column].to_numpy(), seeds[f"{column}_linear"].to_numpy())
            record |= zip((f"{column}_ratio", f"{column}_ratio_low", f"{column}_ratio_high"), ratio, strict=True)
        records.append(record)
    return pd.DataFrame(records)


def summarise_brackets(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the fractions of runs with `linear` ≤ empirical gap ≤ `retangent`, and with each inequality alone."""
    gaps = rows.pivot(index=[*SETTING_KEY, "seed"], columns="predictor", values="gap")
    gaps = gaps.loc[pd.MultiIndex.from_frame(rows[[*SETTING_KEY, "seed"]].drop_duplicates())]  # restore the row order
    sides = pd.DataFrame({"lower": gaps["linear"] <= gaps[EMPIRICAL], "upper": gaps[EMPIRICAL] <= gaps["retangent"]})
    units = _add_overall_means(
        sides.assign(holds=sides.all(axis=1)).astype(float).reset_index(), ["lower", "upper", "holds"]
    )
    by_setting = units.groupby(SETTING_KEY, sort=False)
    return by_setting[["holds", "lower", "upper"]].mean().assign(seeds=by_setting.size()).reset_index()


def summarise_probes(probes: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Estimate α and the gains by setting, rule and step. α excludes seeds whose kernel did not change."""
    runs = rows.loc[rows["predictor"] == EMPIRICAL, ["group", "seed", *SETTING_KEY, "window", "horizon"]]
    points = runs.merge(probes)
    points = points.assign(excess_gain=points["linear_gain"] - points["gain"])
    keys, records = [*SETTING_KEY, "window", "horizon", "rule", "step"], []
    for key, seeds in points.groupby(keys, sort=False):
        record = dict(zip(keys, key, strict=True))
        for column in ("loss", "gain", "linear_gain", "excess_gain", "alpha"):
            record |= _estimate_columns(seeds.dropna(subset=column), [column])
        records.append(record | {"linear_alpha": record["step"] / record["window"]})
    return pd.DataFrame(records)


def _add_overall_means(values: pd.DataFrame, columns: list[str], *within: str) -> pd.DataFrame:
    """Return `values` and, for a study with several settings, their mean for each seed that all settings have."""
    settings = values.groupby("study")["setting"].transform("nunique")
    shared = (settings > 1) & (values.groupby(["study", "seed"])["setting"].transform("nunique") == settings)
    means = values[shared].groupby(["study", *within, "seed"], sort=False)[columns].mean(skipna=False)
    overall = means.reset_index().assign(setting=ALL_SETTINGS)
    return pd.concat([values[[*SETTING_KEY, *within, "seed", *columns]], overall])


def _estimate_columns(seeds: pd.DataFrame, columns: list[str]) -> dict[str, float]:
    record: dict[str, float] = {"seeds": len(seeds)}
    for column in columns:
        with np.errstate(all="ignore"):
            mean = Mean.from_values(seeds[column].to_numpy(float)).to_columns()
        record |= {column: mean["mean"], f"{column}_low": mean["ci_low"], f"{column}_high": mean["ci_high"]}
    return record


def select_overall(table: pd.DataFrame) -> pd.DataFrame:
    """Select each study's `ALL_SETTINGS` rows or, if it has none, the rows of each of its settings."""
    pooled = table["setting"] == ALL_SETTINGS
    return table[pooled | ~pooled.groupby(table["study"]).transform("any")]
