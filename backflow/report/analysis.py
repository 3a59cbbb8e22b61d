"""The lazily computed statistics that the back-flow sections share."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from backflow.stats import paired
from backflow.stats.cross_group import add_design
from backflow.stats.curves import summarise_curves
from backflow.stats.diagnostics import summarise_diagnostics
from backflow.stats.groups import sort_metrics, summarise
from backflow.stats.half_lives import estimate_half_lives
from backflow.stats.labels import GroupSettings, label_groups
from backflow.store.shards import get_families
from backflow.store.tables import TableContents


@dataclass
class WitnessAnalysis:
    shards: TableContents
    diagnostic_rows: pd.DataFrame
    curve_rows: pd.DataFrame
    margin: float
    compare: str | None = None

    @cached_property
    def settings(self) -> GroupSettings:
        return {group: metadata["settings"] for group, metadata in self.shards.metadata.items()}

    @cached_property
    def summary(self) -> pd.DataFrame:
        return summarise(self.shards.rows, self.margin, self.settings, get_families(self.shards))

    @cached_property
    def metric(self) -> str:
        """The metric that figures and text use."""
        return sort_metrics(self.summary["metric"])[0]

    @cached_property
    def groups(self) -> pd.DataFrame:
        """The summary's rows for `metric`, with their `label_parts` and the columns of `add_design`."""
        label_parts = label_groups(self.shards.rows, self.settings)[["group", "label_parts"]]
        return add_design(self.select_metric(self.summary).merge(label_parts), self.settings)

    @cached_property
    def valid_groups(self) -> pd.DataFrame:
        """The groups for cross-group analyses: those with a mean, no degenerate base model and no inflated steps."""
        return self.groups[(self.groups["n"] > 0) & ~self.groups["verdict"].isin(["degenerate", "inflated"])]

    @cached_property
    def effects(self) -> pd.DataFrame:
        return paired.estimate_break_effects(self.shards.rows, self.summary, self.margin)

    @cached_property
    def comparison(self) -> pd.DataFrame:
        return paired.compare_groups(self.shards.rows, self.summary, self.settings, self.compare or "", self.margin)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """`comparison` for its first metric, with a `label` that names both set-ups of each pair."""
        pairs = self.comparison[self.comparison["metric"].isin(sort_metrics(self.comparison["metric"])[:1])]
        return pairs.assign(label="(" + pairs["label"] + ") − (" + pairs["label_other"] + ")")

    @cached_property
    def diagnostics(self) -> pd.DataFrame:
        return self.add_names(summarise_diagnostics(self.diagnostic_rows))

    @cached_property
    def curves(self) -> pd.DataFrame:
        return self.add_names(summarise_curves(self.curve_rows))

    @cached_property
    def half_lives(self) -> pd.DataFrame:
        return self.add_names(estimate_half_lives(self.curve_rows))

    def select_metric(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame[frame["metric"] == self.metric]

    def add_names(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Add the names of each `group`, and sort into display order. The frame's own `label` is renamed `point`."""
        names = self.summary.drop_duplicates("group")[["group", "label", "regime", "optimizer", "break"]]
        return names.merge(frame.rename(columns={"label": "point"}), on="group")

    def drop_controls(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame[~frame["group"].isin(self.groups.loc[self.groups["control"], "group"])]
