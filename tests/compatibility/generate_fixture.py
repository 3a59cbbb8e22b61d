"""Write `fixture/`: an output directory of commit 624bd8f, and the ids, rows and summaries that it computes.

This script must be run against commit 624bd8f, and refuses any other source. Run it to add a case, never to make a
failing test pass:

    mkdir /tmp/source && git archive 624bd8f | tar -x -C /tmp/source
    PYTHONPATH=/tmp/source python tests/compatibility/generate_fixture.py

It works in /tmp/example, which must not exist, because configs and logs record absolute paths.
"""

import contextlib
import hashlib
import json
import shutil
from collections import defaultdict
from pathlib import Path

import compatibility_cases as cases
import pandas as pd

import backflow
import backflow.aggregate

WORKING_DIRECTORY = Path("/tmp/example")
RELEASED_SOURCE_HASH = "3c2e9cc0ac24f42f"


def check_source():
    package = Path(backflow.__file__).parent
    source_hash = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()[:16]
    if source_hash != RELEASED_SOURCE_HASH:
        raise SystemExit(
            f"{package} has the source hash {source_hash}, expected {RELEASED_SOURCE_HASH}. "
            "Set PYTHONPATH to a copy of commit 624bd8f."
        )


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def write_released_output(output_directory):
    for command in cases.FIXTURE_COMMANDS.values():
        cases.run_command(command, output_directory)
    cases.save_library_case("draw_from", output_directory)
    shutil.rmtree(output_directory / "locks")  # empty files, which any command creates again


def write_fixture_expectations(output_directory, expected_directory):
    """Write what the released commit reads from its output directory, and what it adds to it."""
    tables = cases.read_tables(output_directory)
    shapes = {name: {"row_count": len(rows), "columns": list(rows.columns)} for name, rows in tables.items()}
    write_json(expected_directory / "tables.json", shapes)

    aggregated = shutil.copytree(output_directory, Path("aggregated"))
    assert backflow.aggregate.main([f"out={aggregated}"]) == 0
    shutil.copytree(
        aggregated / "summary", expected_directory / "summary", ignore=shutil.ignore_patterns("*.tex", ".*")
    )

    extended = shutil.copytree(output_directory, Path("extended"))
    for name, override in cases.EXTENSIONS.items():
        cases.run_command(f"{cases.FIXTURE_COMMANDS[name]} {override}", extended)
    cases.save_library_case("draw_from", extended, seed=4)
    (expected_directory / "extended").mkdir()
    for name, rows in cases.read_tables(extended).items():
        if len(rows) > len(tables[name]):
            added = pd.concat([tables[name], rows]).drop_duplicates(keep=False)
            added = added.drop(columns=["device", "threads", "excess"], errors="ignore")
            added.to_csv(expected_directory / "extended" / f"{name}.csv", index=False)


def write_case_expectations(expected_directory):
    """Run each case in an empty directory, and write its ids and rows."""
    ids, tables = {}, defaultdict(list)
    kinds = {
        "built_in": cases.BUILT_IN_COMMANDS,
        "full_size": cases.FULL_SIZE_COMMANDS,
        "random_keys": cases.RANDOM_KEY_COMMANDS,
        "library": cases.LIBRARY_CASES,
    }
    for kind, commands in kinds.items():
        for name in commands:
            output_directory = Path("case")
            if kind == "library":
                cases.save_library_case(name, output_directory)
            else:
                defaults = cases.FULL_SIZE_DEFAULTS if kind == "full_size" else cases.RUN_DEFAULTS
                cases.run_command(commands[name], output_directory, defaults)
            if kind != "random_keys":
                ids[f"{kind}/{name}"] = cases.read_ids(output_directory)
            if kind != "full_size":
                for table_name, rows in cases.read_values(output_directory).items():
                    tables[table_name].append(rows.assign(case=f"{kind}/{name}").set_index("case"))
            shutil.rmtree(output_directory)
    write_json(expected_directory / "ids.json", ids)
    (expected_directory / "rows").mkdir()
    for table_name, parts in tables.items():
        pd.concat(parts).to_csv(expected_directory / "rows" / f"{table_name}.csv", float_format="%.12g")


def main():
    check_source()
    cases.RELEASED_BEHAVIOUR_OVERRIDES = ()  # commit 624bd8f has none of their keys
    WORKING_DIRECTORY.mkdir()
    output_directory, expected_directory = Path("output"), Path("expected")
    try:
        with contextlib.chdir(WORKING_DIRECTORY):
            expected_directory.mkdir()
            cases.write_input_files(WORKING_DIRECTORY)
            write_released_output(output_directory)
            cases.copy_released_checkpoint(WORKING_DIRECTORY, output_directory)
            write_fixture_expectations(output_directory, expected_directory)
            write_case_expectations(expected_directory)
        shutil.rmtree(cases.RELEASED_OUTPUT.parent, ignore_errors=True)
        shutil.copytree(WORKING_DIRECTORY / output_directory, cases.RELEASED_OUTPUT)
        shutil.copytree(WORKING_DIRECTORY / expected_directory, cases.EXPECTED_DIRECTORY)
    finally:
        shutil.rmtree(WORKING_DIRECTORY)


if __name__ == "__main__":
    main()
