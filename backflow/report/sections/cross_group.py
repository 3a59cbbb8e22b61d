"""Sections on patterns across set-ups: signs, regimes, metrics and dose–response."""

import pandas as pd

from backflow.report.analysis import WitnessAnalysis
from backflow.report.figures import deltas
from backflow.report.formatting import format_count, format_estimate, format_metric, format_number
from backflow.report.page import Section, Table
from backflow.report.sections.common import INTERVAL, paginate_forest, skip_unsupported
from backflow.stats import associations, cross_group
from backflow.stats.associations import SINGLE_INTERCEPT
from backflow.stats.cross_group import INTERVAL_PREFIXES, MissingData
from backflow.stats.paired import RESET

MAX_FLIPS = 8


def build_signs(analysis: WitnessAnalysis) -> Section:
    section, groups = Section("Signs across set-ups"), analysis.valid_groups
    if groups.empty:
        return Section(section.title, ["Not shown: no group has a valid repeat from a non-degenerate base model."])
    caption = "Like the paper's Figure 1: the set-ups' mean Δ under each break. Values above 0 are back-flow."
    section.add_plot("figure1_distribution", caption, deltas.plot_distribution, groups)
    counts = pd.concat(
        cross_group.count_intervals(groups, prefix).assign(interval=kind) for kind, prefix in INTERVAL_PREFIXES.items()
    )
    columns = {"interval": "interval", "break": "break", "above 0": "above", "below 0": "below", "spans 0": "spanning"}
    section.tables.append(Table("interval_counts", "The intervals' signs, excluding the controls.", counts, columns))
    with skip_unsupported(section, "the paper's Figure 2 and Table 2, on sign flips"):
        _add_sign_flips(section, analysis)
    with skip_unsupported(section, "the paper's Figure 3, of the regimes' means"):
        _add_regime_means(section, groups)
    with skip_unsupported(section, "the paper's Table 5, of the controls"):
        controls = cross_group.summarise_controls(groups)
        columns = {"break": "break", "mean Δ": "mean", "median Δ": "median", "set-ups": "count"}
        caption = "Like the paper's Table 5: the negative controls. Their exact 0 tests only the code."
        section.tables.append(Table("table5_controls", caption, controls, columns, latex=True))
    return section


def _add_sign_flips(section: Section, analysis: WitnessAnalysis) -> None:
    flips = cross_group.find_sign_flips(analysis.valid_groups)
    section.sentences += [
        f"Under {name}, the mean changes sign in {pairs['flips'].sum()} of {format_count(len(pairs), 'set-up')}, "
        f"controls included; in {pairs['flips_surely'].sum()} of those, both signs are significant (q ≤ 0.05)."
        for name, pairs in flips.groupby("break", sort=False)
    ]
    caption = (
        "Like the paper's Figure 2: one point per set-up. Below the dashed line, the break lowers Δ. In the upper left "
        "and lower right quadrants, it changes the sign of Δ."
    )
    # Controls come last, so that the other set-ups have the same styles as in the figures that exclude controls.
    points = flips.merge(analysis.groups[["group", "control"]]).sort_values("control", kind="stable")
    section.add_plot("figure2_break_against_none", caption, deltas.plot_break_vs_none, points)
    section.tables.append(Table("sign_flips", "every set-up's sign under each break.", flips))
    if "reset" not in set(flips["break"]):
        section.sentences.append("Not shown: the paper's Table 2. It needs the break reset.")
        return
    effects = analysis.select_metric(analysis.effects).rename(columns={"mean": "effect"})
    effects = effects.loc[effects["contrast"] == RESET, ["setup", "effect", *INTERVAL]]
    resets = flips[flips["break"] == "reset"].merge(effects, on="setup")
    largest = resets[resets["flips"]].sort_values("effect", key=abs, ascending=False).head(MAX_FLIPS)
    lowest = resets[resets["mean_none"] < 0].sort_values("mean_none").drop_duplicates("dataset")
    cases = pd.concat([largest.assign(case="sign flip"), lowest.assign(case="attenuation")])
    cases = cases[["case", "setup", "label", "mean_none", "mean", "effect", *INTERVAL]]
    caption = "Like the paper's Table 2: the largest sign flips under a reset, and each data set's most negative Δ."
    columns = {"case": "case", "set-up": "label", "Δ none": "mean_none", "Δ reset": "mean", f"paired {RESET}": "effect"}
    section.tables.append(Table("table2_cases", caption, cases, columns | {"95% interval": INTERVAL}, latex=True))


def _add_regime_means(section: Section, groups: pd.DataFrame) -> None:
    means = cross_group.average_regimes(groups)
    cohort = means.groupby("cohort")["setups"].sum().idxmax()
    shown, units = means[means["cohort"] == cohort], "over those set-ups, if there are several"
    if shown["setups"].max() == 1:
        shown, units = groups[groups["cohort"] == cohort], "of each regime's only set-up"
    caption = f"Like the paper's Figure 3: each regime's mean over data sets and models ({cohort})."
    shown = shown.assign(label=shown["regime_label"], metric=groups["metric"].iloc[0], verdict="")
    caption += f" Lines are 95% t intervals {units}."
    section.figures += paginate_forest("figure3_regimes", caption, shown, "mean Δ")
    columns = {"cohort": "cohort", "regime": "regime_label", "break": "break", "set-ups": "setups", "mean Δ": "mean"}
    caption = "The regimes' means."
    section.tables.append(Table("regime_means", caption, means, columns | {"95% interval": INTERVAL}, collapsed=True))


