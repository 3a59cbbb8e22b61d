"""The part of the report for the results of `python -m backflow.kernel`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from backflow.report.figures import kernel as figures
from backflow.report.formatting import format_count, format_estimate, get_interval_columns
from backflow.report.kernel_terminal import describe_diverged, print_errors
from backflow.report.page import Part, Plot, Section, Table
from backflow.report.sections.common import paginate_plots
from backflow.stats import kernel as statistics
from backflow.store.kernel import GAPS, PROBES

SETTINGS_PER_FIGURE = 12
DESCRIPTION = (
    "One network of depth d and width w is trained by backpropagation (BP) and by feedback alignment (FA). The gap is "
    "FA's loss minus BP's at step T, predicted from the first s steps by the recursion r ← (I − ηK/N)r, without fitted "
    "parameters. linear, the main predictor, extrapolates the kernel in time. retangent, the upper bracket, freezes it "
    "at s, and fixed freezes it at 0. path extrapolates the kernel along the predicted path, and curvature uses the "
    "kernel of extrapolated weights. measured uses the true kernel of every step, so it only checks the recursion. "
    "Intervals are 95% t intervals over seeds."
)


def build_kernel_part(out: Path) -> Part:
    gaps, probes = GAPS.read_all(out), PROBES.read_all(out)
    problems = [*gaps.problems, *probes.problems]
    if gaps.rows.empty:
        return Part(problems)
    rows = statistics.add_labels(gaps.rows)
    errors, brackets = statistics.summarise_errors(rows), statistics.summarise_brackets(rows)
    key_columns = ({"study": "study"} if errors["study"].nunique() > 1 else {}) | {"setting": "setting"}
    sections = [_build_predictions(rows, errors, brackets, key_columns | {"seeds": "seeds"})]
    sections.append(_build_bias(errors, statistics.summarise_probes(probes.rows, rows), key_columns))
    conclusions = list(_describe_errors(errors, brackets))
    return Part(problems, describe_diverged(rows), conclusions, sections, [partial(print_errors, errors=errors)])


def _describe_errors(errors: pd.DataFrame, brackets: pd.DataFrame) -> Iterator[str]:
    bracketed = brackets.set_index(statistics.SETTING_KEY)["holds"]
    for (study, setting), rows in statistics.select_overall(errors).groupby(statistics.SETTING_KEY, sort=False):
        linear, curvature = (rows[rows["predictor"] == name].iloc[0] for name in ("linear", "curvature"))
        yield (
            f"On {study} ({setting}, {format_count(linear['seeds'], 'seed')}), feedback alignment's loss minus "
            f"backpropagation's is {format_estimate(linear, 'empirical')}. The mean error is "
            f"{format_estimate(linear, 'bias')} for the linear predictor and {format_estimate(curvature, 'bias')} for "
            f"curvature. The gap lies between linear and retangent in {bracketed[study, setting]:.0%} of runs."
        )


def _build_predictions(rows: pd.DataFrame, errors: pd.DataFrame, brackets: pd.DataFrame, key_columns: dict) -> Section:
    caption = "Each predictor's error in the gap, with 95% intervals. The bias axis is linear only near 0."
    plots = _make_plots("kernel_errors", caption, errors, figures.plot_errors)
    caption = "Cumulative distributions of the predicted and empirical gaps over the seeds, excluding diverged runs."
    plots += _make_plots("kernel_distributions", caption, rows, figures.plot_distributions)
    columns = key_columns | {"predictor": "predictor", "bias": "bias", "interval": get_interval_columns("bias")}
    columns |= {"mean abs. error": "mae", "error interval": get_interval_columns("mae"), "ratio to linear": "mae_ratio"}
    bounds = {"bracket holds": "holds", "linear ≤ empirical": "lower", "empirical ≤ retangent": "upper"}
    tables = [
        Table("kernel_overall", "The gap's errors.", statistics.select_overall(errors), columns, latex=True),
        Table("kernel_errors", "The errors by setting.", errors, columns, ("setting", "predictor"), collapsed=True),
        Table("kernel_bracket", "The fraction of runs in which the bracket holds.", brackets, key_columns | bounds),
    ]
    return Section("The gap from early kernels", [DESCRIPTION], plots, tables)


def _build_bias(errors: pd.DataFrame, probes: pd.DataFrame, key_columns: dict) -> Section:
    section, linear = Section("Sources of the linear predictor's bias"), errors[errors["predictor"] == "linear"]
    caption = "The linear predictor's bias in the gap, and in each rule's loss."
    section.figures += _make_plots("kernel_bias", caption, linear, figures.plot_bias)
    columns = key_columns | {"gap bias": "bias", "interval": get_interval_columns("bias")}
    columns |= {"BP loss bias": "bp_bias", "FA loss bias": "fa_bias"}
    section.tables.append(Table("kernel_bias", caption, linear, columns, latex=True))
    if probes.empty:
        section.sentences.append(f"Not shown: the curvature probe and the gains. They need {PROBES.directory_name}/.")
        return section
    caption = (
        "The curvature probe α = ⟨K(t) − K(0), K(s) − K(0)⟩ / ‖K(s) − K(0)‖². The linear predictor assumes the dashed "
        "line; below it, the kernel's drift has slowed. The dotted line marks s."
    )
    section.figures += _make_plots("kernel_curvature", caption, probes, figures.plot_curvature)
    caption = (
        "The directional gain rᵀKr / ‖r‖² of the linear predictor's kernel minus that of the true one, both along the "
        "true residual. Below 0, the predicted loss decreases too slowly."
    )
    section.figures += _make_plots("kernel_gain", caption, probes, figures.plot_gains)
    columns = key_columns | {"rule": "rule", "t": "step"}
    alphas = columns | {"actual": "alpha", "interval": get_interval_columns("alpha"), "linear t/s": "linear_alpha"}
    gains = columns | {"actual": "gain", "linear": "linear_gain", "linear − actual": "excess_gain"}
    gains["interval"] = get_interval_columns("excess_gain")
    later, last = probes[probes["step"] > probes["window"]], probes[probes["step"] == probes["horizon"]]
    section.tables += [
        Table("kernel_curvature", "The curvature probe after s.", later, alphas, ("setting", "rule"), latex=True),
        Table("kernel_gain", "The directional gain at T.", last, gains, ("rule",), latex=True),
        Table("kernel_probes", "the loss, the probe and the gains at every probed step.", probes),
    ]
    return section


def _make_plots(name: str, caption: str, frame: pd.DataFrame, draw: Callable[[pd.DataFrame], Figure]) -> list[Plot]:
    plots, studies = [], frame.groupby("study", sort=False)
    for index, (study, rows) in enumerate(studies, 1):
        file_name = f"{name}_study{index}" if len(studies) > 1 else name
        plots += paginate_plots(file_name, f"{caption} Data: {study}.", rows, "setting", SETTINGS_PER_FIGURE, draw)
    return plots
