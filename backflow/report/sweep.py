"""The part of the report that lists the missing work of an unfinished sweep."""

from backflow.report.formatting import format_count, format_list
from backflow.report.page import Part, Section, Table
from backflow.store.tables import TableContents


def build_sweep_part(status: TableContents) -> Part:
    """`status` has one row for each requested group, as in `backflow.status`."""
    unfinished = status.rows[status.rows["state"] != "done"]
    if unfinished.empty:
        return Part(status.problems)
    warnings = [f"The sweep is unfinished in {len(unfinished)} of its {format_count(len(status.rows), 'group')}."]
    for state, groups in unfinished.groupby("state"):
        causes = [f" ({cause})" if cause else "" for cause in groups["cause"].fillna("")]
        warnings.append(f"{state.capitalize()}: {format_list(groups['label'] + causes)}.")
    commands = [command for command in unfinished["command"].dropna().unique() if command]
    warnings += [f"To finish it: {format_list(commands, limit=2)}"] if commands else []
    columns = {"group": "label", "state": "state", "done": "done", "expected": "wanted", "cause": "cause", "log": "log"}
    table = Table("unfinished", "The groups that are not done.", unfinished, columns, ("state",))
    return Part(status.problems, warnings, sections=[Section("Unfinished work", tables=[table])])