def build_metrics(analysis: WitnessAnalysis) -> Section:
    section = Section("Agreement among the metrics")
    groups = analysis.summary[analysis.summary["verdict"] != "degenerate"]
    signs = {kind: cross_group.get_interval_signs(groups, prefix) for kind, prefix in INTERVAL_PREFIXES.items()}
    with skip_unsupported(section, "the paper's Table 4, of counts"):
        counts = pd.DataFrame({kind: cross_group.count_agreement(table) for kind, table in signs.items()})
        columns = {"groups with": "case", "seeds' intervals": "seeds", "pooled intervals": "pooled"}
        caption = "Like the paper's Table 4. Significant means that the uncorrected 95% interval excludes 0."
        section.tables.append(Table("table4_agreement", caption, counts.reset_index(names="case"), columns, latex=True))
    texts = {1: "above", -1: "below", 0: "spans"}
    sides = {f"{format_metric(name)} ({kind})": signs[kind][name].map(texts) for kind in signs for name in signs[kind]}
    if sides:
        frame = analysis.add_names(pd.DataFrame(sides).reset_index(names="group"))
        columns = {"set-up": "label", "break": "break"} | {name: name for name in sides}
        caption = "Like the paper's Table 3: whether each interval lies above 0, lies below 0, or spans it."
        table = Table("table3_significance", caption, frame, columns, ("break",), latex=True, collapsed=True)
        section.tables.append(table)
    return section


def build_dose_response(analysis: WitnessAnalysis) -> Section:
    section, fits = Section("Dose and response"), pd.DataFrame(columns=["cohort", "intercept", "beta"])
    with skip_unsupported(section, "the regression of Δ on amplification and overlap"):
        fits = associations.map_cohorts(analysis.valid_groups, associations.fit_dose_response)
        section.sentences.append(_describe_fits(fits))
        columns = {"cohort": "cohort", "intercept": "intercept", "n": "n", "β": "beta", "s.e. β": "beta_se"}
        columns |= {"p β": "beta_p", "γ": "gamma", "s.e. γ": "gamma_se", "p γ": "gamma_p", "R²": "r_squared"}
        caption = "Δ = α + β·amplification + γ·overlap, without a break. R² includes the intercepts' contribution."
        section.tables.append(Table("dose_response", caption, fits, columns | {"collinearity": "collinearity"}))
    with skip_unsupported(section, "the paper's Figure 9"):
        _add_dose_figure(section, analysis.valid_groups, fits)
    with skip_unsupported(section, "the paired test of resonant_strong against resonant_mid"):
        tests = associations.map_cohorts(analysis.valid_groups, associations.compare_resonant_regimes)
        test = tests.iloc[0]
        section.sentences.append(
            f"resonant_strong exceeds resonant_mid in {test['positive']} of {test['pairs']} pairs, by a mean of "
            f"{format_estimate(test)} (paired t test, p = {format_number(test['p'])}). The two regimes differ in both "
            "momentum and overlap."
        )
        section.tables.append(Table("strong_against_mid", "the paired test, for each cohort.", tests))
    return section


def _describe_fits(fits: pd.DataFrame) -> str:
    """Describe the fits of the first cohort."""
    first = fits.iloc[0]
    text = f"The regression has {first['n']} set-ups ({first['cohort']})."
    for fit in fits[fits["cohort"] == first["cohort"]].to_dict("records"):
        scope = "" if fit["intercept"] == SINGLE_INTERCEPT else " for each data set × model"
        beta, gamma = format_number(fit["beta"], signed=True), format_number(fit["gamma"], signed=True)
        text += (
            f" With one intercept{scope}, Δ changes by {beta} per unit of amplification "
            f"(p = {format_number(fit['beta_p'])}) and by {gamma} per unit of overlap "
            f"(p = {format_number(fit['gamma_p'])})."
        )
    text += f" The correlation between amplification and overlap is {first['collinearity']:.2f}"
    collinear = first["variance_inflation"] > 5
    return text + (", so the regression separates them poorly; a factorial sweep separates them." if collinear else ".")


def _add_dose_figure(section: Section, groups: pd.DataFrame, fits: pd.DataFrame) -> None:
    cohorts = {name: associations.select_dose_points(cohort) for name, cohort in associations.split_cohorts(groups)}
    sizes = {name: len(points) for name, points in cohorts.items() if points["amplification"].nunique() > 1}
    if not sizes:
        raise MissingData("comparable set-ups with aug_b=weak that differ in momentum or k, measured without a break")
    name = max(sizes, key=sizes.__getitem__)
    beta = next(iter(fits.loc[(fits["cohort"] == name) & (fits["intercept"] == SINGLE_INTERCEPT), "beta"]), None)
    caption = f"Like the paper's Figure 9: Δ without a break against amplification, one point per set-up ({name})."
    if beta is not None:
        caption += " The line is the fit with one intercept at the mean overlap, so it may deviate from the points."
    section.add_plot("figure9_dose_response", caption, deltas.plot_dose_response, cohorts[name], beta)
