"""Every table of an output directory."""

from pathlib import Path

from backflow.errors import collect_errors
from backflow.store.kernel import GAPS, PROBES
from backflow.store.shards import CURVES, DIAGNOSTICS, PILOTS, SHARDS
from backflow.store.studies import CHANNELS, CURRICULA, MAPS, PREDICTIONS, TRANSITIONS

# A table that marks work as done follows the tables that are part of that work, as in the order of a job's writes.
TABLES = (CURVES, DIAGNOSTICS, SHARDS, PILOTS, CHANNELS, MAPS, PREDICTIONS, CURRICULA, TRANSITIONS, PROBES, GAPS)


def find_file_problems(out: Path, checked_ids: set[str]) -> list[str]:
    """Return a message for each conflict between files, and for unreadable files whose id is not in `checked_ids`."""
    problems: list[str] = []
    for table in TABLES:
        for file_id, names in table.index_files(out).items():
            if len(names) > 1 or file_id not in checked_ids:
                with collect_errors(problems):
                    table.read_group(file_id, out)
    return list(dict.fromkeys(problems))
