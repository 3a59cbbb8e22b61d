"""Sections on the ablations. Each is included if the output directory contains its groups."""

from collections.abc import Callable

import pandas as pd

from backflow.report.analysis import WitnessAnalysis
from backflow.report.figures import studies as figures
from backflow.report.figures.style import format_axis_label
from backflow.report.formatting import format_count, format_estimate
from backflow.report.page import Section, Table
from backflow.report.sections.common import INTERVAL, MARKER_NOTE, VERDICT_COLUMNS, paginate_plots, truncate_answers
from backflow.stats import ablations, factorial
from backflow.stats.ablations import EFFECT, IDENTICAL, MOMENTUM, NO_MOMENTUM, RESAMPLED, VERSUS_RESET
from backflow.stats.paired import PAIRING_KEY, estimate_differences

SETUPS_PER_FIGURE = 4
CSV_COLUMNS = ["label", "arm", "break", "group", "metric", "d1", "mean", *INTERVAL, "p", "q", "verdict", "seeds", "n"]
Estimates = dict[str, dict]  # one set-up's estimates under one break, by arm or contrast


def build_placebo(analysis: WitnessAnalysis) -> Section | None:
    def describe_arms(rows: Estimates) -> str:
        text = f"Δ is {format_estimate(rows[EFFECT])} for {EFFECT}"
        if RESAMPLED in rows:
            text += f" and {format_estimate(rows[RESAMPLED])} for two draws of A's augmentation"
        if difference := rows.get(f"{EFFECT} − {RESAMPLED}"):
            text += f"; the part specific to {EFFECT} is {_format_with_verdict(difference)}"
        if IDENTICAL in rows:
            value = "exactly 0" if rows[IDENTICAL]["all_zero"] else format_estimate(rows[IDENTICAL])
            text += f". With the same draws Δ is {value}"
        return text

    description = (
        "In both placebos, A′ has A's augmentation. With the same draws the two runs are identical, so their exact 0 "
        "tests the code. With the augmentation drawn again they differ only by chance, so their Δ is the baseline "
        "without any contrast between A and A′. Their D1, in the table, may be smaller."
    )
    return _build_section(analysis, "placebo", Section("Placebo", [description]), ablations.find_placebo, describe_arms)


def build_no_momentum(analysis: WitnessAnalysis) -> Section | None:
    def describe_arms(rows: Estimates) -> str:
        text = f"Δ is {format_estimate(rows[MOMENTUM])} with momentum"
        if NO_MOMENTUM in rows:
            text += f" and {format_estimate(rows[NO_MOMENTUM])} without"
        if VERSUS_RESET in rows:
            text += f". Momentum 0 differs from a reset with momentum by {_format_with_verdict(rows[VERSUS_RESET])}"
        return text

    description = (
        "With momentum 0, SGD has no state, so every break gives the same Δ and the remaining effect is memoryless. "
        "The steps of both A and B are also shorter. The paper states that such a run matches the reset's baseline."
    )
    section = Section("No momentum", [description])
    return _build_section(analysis, "no_momentum", section, ablations.find_no_momentum, describe_arms)


def build_stages(analysis: WitnessAnalysis) -> Section | None:
    def describe_arms(rows: Estimates) -> str:
        stages = [f"{format_estimate(row)} after {arm}" for arm, row in rows.items() if not row["is_difference"]]
        return f"Δ is {', '.join(stages)}"

    description = "The stages differ in the base's number of epochs. They use the same draws, and are paired by seed."
    section = Section("Stages of training", [description])
    return _build_section(analysis, "stages", section, ablations.find_stages, describe_arms)


def _format_with_verdict(row: dict) -> str:
    return f"{format_estimate(row)} ({row['verdict']})"


