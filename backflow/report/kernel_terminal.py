"""Terminal output of the kernel predictors' errors. Jobs use it, so it imports no plotting library."""

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table

from backflow.report.formatting import escape_text, format_count, format_interval, format_number
from backflow.stats.kernel import SETTING_KEY, select_overall


def print_errors(console: Console, errors: pd.DataFrame) -> None:
    for (study, setting), rows in select_overall(errors).groupby(SETTING_KEY, sort=False):
        seeds, gap = format_count(rows["seeds"].iloc[0], "seed"), format_number(rows["empirical"].iloc[0], signed=True)
        console.print(escape_text(f"{study}, {setting}, {seeds}: the empirical gap FA − BP is {gap}."))
        headings = (Column(heading, justify="right") for heading in ("gap", "bias", "95% interval", "mean abs. error"))
        table = Table("predictor", *headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows.itertuples():
            gap, bias = format_number(row.gap, signed=True), format_number(row.bias, signed=True)
            interval = format_interval(row.bias_low, row.bias_high)
            table.add_row(escape_text(row.predictor), gap, bias, interval, format_number(row.mae))
        console.print(table, soft_wrap=False)


def describe_diverged(rows: pd.DataFrame) -> list[str]:
    return [
        f"The predictor {predictor} diverged in {format_count(len(runs), 'run')} of {study}, though training did not. "
        "Its errors include these runs. Reduce lr, or the difference between horizon and window."
        for (study, predictor), runs in rows[rows["diverged"]].groupby(["study", "predictor"])
    ]
