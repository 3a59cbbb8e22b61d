"""Constants and helper functions that the sections share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import pandas as pd

from backflow.report.figures.forest import plot_forest
from backflow.report.figures.style import format_axis_label, style_breaks
from backflow.report.formatting import format_count
from backflow.report.page import Plot, Section
from backflow.stats.cross_group import MissingData

INTERVAL = ("ci_low", "ci_high")
FOREST_ROWS = 25
MAX_ANSWERS = 3
MARKER_NOTE = "Lines are 95% intervals. A hollow point is negligible, inconclusive, inflated or from a degenerate base."
VERDICT_COLUMNS = {"95% interval": INTERVAL, "q": "q", "verdict": "verdict", "seeds": "seeds", "n": "n"}


def truncate_answers(answers: list[str]) -> list[str]:
    """Keep the first `MAX_ANSWERS`, so that the top of the page stays short for a large sweep."""
    omitted = len(answers) - MAX_ANSWERS
    return answers[:MAX_ANSWERS] + [f"The tables contain {format_count(omitted, 'more set-up')}."] * (omitted > 0)


@contextmanager
def skip_unsupported(section: Section, description: str) -> Iterator[None]:
    """Catch `MissingData`, and add a sentence to `section` that names the required data."""
    try:
        yield
    except MissingData as error:
        section.sentences.append(f"Not shown: {description}. It needs {error}.")


def paginate_plots(name: str, caption: str, frame: pd.DataFrame, by: str, size: int, draw: Callable) -> list[Plot]:
    """Split `frame` into figures that each have at most `size` distinct values of the column `by`."""
    pages = [page for _, page in frame.groupby(pd.factorize(frame[by])[0] // size)]
    if len(pages) == 1:
        return [Plot(name, caption, partial(draw, frame))]
    return [
        Plot(f"{name}_{index}", f"Part {index} of {len(pages)}. {caption}", partial(draw, page))
        for index, page in enumerate(pages, 1)
    ]


def paginate_forest(name: str, caption: str, estimates: pd.DataFrame, quantity: str) -> list[Plot]:
    """Return forest plots of `estimates`, with one row per `label` and one colour per break."""
    styles, xlabel = style_breaks(estimates["break"]), format_axis_label(estimates, quantity)
    draw = partial(plot_forest, hue="break", styles=styles, xlabel=xlabel)
    return paginate_plots(name, caption, estimates, "label", FOREST_ROWS, draw)
