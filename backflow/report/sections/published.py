"""The section that compares the measured groups with the paper's Table 6."""

from backflow.report.analysis import WitnessAnalysis
from backflow.report.figures import deltas
from backflow.report.formatting import format_count, get_interval_columns
from backflow.report.page import Section, Table
from backflow.report.sections.common import INTERVAL, VERDICT_COLUMNS
from backflow.stats.published import CITATION, MATCH_KEY, join_published
from backflow.stats.replication import add_agreement, compare_reset_effects, compute_concordance


def build_published(analysis: WitnessAnalysis) -> Section | None:
    matched = join_published(analysis.summary, analysis.settings)
    if matched.empty:
        return None
    matched, section = add_agreement(matched), Section("Comparison with the paper")
    section.sentences = [
        f"Table 6 of {CITATION}, has a value for {format_count(len(matched), 'measured group')}, of which "
        f"{(matched['differs_count'] > 0).sum()} had other settings that can change the mean. Groups are matched by "
        "name. The paper does not specify some choices, such as its SmallCNN, so equal settings need not give equal "
        "values.",
        "A group disagrees if the interval of its difference from the paper excludes 0. Otherwise it agrees if its own "
        "interval has the paper's sign, and is undecided if not. “Detectable” is the Δ that it had 80% power to find.",
        "The s.d. is that of one repeat's Δ, over the repeats of all seeds. The paper's follows from its interval and "
        "its number of repeats. probe.part increases the measured s.d. and leaves the mean unchanged.",
    ]
    caption = (
        "The measured mean Δ, with its interval, against the published one. Points on the dashed line agree. A hollow "
        "point was measured with settings that differ from the paper's and can change the mean."
    )
    section.add_plot("published", caption, deltas.plot_published, matched)
    bounds = get_interval_columns("difference")
    columns = {"set-up": "label", "break": "break", "measured Δ": "mean", "95% interval": INTERVAL}
    columns |= {"published Δ": "published_mean", "interval of the difference": bounds, "verdict": "agreement"}
    columns |= {"measured s.d.": "pooled_sd", "published s.d.": "published_sd"}
    columns |= {"detectable": "detectable", "settings that differ": "differs"}
    csv_columns = ["group", "label", "break", "n", "seeds", "mean", *INTERVAL, *matched.filter(like="published_")]
    csv_columns += ["difference", *bounds, "agreement", "detectable", "repeats_for_power", "differs", "pooled_sd"]
    caption = "Measured and published values in TV. The paper's are rounded to six decimals."
    section.tables.append(Table("published", caption, matched[csv_columns], columns))
    candidates = analysis.drop_controls(matched[matched["n"] > 0]).sort_values("differs_count", kind="stable")
    if len(closest := candidates.drop_duplicates(MATCH_KEY)):
        columns = {"break": "break", "groups": "groups", "same sign": "same_sign", "agree": "agrees"}
        columns |= {"undecided": "undecided", "disagree": "disagrees", "Spearman's ρ": "spearman"}
        caption = "Controls are excluded. Of several groups with one name, the one with the fewest changes is used."
        section.tables.append(Table("published_concordance", caption, compute_concordance(closest), columns))
    if len(resets := compare_reset_effects(analysis.effects, matched)):
        columns = {"set-up": "label", "measured": "mean", **VERDICT_COLUMNS, "published": "published_mean"}
        section.tables.append(Table("published_reset", "The effect of a reset: none − reset.", resets, columns))
    return section
