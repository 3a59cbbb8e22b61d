"""The section on methods, versions and settings."""

import pandas as pd
import scipy
import statsmodels

from backflow.report.analysis import WitnessAnalysis
from backflow.report.formatting import format_count, format_list
from backflow.report.page import Section, Table
from backflow.stats.labels import format_setting
from backflow.stats.step_size import MAX_INFLATION
from backflow.store.shards import get_versions


def build_method(analysis: WitnessAnalysis) -> Section:
    rows = analysis.shards.rows
    repeat_count = analysis.summary.groupby("group")["n"].max().sum()
    devices = rows[["device", "threads"]].drop_duplicates().itertuples(index=False)
    environments = [entry for metadata in analysis.shards.metadata.values() for entry in metadata["environments"]]
    # get_versions also works in a source tree that is not installed.
    versions = {"backflow-sgd": get_versions()["backflow-sgd"]}
    versions |= {"scipy": scipy.__version__, "statsmodels": statsmodels.__version__}
    sentences = [
        f"{format_count(rows['group'].nunique(), 'group')} with {format_count(repeat_count, 'valid repeat')} in total, "
        f"measured on {format_list(f'{device} (threads: {threads})' for device, threads in devices)}, with "
        f"{format_list(map(_format_versions, environments))}.",
        "Repeats that start from one checkpoint are not independent, so each mean and t interval is over the "
        "per-checkpoint means, and the column seeds counts checkpoints. q is the Benjamini–Hochberg value within one "
        "metric and one family: an experiment, or else the command or call that first requested the groups. A group is "
        f"negligible if every Δ is 0, or D2/D1 lies within 1 ± {analysis.margin:g} by TOST. "
        "Otherwise it amplifies or attenuates if q ≤ 0.05, and is inconclusive if not.",
        f"A group is inflated if its break increases the size of B's steps more than {MAX_INFLATION} times.",
        "The pooled columns are the paper's: a 2000-sample bootstrap over all repeats, and TOST at "
        "ε = 0.001. They are too narrow for a claim about a configuration.",
        "Δ compares two realised runs, so two draws of one augmentation also give a Δ other than 0. A placebo, with "
        "the same random augmentation for A and A′, shows how much of Δ is specific to A against A′.",
        f"Analysed with {_format_versions(versions)}.",
    ]
    settings = _list_settings(analysis)
    overview = settings.groupby("setting", as_index=False)["value"].agg(format_list, limit=8)
    columns = {name: name for name in overview}
    table = Table("settings_overview", "The values of each setting.", overview, columns, collapsed=True)
    return Section("Methods", sentences, tables=[table, Table("settings", "each set-up's settings.", settings)])


def _format_versions(packages: dict[str, str]) -> str:
    return ", ".join(f"{package} {version}" for package, version in packages.items())


def _list_settings(analysis: WitnessAnalysis) -> pd.DataFrame:
    setups = analysis.summary.drop_duplicates("setup")[["group", "setup", "label"]].itertuples(index=False)
    records = [
        (setup, label, key, format_setting(value))
        for group, setup, label in setups
        for key, value in analysis.settings[group].items()
    ]
    return pd.DataFrame(records, columns=["setup", "label", "setting", "value"])
