"""The section on the paper's four diagnostics."""

from functools import partial

import pandas as pd

from backflow.report.analysis import WitnessAnalysis
from backflow.report.figures import deltas
from backflow.report.figures import diagnostics as figures
from backflow.report.page import Section, Table
from backflow.report.sections.common import INTERVAL, skip_unsupported
from backflow.stats.associations import correlate_diagnostic, map_cohorts, split_cohorts
from backflow.stats.cross_group import MissingData
from backflow.stats.diagnostics import average_alignments
from backflow.stats.intervals import select_finite

MAX_TRAJECTORIES = 4


def build_diagnostics(analysis: WitnessAnalysis) -> Section:
    if analysis.diagnostics.empty:
        return Section("Diagnostics", ["Not shown: the paper's Figures 4 to 8. They need jobs with diagnostics=true."])
    section = Section("Diagnostics", ["Each diagnostic is measured once per seed. The figures exclude the controls."])
    section.tables = [Table("diagnostics", "the diagnostics' means over seeds, with intervals.", analysis.diagnostics)]
    builders = {4: _add_noncommutation, 5: _add_correlations, 6: _add_alignment, 7: _add_cka, 8: _add_trajectories}
    for number, add_figure in builders.items():
        with skip_unsupported(section, f"the paper's Figure {number}"):
            add_figure(section, analysis)
    return section


def _select_rows(analysis: WitnessAnalysis, rows: pd.DataFrame, diagnostic: str) -> pd.DataFrame:
    selected = analysis.drop_controls(rows[rows["diagnostic"] == diagnostic])
    if selected.empty:
        raise MissingData(f"the diagnostic {diagnostic}, from a set-up that is not a control")
    return selected


def _add_noncommutation(section: Section, analysis: WitnessAnalysis) -> None:
    points = _select_rows(analysis, analysis.diagnostics, "noncommutation")
    caption = (
        "Like the paper's Figure 4: the distance between training on A then B and on B then A, one line per set-up. A "
        "higher line means a larger order effect. Bands, drawn for up to eight set-ups, are 95% intervals over seeds."
    )
    section.add_plot("figure4_noncommutation", caption, figures.plot_noncommutation, points)


def _add_correlations(section: Section, analysis: WitnessAnalysis) -> None:
    points, results = analysis.valid_groups, []
    for name in deltas.DIAGNOSTIC_LABELS:
        means = analysis.diagnostics[analysis.diagnostics["diagnostic"] == name].set_index("group")["mean"]
        points = points.assign(**{name: points["group"].map(means)})
        with skip_unsupported(section, f"the correlation of Δ with {name} (the paper's Figure 5)"):
            results.append(map_cohorts(points, partial(correlate_diagnostic, diagnostic=name)))
    if not results:
        return
    table = pd.concat(results, ignore_index=True)
    cohort = table["cohort"].iloc[0]
    caption = (
        f"Like the paper's Figure 5: Δ without a break against the diagnostics, one point per set-up ({cohort}), with "
        "least-squares lines. Set-ups of one model share checkpoints, so the p-values are optimistic."
    )
    points, correlations = dict(split_cohorts(points))[cohort], table[table["cohort"] == cohort]
    section.add_plot("figure5_correlations", caption, deltas.plot_correlations, points, correlations)
    columns = {"cohort": "cohort", "diagnostic": "diagnostic", "set-ups": "n", "Pearson": "pearson"}
    test_columns = {"95% interval": INTERVAL, "Pearson p": "pearson_p", "Spearman": "spearman", "p": "spearman_p"}
    section.tables.insert(0, Table("correlations", "Correlations with Δ.", table, columns | test_columns))


def _add_alignment(section: Section, analysis: WitnessAnalysis) -> None:
    cosines = _select_rows(analysis, analysis.add_names(average_alignments(analysis.diagnostic_rows)), "alignment")
    caption = (
        "Like the paper's Figure 6: the cosine of B's first gradient with the momentum buffer after A, without a "
        "break, averaged over the two branches. Above 0, the momentum is aligned with B's gradient."
    )
    section.add_plot("figure6_alignment", caption, figures.plot_alignment, cosines)


def _add_cka(section: Section, analysis: WitnessAnalysis) -> None:
    means = _select_rows(analysis, analysis.diagnostics, "cka").pivot(index="group", columns="point", values="mean")
    pairs = analysis.add_names(means.reindex(columns=["before", "after"]).dropna().reset_index())
    if pairs.empty:
        raise MissingData("a CKA both before and after B")
    caption = (
        "Like the paper's Figure 7: the similarity (linear CKA) of the two branches' penultimate features, before B "
        "against after it, one point per set-up. Above the dashed line, B makes the features more similar."
    )
    section.add_plot("figure7_cka", caption, figures.plot_cka, pairs)


def _add_trajectories(section: Section, analysis: WitnessAnalysis) -> None:
    rows = _select_rows(analysis, analysis.add_names(select_finite(analysis.diagnostic_rows)), "pca")
    section.tables.append(Table("trajectories", "every seed's PCA coordinates.", rows))
    labels = rows["label"].unique()
    rows = rows[rows["label"].isin(labels[:MAX_TRAJECTORIES])]
    first = rows.sort_values(["run", "seed"]).drop_duplicates("label")[["label", "run", "seed"]]
    caption = (
        "Like the paper's Figure 8: each branch's predictions before B (marker) and after it (arrowhead). Diverging "
        "arrows mean a growing distance. Each panel has its own principal axes, so compare lengths and gaps, not "
        f"directions. The figure shows the first seed of the first {len(first)} of {len(labels)} set-ups."
    )
    section.add_plot("figure8_trajectories", caption, figures.plot_trajectories, rows.merge(first))
