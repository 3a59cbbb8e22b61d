"""One section for each study, built from the results of all its set-ups."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from backflow.report.figures import studies as figures
from backflow.report.formatting import format_count, format_estimate, format_metric, format_number
from backflow.report.page import Section, Table
from backflow.report.sections.common import INTERVAL, VERDICT_COLUMNS, truncate_answers
from backflow.stats import curricula, studies
from backflow.stats.curricula import LEAST, MOST
from backflow.stats.studies import IDENTITY, JOINT, SEPARATE, WITHOUT_MOMENTUM
from backflow.store.filesystem import hash_json

STAR_NOTE = "A star marks a sign that is significant at a false discovery rate of 5%."


@dataclass(frozen=True)
class StudyResult:
    """One study of one set-up: the `rows` of its primary table, and the `extra_rows` of its secondary table."""

    group: str
    label: str
    settings: dict[str, Any]
    rows: pd.DataFrame
    extra_rows: pd.DataFrame

    @property
    def metric(self) -> str:
        return format_metric(self.settings["metric"])


class _SectionBuilder:
    """Builds a section with separate figures for each set-up, and tables that combine all set-ups."""

    def __init__(self, title: str, description: str, results: Sequence[StudyResult]) -> None:
        self.section, self.results = Section(title, [description]), results
        self.frames: dict[str, list[pd.DataFrame]] = {}

    def add_plot(self, result: StudyResult, name: str, caption: str, draw: Callable, *arguments: Any) -> None:
        if len(self.results) > 1:
            name += f"_{[other.group for other in self.results].index(result.group) + 1}"
        self.section.add_plot(name, f"{caption} Set-up: {result.label}.", draw, *arguments)

    def add_rows(self, result: StudyResult, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        """Append `frame` to the table `name`, and return `frame` unchanged."""
        if len(frame):
            labelled = frame.assign(label=result.label, group=result.group, metric=result.settings["metric"])
            self.frames.setdefault(name, []).append(labelled)
        return frame

    def add_table(self, name: str, caption: str, columns: Mapping[str, Sequence[str]], collapsed: bool = False) -> None:
        if name in self.frames:
            shown = ({"set-up": "label"} if len(self.frames[name]) > 1 else {}) | dict(columns)
            frame = pd.concat(self.frames[name], ignore_index=True)
            self.section.tables.append(Table(name, caption, frame, shown, latex=True, collapsed=collapsed))

    def build_section(self) -> Section:
        self.section.answer = truncate_answers(self.section.answer)
        return self.section


def _select_break(conditions: pd.Series) -> tuple[str, str]:
    """Return the break that the conclusions describe, and the phrase that names it."""
    name = "none" if (conditions == "none").any() else conditions.iloc[0]
    return name, "without a break" if name == "none" else f"under {name}"


def build_tomography(results: Sequence[StudyResult], margin: float) -> Section:
    description = (
        "An instrument is k steps under one augmentation. The maps give Δ for every pair of first instruments under "
        "every second one. For each realised second phase, a stochastic matrix is then fitted by least squares from "
        "the predictions before it to those after it, on half of the probe: one for all first instruments (joint), or "
        "one for each (separate). The residual is on the other half. The paper's Definition 1 holds, with a matrix on "
        "the classes, only if the joint residual is 0. The identity's residual is the change in the predictions. No "
        "matrix explains the separate residual, even for one history; joint − separate is the history-dependent part."
    )
    builder = _SectionBuilder("Tomography", description, results)
    by_settings = {hash_json(result.settings): result for result in results}
    parents = [result for result in results if result.settings["regime.momentum"]]
    ablated = {result.group: by_settings.get(hash_json(result.settings | {"regime.momentum": 0})) for result in parents}
    for result in results:
        cells = builder.add_rows(result, "tomography_map", studies.summarise_map(result.rows, margin))
        if cells.empty:
            continue
        caption = f"Mean Δ ({result.metric}) of each pair of first instruments. {STAR_NOTE}"
        builder.add_plot(result, "tomography_map", caption, figures.plot_two_time_map, cells, result.metric)
        if any(other is result for other in ablated.values()):
            continue  # its residuals are reported with its parent's
        no_momentum = other.extra_rows if (other := ablated.get(result.group)) else None
        fits = studies.summarise_residuals(result.extra_rows, no_momentum)
        builder.add_rows(result, "tomography_channel", fits)
        contrasts = studies.contrast_residuals(result.extra_rows, no_momentum)
        builder.add_rows(result, "tomography_contrasts", contrasts)
        if len(fits):
            caption = "Each fit's residual on the held-out half, over all second instruments, with 95% intervals."
            builder.add_plot(result, "tomography_channel", caption, figures.plot_residuals, fits, result.metric)
        builder.section.answer.append(_describe_tomography(result, cells, fits, contrasts))
    columns = {"run": "run", "fit": "fit", "residual": "mean", "95% interval": INTERVAL, "ratio to identity": "share"}
    builder.add_table("tomography_channel", "The residuals.", columns | {"ratio interval": ("share_low", "share_high")})
    columns = {"run": "run", "contrast": "contrast", "difference": "mean"}
    builder.add_table("tomography_contrasts", "Paired differences of residuals.", columns | VERDICT_COLUMNS)
    columns = {"break": "condition", "second": "second", "first": "first", "against": "other", "Δ": "mean"}
    builder.add_table("tomography_map", "Every cell of the maps.", columns | VERDICT_COLUMNS, collapsed=True)
    return builder.build_section()


def _describe_tomography(result: StudyResult, cells: pd.DataFrame, fits: pd.DataFrame, contrasts: pd.DataFrame) -> str:
    name, condition = _select_break(cells["condition"])
    verdicts = cells.loc[cells["condition"] == name, "verdict"]
    text = (
        f"Tomography, for {result.label}: {condition}, Δ is above 0 in {(verdicts == 'amplifies').sum()} of "
        f"{format_count(len(verdicts), 'cell')} and below in {(verdicts == 'attenuates').sum()}."
    )
    fit = fits.set_index(["run", "fit"]).to_dict("index")
    if contrast := contrasts.set_index(["run", "contrast"]).to_dict("index").get((name, f"{JOINT} − {SEPARATE}")):
        text += (
            f" The residual after B in {result.metric} is {format_estimate(fit[name, JOINT], signed=False)} for one "
            f"stochastic matrix, {format_number(fit[name, IDENTITY]['mean'])} for the identity and "
            f"{format_number(fit[name, SEPARATE]['mean'])} for one matrix per first instrument; joint − separate is "
            f"{format_estimate(contrast)}."
        )
    if joint := fit.get((WITHOUT_MOMENTUM, JOINT)):
        identity = format_number(fit[WITHOUT_MOMENTUM, IDENTITY]["mean"])
        text += f" With momentum 0, the joint residual is {format_estimate(joint, signed=False)}"
        text += f" and the identity's is {identity}."
    return text


def build_linearised(results: Sequence[StudyResult]) -> Section:
    description = (
        "The branches' difference in weights and momentum is propagated through B by each whole step's derivative on "
        "A's branch, without fitted parameters. D1 is measured, and D2 is evaluated at the predicted weights. One "
        "partial prediction omits the initial difference in momentum, and one sets the Hessian to 0. A scale below 1 "
        "shrinks the difference before B. On a smooth model, the full prediction then becomes exact. With ReLUs it can "
        "first get worse, because the derivative omits the jump in the gradient where a unit switches."
    )
    builder = _SectionBuilder("The linearised prediction", description, results)
    for result in results:
        errors = builder.add_rows(result, "linearised", studies.summarise_predictions(result.rows))
        if errors.empty:
            continue
        caption = (
            "Left: each repeat's predicted against measured Δ; they agree on the dashed line. Right: the ratio of "
            "their means, with its 95% interval where that is bounded, as the branches' difference shrinks."
        )
        builder.add_plot(result, "linearised", caption, figures.plot_linearised, result.rows, errors, result.metric)
        builder.section.answer.append(_describe_linearised(result, errors))
    columns: dict[str, Sequence[str]] = {"break": "condition", "scale": "scale", "predictor": "predictor"}
    columns |= {"measured Δ": "measured", "predicted Δ": "predicted", "error": "mean", "95% interval": INTERVAL}
    columns |= {"ratio": "ratio", "ratio interval": ("ratio_low", "ratio_high"), "correlation": "correlation"}
    caption = "Predicted against measured. The correlation is over all repeats."
    builder.add_table("linearised", caption, columns | {"clipped steps": "clipped_steps", "seeds": "seeds"})
    return builder.build_section()


def _describe_linearised(result: StudyResult, errors: pd.DataFrame) -> str:
    name, condition = _select_break(errors["condition"])
    errors = errors[errors["condition"] == name]
    largest = errors[errors["scale"] == errors["scale"].max()].to_dict("records")
    first, last = largest[0], errors[errors["scale"] == errors["scale"].min()].iloc[0]
    predictions = ", ".join(f"{format_estimate(row, 'predicted')} ({row['predictor']})" for row in largest)
    text = (
        f"The linearised prediction, for {result.label}: {condition} and at scale {first['scale']:g}, Δ is measured as "
        f"{format_estimate(first, 'measured')} and predicted as {predictions}."
    )
    if last["scale"] < first["scale"]:
        ratio = format_estimate(last, "ratio", signed=False)
        text += f" At scale {last['scale']:g}, the ratio of predicted ({last['predictor']}) to measured Δ is {ratio}."
    return text


def build_curriculum(results: Sequence[StudyResult]) -> Section:
    description = (
        "A stage is training under one augmentation. Back-flow from a stage to the next is Δ of that stage against "
        "each other one, averaged, with the next as B. Each seed takes the orders with the largest and the smallest "
        "sum over their transitions, from its own measurements, and trains those and random ones on the same examples "
        "for the same number of steps. Accuracy is on held-out examples that the probe did not use. An order also "
        "fixes the last stage, which can change accuracy by itself."
    )
    builder = _SectionBuilder("Curricula", description, results)
    for result in results:
        flows = builder.add_rows(result, "curriculum_flow", curricula.summarise_flows(result.rows))
        runs = result.extra_rows
        if len(flows):
            caption = f"Back-flow between stages, as mean Δ ({result.metric}). {STAR_NOTE}"
            builder.add_plot(result, "curriculum_flow", caption, figures.plot_flows, flows, result.metric)
        if runs["accuracy"].isna().all():
            continue
        runs = runs.assign(accuracy=100 * runs["accuracy"], start_accuracy=100 * runs["start_accuracy"])
        means = builder.add_rows(result, "curriculum_accuracy", curricula.summarise_accuracy(runs))
        contrasts = builder.add_rows(result, "curriculum_contrasts", curricula.compute_contrasts(runs))
        builder.add_rows(result, "curriculum_runs", runs[["seed", "order", "stages", "flow", "condition", "accuracy"]])
        if len(contrasts):
            caption = "Held-out accuracy and paired differences, with 95% intervals over seeds."
            caption += " A hollow point is inconclusive."
            builder.add_plot(result, "curriculum_accuracy", caption, figures.plot_accuracies, means, contrasts)
            builder.section.answer.append(_describe_curriculum(result, runs, means, contrasts))
    columns = {"order": "order", "break": "condition", "accuracy, %": "mean", "95% interval": INTERVAL}
    builder.add_table("curriculum_accuracy", "Held-out accuracy.", columns | {"seeds": "seeds"})
    columns = {"contrast": "contrast", "within": "within", "points": "mean"}
    builder.add_table("curriculum_contrasts", "Paired differences in accuracy.", columns | VERDICT_COLUMNS)
    columns = {"stage": "stage", "next": "next", "Δ": "mean"}
    builder.add_table("curriculum_flow", "Back-flow between stages.", columns | VERDICT_COLUMNS, collapsed=True)
    columns = {name: name for name in ("seed", "order", "stages", "flow")} | {"break": "condition"}
    builder.add_table("curriculum_runs", "Every run.", columns | {"accuracy, %": "accuracy"}, collapsed=True)
    return builder.build_section()


def _describe_curriculum(result: StudyResult, runs: pd.DataFrame, means: pd.DataFrame, contrasts: pd.DataFrame) -> str:
    name, condition = _select_break(means["condition"])
    accuracies = ", ".join(f"{row.mean:.1f}% ({row.order})" for row in means[means["condition"] == name].itertuples())
    start = runs.groupby("seed")["start_accuracy"].first().mean()
    text = f"Curricula, for {result.label}: {condition}, held-out accuracy goes from {start:.1f}% to {accuracies}."
    if row := contrasts.set_index(["contrast", "within"]).to_dict("index").get((f"{MOST} − {LEAST}", name)):
        text += f" The most amplifying order minus the least is {format_estimate(row)} points ({row['verdict']})."
    significant, total = (contrasts["verdict"] != "inconclusive").sum(), format_count(len(contrasts), "difference")
    return f"{text} Of {total} between orders and between breaks, {significant} differ significantly from 0."
