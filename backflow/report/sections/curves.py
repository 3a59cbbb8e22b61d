"""Sections on the memory and persistence curves, and on Δ during training."""

from functools import partial

import pandas as pd

from backflow.report.analysis import WitnessAnalysis
from backflow.report.figures import curves as figures
from backflow.report.figures import style
from backflow.report.page import Section, Table
from backflow.report.sections.common import INTERVAL, paginate_plots
from backflow.stats.labels import GroupSettings, Record, label_groups
from backflow.store.filesystem import hash_json, slugify
from backflow.store.library_groups import AT_STEP_PREFIX, omit_settings

PANELS_PER_FIGURE = 9


def build_curves(analysis: WitnessAnalysis) -> Section | None:
    if analysis.curves.empty:
        return None
    section, points = Section("Memory duration"), analysis.select_metric(analysis.curves)
    caption = (
        "Memory: after h further steps, the break mean makes the two optimizers' states equal. The curve is the "
        "resulting decrease in distance a fixed lag later. Only this curve measures the duration of the optimizer's "
        "memory. If the relative curve is an exponential decay, it crosses the dashed line at the half-life. Bands "
        "are 95% intervals."
    )
    section.figures += paginate_plots("memory", caption, _add_pages(analysis, points), "page", 1, figures.plot_memory)
    caption = (
        "Persistence: the distance between the branches during further shared steps. It mostly reflects the curvature "
        "of the loss; only the memory curve measures the duration of the optimizer's memory. Bands are 95% intervals."
    )
    persistence = points[points["curve"] == "persistence"]
    draw = partial(figures.plot_persistence, by_break=style.style_breaks(persistence["break"]))
    section.figures += paginate_plots("persistence", caption, persistence, "label", PANELS_PER_FIGURE, draw)
    if len(analysis.half_lives):
        names = {"set-up": "label", "metric": "metric", "lag": "lag", "horizon": "horizon", "seeds": "seeds"}
        results = {"effect at h = 0": "effect", "outcome": "outcome", "half-life": "half_life", "interval": INTERVAL}
        caption = "Half-lives, in steps, with 95% intervals. ∞ means beyond the horizon. Only an exponential has one."
        section.tables.append(Table("half_lives", caption, analysis.half_lives, names | results, ("metric",)))
    for name, frame in analysis.curves.groupby("curve"):
        section.tables.append(Table(f"curve_{slugify(name)}", f"the {name} curves.", frame.dropna(axis=1, how="all")))
    return section


def _add_pages(analysis: WitnessAnalysis, points: pd.DataFrame) -> pd.DataFrame:
    """Return the memory curves with a `page` number. Set-ups that differ in their optimizer share a page."""
    starts = points[points["curve"] == "memory"].drop_duplicates(["group", "lag"])
    lines = starts[["group", "lag"]].assign(has_effect=(starts["h"] == 0) & (starts["ci_low"] * starts["ci_high"] > 0))
    family_key = ["dataset", "model", "regime", "stage", "step"]
    lines = lines.merge(analysis.groups[["group", *family_key]])
    pages, page, line_count, page_size = pd.Series(0, lines.index), 0, 0, len(style.COLOURS)
    for _, family in lines.groupby(family_key, dropna=False, sort=False):
        for start in range(0, len(family), page_size):
            chunk = family.index[start : start + page_size]
            if line_count + len(chunk) > page_size:
                page, line_count = page + 1, 0
            line_count += len(chunk)
            pages[chunk] = page
    memory = points[points["curve"] == "memory"].merge(lines[["group", "lag", "has_effect"]].assign(page=pages))
    if memory["lag"].nunique() > 1:
        memory["label"] += " · lag " + memory["lag"].astype(str)
    return memory


def _get_series_settings(settings: GroupSettings) -> GroupSettings:
    """Omit `step`, and the settings that change with it, except those that differ between groups at one step."""
    constant = {group: omit_settings(values, AT_STEP_PREFIX) for group, values in settings.items()}
    series_ids = {group: hash_json(values | {"step": None}) for group, values in constant.items()}
    first_by_step: dict[str, Record] = {}
    differing = set[tuple[str, str]]()  # (series id, key)
    for group, values in settings.items():
        first = first_by_step.setdefault(hash_json(constant[group]), values)
        differing |= {(series_ids[group], key) for key in values | first if values.get(key) != first.get(key)}
    return {
        group: {key: x for key, x in values.items() if key in constant[group] or (series_ids[group], key) in differing}
        | {"step": None}
        for group, values in settings.items()
    }


def build_training(analysis: WitnessAnalysis) -> Section | None:
    """Plot Δ against the training step, for each series of set-ups whose settings differ only in `step`."""
    groups = analysis.groups.dropna(subset="step")
    series_settings = _get_series_settings({group: analysis.settings[group] for group in groups["group"]})
    groups = groups.assign(setup=[hash_json(settings) for settings in series_settings.values()])
    groups = groups[groups.groupby("setup")["step"].transform("nunique") > 1]
    if groups.empty:
        return None
    series = label_groups(groups.drop_duplicates("setup").assign(step=None), series_settings).set_index("setup")
    groups = groups.assign(series=groups["setup"].map(series["label"]))
    caption = (
        "Δ during training, under each break. Bands are 95% intervals over training runs or, if a step has one "
        "checkpoint, over its repeats. The steps of one run are not independent of one another."
    )
    draw = partial(figures.plot_training, by_break=style.style_breaks(groups["break"]))
    return Section("Along training", figures=paginate_plots("training", caption, groups, "series", 6, draw))
