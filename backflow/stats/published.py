"""The paper's results and settings, for comparison with measured groups.

published_tv.csv is Table 6, and REGIMES is Table 1, of Sevetlidis and Pavlidis, "Process-Tensor Tomography of SGD:
Measuring Non-Markovian Memory via Back-Flow of Distinguishability", arXiv:2601.16563.
"""

from importlib.resources import files

import numpy as np
import pandas as pd
from scipy import stats

from backflow.stats.intervals import ALPHA
from backflow.stats.labels import GroupSettings, Record, find_overrides, format_setting, is_unclipped

CITATION = "Sevetlidis and Pavlidis, Process-Tensor Tomography of SGD, arXiv:2601.16563"
MATCH_KEY = ["dataset", "model", "regime", "stage", "break", "metric"]

REGIME_FIELDS = ("k", "lr", "momentum", "aug_a", "aug_a_prime", "aug_b", "overlap", "same_classes")
REGIMES = {
    "standard": (3, 0.02, 0.9, "weak", "color", "weak", 0.5, True),
    "resonant_strong": (6, 0.03, 0.99, "color", "blur", "weak", 1.0, True),
    "resonant_mid": (6, 0.03, 0.95, "color", "blur", "weak", 0.75, True),
    "orthogonal": (6, 0.03, 0.99, "color", "blur", "blur", 0.0, False),
    "negative": (1, 0.005, 0.0, "none", "none", "none", 0.0, False),
}
# The paper's settings, and this project's defaults for those that the paper does not specify.
PROTOCOL = {
    "stage.epochs": 3,
    "stage.batch_size": 128,
    "stage.lr": 0.1,
    "stage.momentum": 0.9,
    "stage.weight_decay": 5e-4,
    "stage.clip": 1.0,
    "optimizer.weight_decay": 1e-4,
    "batch_size": 256,
    "probe.size": 2000,
    "clip": 1.0,
    "batchnorm": "running",
    "dtype": "float32",
    "amp": False,
    "tf32": False,
    "augment.per_example": True,
    "augment.per_step": True,
    "augment.shared_crop": False,
    "warmup": 0,
}
# Settings that add variance to a repeat and leave the expected Δ unchanged.
UNBIASED_KEYS = ("probe.part",)


def get_paper_settings(regime: str) -> Record:
    return PROTOCOL | {f"regime.{field}": value for field, value in zip(REGIME_FIELDS, REGIMES[regime], strict=True)}


def load_published_groups() -> tuple[pd.DataFrame, GroupSettings]:
    """Return Table 6 in the layout of groups.csv, and its groups' settings.

    Its intervals are pooled, so `sd`, the standard deviation that they imply, is over the repeats of all seeds.
    """
    with files("backflow.stats").joinpath("published_tv.csv").open("rb") as stream:
        table = pd.read_csv(stream)
    setup = table["dataset"] + " · " + table["model"] + " · " + table["regime"]
    table = table.assign(group=setup + " · " + table["break"], setup=setup, label=setup, variant="")
    settings = dict(zip(table["group"], map(get_paper_settings, table["regime"]), strict=True))
    standard_error = (table["ci_high"] - table["ci_low"]) / 2 / stats.norm.isf(ALPHA / 2)
    return table.assign(metric="tv", optimizer="sgd", sd=standard_error * np.sqrt(table["n"])), settings


def join_published(summary: pd.DataFrame, settings: GroupSettings) -> pd.DataFrame:
    """Join groups to Table 6 by name.

    `differs` lists the settings that are not the paper's. `differs_count` counts those that can change the mean.
    """
    values = ["mean", "ci_low", "ci_high", "n", "sd"]
    published = load_published_groups()[0].set_index(MATCH_KEY)[values].add_prefix("published_").reset_index()
    matched = summary.merge(published, on=MATCH_KEY)
    differences = [_list_differences(group, settings[group["group"]]) for group in matched.to_dict("records")]
    return matched.assign(
        differs=[", ".join(texts.values()) for texts in differences],
        differs_count=[len(texts.keys() - UNBIASED_KEYS) for texts in differences],
    )


def _list_differences(group: Record, settings: Record) -> dict[str, str]:
    """Return the display text, by key, of each setting that differs from the paper's."""
    published = get_paper_settings(group["regime"])
    differences = {} if group["optimizer"] == "sgd" else {"optimizer": f"optimizer={group['optimizer']} (paper: sgd)"}
    if is_unclipped(settings):
        differences["stage.clip"] = "stage.clip=null"
    for key, value in published.items():
        if key in settings and settings[key] != value:
            differences[key] = f"{key}={format_setting(settings[key])} (paper: {format_setting(value)})"
    # Model and optimizer arguments are always stored, so list only overrides. Other keys are omitted at their default.
    overrides = find_overrides(group["variant"], settings)
    for key in sorted(settings.keys() - published.keys()):
        if key in overrides or key.partition(".")[0] not in ("data", "model", "optimizer"):
            differences[key] = f"{key}={format_setting(settings[key])}"
    return differences
