"""The conclusions and warnings at the top of the page."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from backflow.report.analysis import WitnessAnalysis
from backflow.report.formatting import format_count, format_estimate, format_list, format_metric
from backflow.report.half_life_text import describe_half_life
from backflow.report.terminal import INFLATION_NOTE
from backflow.stats.intervals import ALPHA, select_finite
from backflow.stats.labels import STANDARD_BREAKS
from backflow.stats.paired import HISTORY, RESET, STEPS

SIGNED = {"positive": "above 0", "negative": "below 0"}
UNSIGNED = {"negligible": "negligible", "inconclusive": "inconclusive", "degenerate": "not assessed (degenerate base)"}
UNSIGNED |= {"inflated": "not assessed (inflated steps)"}


def build_conclusions(analysis: WitnessAnalysis) -> list[str]:
    groups = analysis.drop_controls(analysis.groups)
    paragraphs = [_describe_backflow(groups, format_metric(analysis.metric))]
    if len(groups):
        paragraphs += [_describe_memory(analysis), _describe_half_lives(analysis), _describe_comparison(analysis)]
        paragraphs.append(_describe_intervals(groups))
    return [text for paragraph in [*paragraphs, _describe_controls(analysis.groups)] if (text := " ".join(paragraph))]


def _describe_backflow(groups: pd.DataFrame, metric: str) -> Iterator[str]:
    no_break = groups[groups["break"] == "none"]
    if no_break.empty:
        yield "Back-flow is not assessed, because no set-up other than a control was measured without a break."
        return
    amplifying, setups = no_break[no_break["verdict"] == "amplifies"], format_count(len(no_break), "set-up")
    if len(amplifying):
        yield (
            f"There is back-flow in {len(amplifying)} of {setups}: without a break, B increased the {metric} distance "
            f"between the two runs' predictions. {_describe_largest(amplifying, 'Δ')}"
        )
    else:
        yield f"No back-flow in {metric} was detected in the {setups} measured."
    yield from _describe_verdicts(no_break, "Δ is", {"attenuates": "below 0"})
    if len(amplifying) < len(no_break):
        yield "A Δ that is not above 0 does not show that memory is absent."


def _describe_memory(analysis: WitnessAnalysis) -> Iterator[str]:
    effects = analysis.drop_controls(analysis.select_metric(analysis.effects))
    history, reset = effects[effects["contrast"] == HISTORY], effects[effects["contrast"] == RESET]
    significant, setups = history[history["verdict"].isin(SIGNED)], format_count(len(history), "set-up")
    if history.empty:
        yield "Whether the optimizer carries memory was not measured: that requires the breaks none and mean."
    elif significant.empty:
        yield f"The {setups} measured did not show that the optimizer carries memory."
    else:
        yield (
            f"The optimizer carries memory in {len(significant)} of {setups}: Δ changes when the optimizer's state no "
            f"longer distinguishes A from A′. {_describe_largest(significant, HISTORY)}"
        )
    yield from _describe_verdicts(history, f"The difference {HISTORY} is", SIGNED)
    if len(reset):
        yield from _describe_verdicts(reset, f"The effect of a reset, {RESET}, is", SIGNED)
        yield "A reset also changes the size of B's steps, so its effect does not by itself show memory."


def _describe_largest(estimates: pd.DataFrame, quantity: str) -> str:
    largest = estimates.loc[estimates["mean"].abs().idxmax()]
    value = f"{quantity} = {format_estimate(largest)}"
    setup = largest["label"] + (", on one checkpoint" if largest["seeds"] == 1 else "")
    return f"The largest is {value}, for {setup}." if len(estimates) > 1 else f"For {setup}, {value}."


def _describe_comparison(analysis: WitnessAnalysis) -> Iterator[str]:
    if analysis.compare:
        subject = f"Between groups that differ only in {analysis.compare}, the difference in Δ is"
        yield from _describe_verdicts(analysis.differences, subject, SIGNED, "pair")


def _describe_verdicts(rows: pd.DataFrame, subject: str, texts: dict[str, str], unit: str = "set-up") -> Iterator[str]:
    counts = rows["verdict"].value_counts()
    if parts := [(text, counts[verdict]) for verdict, text in (texts | UNSIGNED).items() if verdict in counts]:
        (text, count), *others = parts
        suffix = "".join(f", {text} in {count}" for text, count in others)
        yield f"{subject} {text} in {format_count(count, unit)}{suffix}."


def _describe_half_lives(analysis: WitnessAnalysis) -> Iterator[str]:
    if curves := analysis.drop_controls(analysis.select_metric(analysis.half_lives)).to_dict("records"):
        has_several_lags = len({curve["lag"] for curve in curves}) > 1
        names = [curve["label"] + f" at lag {curve['lag']}" * has_several_lags for curve in curves]
        texts = [f"{name} {describe_half_life(curve)}" for name, curve in zip(names, curves, strict=True)]
        yield f"Decay of the optimizer's memory: {format_list(texts, limit=6)}."


def _describe_intervals(groups: pd.DataFrame) -> Iterator[str]:
    multiple, single = groups[groups["seeds"] > 1], groups[groups["seeds"] == 1]
    if len(multiple):
        seeds = " to ".join(map(str, sorted({multiple["seeds"].min(), multiple["seeds"].max()})))
        yield f"Intervals are 95% t intervals over {seeds} independent checkpoints (seeds or training runs)."
    if len(single):
        subject = f"{len(single)} of {format_count(len(groups), 'group')} have" if len(multiple) else "Each group has"
        yield f"{subject} one checkpoint: the 95% interval is then over repeats, and holds for that checkpoint alone."
    if len(single) and len(multiple):
        yield f"These groups are: {_format_groups(single)}."
    yield "Signs are tested at a false discovery rate of 5%."
    if pooled_count := ((multiple["pooled_q"] <= ALPHA) & (multiple["verdict"] == "inconclusive")).sum():
        additional = format_count(pooled_count, "more group")
        yield f"Pooling repeats over seeds, as the paper does, would give a significant sign to {additional}."


def _describe_controls(groups: pd.DataFrame) -> Iterator[str]:
    controls = groups[groups["control"] & (groups["n"] > 0)]
    if len(controls) and controls["all_zero"].all():
        yield f"The negative control is exactly 0, as expected, in its {format_count(len(controls), 'group')}."


def build_warnings(analysis: WitnessAnalysis) -> Iterator[str]:
    groups = analysis.summary.drop_duplicates("group")
    if excluded_count := (excluded := groups["retried"] + groups["failed"]).sum():
        yield (
            f"Non-finite values: {format_count(excluded_count, 'repeat')} excluded from the statistics "
            f"({groups['retried'].sum()} retried at a lower learning rate, {groups['failed'].sum()} failed). The "
            f"results describe only the stable repeats in: {_format_groups(groups[excluded > 0])}."
        )
    rows, effects, diagnostics = analysis.shards.rows, analysis.effects, analysis.diagnostic_rows
    undefined = rows.loc[(rows["status"] == "ok") & ~np.isfinite(rows["delta"]), "group"]
    # The other diagnostics can be undefined in a valid run. For example, alignment requires momentum.
    distances = pd.concat([analysis.curve_rows, diagnostics.query("diagnostic == 'noncommutation'")], ignore_index=True)
    overflowed = distances["group"].drop(select_finite(distances).index)
    unpaired = effects.loc[(effects["n"] == 0) & (effects["contrast"] != STEPS), "group_other"]
    nonzero = analysis.groups.query("control and n > 0 and not all_zero")["group"]
    with_values = [group for group, settings in analysis.settings.items() if settings.get("outputs") == "values"]
    ids, counts = groups["group"], groups["n"]
    is_unchecked = groups["step_inflation"].isna() & ~groups["break"].isin(STANDARD_BREAKS) & (counts > 0)
    masks = {
        "A metric was not finite in some stable repeats, which its statistics exclude": ids.isin(undefined),
        "Non-finite values were excluded from the curves or diagnostics": ids.isin(overflowed),
        "No valid repeat": counts == 0,
        "Identical repeats, which count as one observation": groups["identical"] > 0,
        "One repeat, so no interval": counts == 1,
        "No paired effect, as no repeat is shared with the group without a break": ids.isin(unpaired) & (counts > 0),
        "A degenerate base model, whose predictions do not depend on the input": groups["degenerate_seeds"] > 0,
        INFLATION_NOTE: ids.isin(analysis.summary.query("verdict == 'inflated'")["group"]),
        "The size of B's steps is not stored, so a break that inflates it is not detected": is_unchecked,
        "A base model no better than chance": groups["chance_seeds"] > 0,
        "An underfit base model, whose training loss is near chance": groups["underfit_seeds"] > 0,
        "A negative control that is not exactly 0, so its branches differ in more than A and A′": ids.isin(nonzero),
        "Raw outputs, which the paper's contraction argument does not cover": ids.isin(with_values),
        f"Only in the tables, as {format_metric(analysis.metric)} is not stored": ~ids.isin(analysis.groups["group"]),
    }
    yield from (f"{warning}: {_format_groups(groups[mask])}." for warning, mask in masks.items() if mask.any())


def _format_groups(groups: pd.DataFrame) -> str:
    breaks = groups.groupby("label", sort=False)["break"].agg(", ".join)
    return format_list(f"{label} ({names})" for label, names in breaks.items())
