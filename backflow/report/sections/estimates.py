"""Sections of estimates with verdicts: the groups, the breaks' effects, and a comparison."""

from functools import partial

from backflow.report.analysis import WitnessAnalysis
from backflow.report.figures.forest import plot_forest
from backflow.report.figures.style import format_axis_label, style_breaks
from backflow.report.formatting import format_metric
from backflow.report.page import Section, Table
from backflow.report.sections import common
from backflow.report.sections.common import INTERVAL, MARKER_NOTE, VERDICT_COLUMNS, paginate_forest


def build_forest(analysis: WitnessAnalysis) -> Section:
    description = (
        "Two copies of a model train on A and on A′, after which the distance between their predictions is D1. Both "
        "then train on the same B, after which the distance is D2. No single stochastic matrix on the classes can make "
        "Δ = D2 − D1 positive, but a nonlinear update can, even without memory."
    )
    caption = f"Mean Δ of each set-up under each break. Above 0, B increased the distance. {MARKER_NOTE}"
    plots = paginate_forest("forest", caption, analysis.groups, "Δ = D2 − D1")
    return Section("Back-flow in each group", [description], plots)


def build_break_effects(analysis: WitnessAnalysis) -> Section:
    title, effects = "Effects of the breaks", analysis.effects
    if effects.empty:
        return Section(title, ["Not shown: no set-up was measured both without a break and with one."])
    description = (
        "A break modifies the optimizer's state just before B. Only none − mean isolates the difference that A and A′ "
        "left in that state. The effect of a reset, none − reset, is that lost history plus mean − reset, the changed "
        "size of B's steps. Each difference is paired on the seeds and repeats that both groups have."
    )
    shown = analysis.select_metric(effects)
    break_styles = {f"none − {name}": style for name, style in style_breaks(analysis.groups["break"]).items()}
    styles = {name: break_styles.get(name, {"color": "0.3", "marker": "X"}) for name in shown["contrast"].unique()}
    xlabel = format_axis_label(analysis.groups, "difference in Δ")
    draw = partial(plot_forest, hue="contrast", styles=styles, xlabel=xlabel)
    caption = f"Paired differences in Δ between breaks. Above 0, Δ is larger under the first break. {MARKER_NOTE}"
    plots = common.paginate_plots("break_effects", caption, shown, "label", common.FOREST_ROWS, draw)
    columns = {"set-up": "label", **{name: name for name in ("contrast", "meaning", "metric")}, "difference": "mean"}
    filters = ("contrast", "metric", "verdict")
    table = Table("break_effects", "The breaks' effects.", effects, columns | VERDICT_COLUMNS, filters, collapsed=True)
    return Section(title, [description], plots, [table])


def build_comparison(analysis: WitnessAnalysis) -> Section | None:
    if not analysis.compare:
        return None
    title, pairs = f"Comparison: {analysis.compare}", analysis.comparison
    if pairs.empty:
        return Section(title, [f"Not shown: no two groups differ only in {analysis.compare}."])
    caption = f"Paired differences in Δ between groups that differ only in {analysis.compare}. {MARKER_NOTE}"
    columns = {"set-up": "label", "minus": "label_other", "break": "break", "metric": "metric", "difference": "mean"}
    table = Table("compare", "The differences.", pairs, columns | VERDICT_COLUMNS, ("break", "metric"), latex=True)
    return Section(title, [], paginate_forest("compare", caption, analysis.differences, "difference in Δ"), [table])


def build_group_tables(analysis: WitnessAnalysis) -> Section:
    names = {"set-up": "label", "break": "break"}
    columns = names | {"metric": "metric", "Δ": "mean"} | VERDICT_COLUMNS | {"D1": "d1", "D2/D1": "ratio"}
    columns |= {"variance fraction between seeds": "seed_share"}
    caption = "Every group and metric. Click a heading to sort."
    groups = Table("groups", caption, analysis.summary, columns, ("break", "metric", "verdict"))
    columns = names | {"n": "n", "pooled Δ": "pooled_mean", "pooled interval": ("pooled_ci_low", "pooled_ci_high")}
    columns |= {"pooled p": "pooled_p", "pooled q": "pooled_q", "TOST p": "pooled_tost_p"}
    columns |= {"seeds' interval": INTERVAL, "seeds' q": "q"}
    caption = f"Like the paper's Table 6: pooled and seed-level statistics in {format_metric(analysis.metric)}."
    rows = analysis.select_metric(analysis.summary)
    pooled = Table("table6_groups", caption, rows, columns, ("break",), latex=True, collapsed=True)
    return Section("Every group", tables=[groups, pooled])