def _build_section(
    analysis: WitnessAnalysis, name: str, section: Section, find_ablation: Callable, describe_arms: Callable
) -> Section | None:
    arms, pairs = map(pd.DataFrame, find_ablation(analysis.groups, analysis.settings))
    if arms.empty:
        return None
    frames = [arms.assign(is_difference=False)]
    if len(pairs):
        differences = estimate_differences(analysis.shards.rows, analysis.groups, pairs, PAIRING_KEY, analysis.margin)
        frames.append(differences.assign(arm=differences["contrast"], is_difference=True))
    frame = pd.concat(rows for _, rows in pd.concat(frames).groupby("label", sort=False))
    for label, rows in frame.groupby("label", sort=False):
        first_break = rows["break"].iloc[0]
        by_arm = {row["arm"]: row for row in rows[rows["break"] == first_break].to_dict("records")}
        condition = "" if first_break == "none" else f" under {first_break}"
        section.answer.append(f"{section.title}, for {label}{condition}: {describe_arms(by_arm)}.")
    section.answer = truncate_answers(section.answer)
    name, caption = f"ablation_{name}", f"Δ in each arm, followed by the arms' paired differences. {MARKER_NOTE}"
    section.figures = paginate_plots(name, caption, frame, "label", SETUPS_PER_FIGURE, figures.plot_arms)
    columns = {"set-up": "label", "arm": "arm", "break": "break", "D1": "d1", "Δ": "mean"} | VERDICT_COLUMNS
    frame = frame[CSV_COLUMNS]
    section.tables = [Table(name, "The arms and differences.", frame, columns, ("break",), latex=True, collapsed=True)]
    return section


def build_factorial(analysis: WitnessAnalysis) -> Section | None:
    rows, groups = analysis.shards.rows, analysis.valid_groups
    grids = factorial.find_grids(groups, analysis.settings)
    results = [(grid, effects) for grid in grids if len(effects := factorial.estimate_effects(rows, groups, grid))]
    if not results:
        return None
    description = (
        "The grid has every combination of the factors' levels, so their effects are separable, unlike in the paper's "
        "regimes. A main effect is the change from a factor's lowest level to its highest, averaged over the other "
        "factors. An interaction is the change in one main effect between another factor's extremes. β and γ are the "
        "paper's regression coefficients, fitted within each seed. Levels with a missing cell are excluded."
    )
    section, cells, tables, answers = Section("Momentum × overlap × k", [description]), [], [], []
    for index, (grid, effects) in enumerate(results, 1):
        first = grid.iloc[0]
        shared = [part for part in first["label_parts"] if all(part in parts for parts in grid["label_parts"])]
        label, suffix = ablations.build_full_label(first, shared), f"_{index}" if len(results) > 1 else ""
        cells.append(factorial.average_cells(rows, grid).assign(label=label))
        tables.append(effects.assign(label=label))
        caption = f"Δ without a break, on the repeats that all cells have, with 95% intervals, for {label}."
        section.add_plot(f"ablation_dose_response{suffix}", caption, figures.plot_dose_grid, cells[-1])
        caption = f"The effects on Δ and, if it was measured, on none − mean, for {label}. {MARKER_NOTE}"
        shown, xlabel = effects[~effects["effect"].isin(factorial.SLOPES)], format_axis_label(grid, "effect")
        section.add_plot(f"ablation_dose_effects{suffix}", caption, figures.plot_dose_effects, shown, xlabel)
        is_main = effects["effect"].isin(factorial.name_main_effects(grid).values())
        main_effects = effects[is_main & (effects["outcome"] == factorial.DELTA)].to_dict("records")
        changes = ", ".join(f"by {_format_with_verdict(row)} for {row['effect']}" for row in main_effects)
        answers.append(f"In a grid of {format_count(len(grid), 'cell')} for {label}, Δ changes {changes}.")
    columns = {"set-up": "label", "outcome": "outcome", "effect": "effect", "size": "mean"} | VERDICT_COLUMNS
    section.tables.append(Table("ablation_dose_effects", "The effects.", pd.concat(tables), columns, latex=True))
    section.tables.append(Table("ablation_dose_response", "the cells' means.", pd.concat(cells)))
    section.answer = truncate_answers(answers)
    return section
