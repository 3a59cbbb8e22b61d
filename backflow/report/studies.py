"""The part of the report for tomography, the linearised prediction and curricula."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from backflow.report.formatting import format_count, format_list
from backflow.report.page import Part
from backflow.report.sections import studies as sections
from backflow.report.sections.studies import StudyResult
from backflow.report.stale_rows import describe_excluded, select_current, select_matching
from backflow.stats.labels import label_groups
from backflow.store.shards import SHARDS
from backflow.store.studies import CHANNELS, CURRICULA, MAPS, PREDICTIONS, TRANSITIONS
from backflow.store.tables import TableContents

MEASURED_COLUMNS = ("delta", "predicted", "residual", "accuracy")
MAX_FIT_EXCESS = 0.01  # relative to the fit's squared error


def build_studies_part(out: Path, margin: float) -> Part:
    tables = (MAPS, PREDICTIONS, TRANSITIONS, CHANNELS, CURRICULA)
    stored = [table.read_all(out) for table in tables]
    part = Part([problem for contents in stored for problem in contents.problems])
    if all(contents.rows.empty for contents in stored):
        return part
    shards = SHARDS.read_all(out)
    maps, predictions, transitions = (select_current(contents, shards, out) for contents in stored[:3])
    channels, curricula = select_matching(stored[3], maps), select_matching(stored[4], transitions)
    for table, contents, kept in zip(
        tables, stored, (maps, predictions, transitions, channels, curricula), strict=True
    ):
        part.cautions += describe_excluded(table, contents, kept)
    studies = {
        "Tomography": (_split_by_setup(maps, channels), lambda results: sections.build_tomography(results, margin)),
        "The linearised prediction": (_split_by_setup(predictions), sections.build_linearised),
        "Curricula": (_split_by_setup(transitions, curricula), sections.build_curriculum),
    }
    for name, (results, build_section) in studies.items():
        if results:
            part.sections.append(build_section(results))
            part.cautions += [f"{name}: {warning}" for warning in _build_warnings(results)]
    return part


def _split_by_setup(primary: TableContents, secondary: TableContents | None = None) -> list[StudyResult]:
    """Return one result for each set-up, in order of increasing `variant` length, so that parents come first."""
    if primary.rows.empty:
        return []
    settings = {group: metadata["settings"] for group, metadata in primary.metadata.items()}
    names = label_groups(primary.rows, settings).sort_values("variant", key=lambda text: text.str.len(), kind="stable")
    frames = [primary.rows, secondary.rows if secondary else primary.rows.iloc[:0]]
    return [
        StudyResult(group, label, settings[group], *(frame[frame["group"] == group] for frame in frames))
        for group, label in zip(names["group"], names["label"], strict=True)
    ]


def _build_warnings(results: list[StudyResult]) -> Iterator[str]:
    labels_by_warning: dict[str, list[str]] = {}
    for result in results:
        frames = (result.rows, result.extra_rows)
        rows = pd.concat(frames, ignore_index=True)
        excluded_count = sum((~np.isfinite(frame.filter(MEASURED_COLUMNS))).any(axis=1).sum() for frame in frames)
        unconverged = (rows.filter(["excess"]) > MAX_FIT_EXCESS).any(axis=None)
        conditions = {
            f"{format_count(excluded_count, 'row')} with non-finite values excluded": excluded_count,
            "one checkpoint, so any interval is over repeats and applies only to it": rows["start_hash"].nunique() == 1,
            "a base model that is degenerate, underfit or no better than chance": (rows["base_quality"] != "ok").any(),
            "a channel fit that is not proven to be within 1% of the optimum": unconverged,
        }
        for warning in filter(conditions.get, conditions):
            labels_by_warning.setdefault(warning, []).append(result.label)
    return (f"{warning}, in {format_list(labels)}." for warning, labels in labels_by_warning.items())
