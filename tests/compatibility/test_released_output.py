"""An output directory written by commit 624bd8f can be read, summarised and extended."""

import re
import shutil

import compatibility_cases as cases
import pandas as pd
import pyarrow.parquet as pq
import pytest
from matplotlib.figure import Figure

import backflow
import backflow.aggregate
import backflow.status

# Text columns of the summaries that hold data. The others are display labels, which may be reworded.
SUMMARY_TEXT_COLUMNS = ("group", "setup", "break", "metric", "verdict", "condition", "predictor")


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    """A copy of the released directory, at another path than the one that it was written to."""
    monkeypatch.chdir(tmp_path)
    cases.write_input_files(tmp_path)
    return shutil.copytree(cases.RELEASED_OUTPUT, tmp_path / "output")


def read_files(directory, subdirectory_names):
    paths = [path for name in subdirectory_names for path in (directory / name).iterdir()]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def count_done_groups(output_directory, capsys):
    """Read the `N done` of the status line that docs/cluster.md shows."""
    capsys.readouterr()
    assert backflow.status.main([f"out={output_directory}"]) == 0
    return int(re.search(r"(\d+) done", capsys.readouterr().out)[1])


def test_pandas_reads_every_table():
    tables = cases.read_tables(cases.RELEASED_OUTPUT)
    assert list(tables) == list(cases.TABLE_NAMES)
    shapes = {name: {"row_count": len(rows), "columns": list(rows.columns)} for name, rows in tables.items()}
    assert shapes == cases.read_expected_json("tables")


def test_load_returns_every_stored_row_and_column(output_directory):
    stored = pq.read_table(cases.RELEASED_OUTPUT / "shards").to_pandas()
    stored = stored.sort_values(["group", "run", "seed", "repeat", "metric"], ignore_index=True)
    pd.testing.assert_frame_equal(backflow.load(output_directory)[stored.columns], stored, check_exact=True)


def test_aggregate_writes_the_released_summaries(output_directory, monkeypatch):
    # Rendering takes most of the command's time and changes no number, so each figure is saved as an empty one.
    save_figure = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda _, *args, **kwargs: save_figure(Figure((1, 1)), *args, **kwargs))
    assert backflow.aggregate.main([f"out={output_directory}"]) == 0
    assert (output_directory / "report.html").is_file()
    assert not (output_directory / "summary" / "unfinished.csv").exists()
    expected_paths = sorted((cases.EXPECTED_DIRECTORY / "summary").glob("*.csv"))
    assert expected_paths
    for path in expected_paths:
        actual, expected = cases.read_csv(output_directory / "summary" / path.name), cases.read_csv(path)
        assert set(expected.columns) <= set(actual.columns), path.name
        columns = [name for name in expected if name in SUMMARY_TEXT_COLUMNS or expected[name].dtype.kind in "bif"]
        pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=1e-7, atol=1e-12, obj=path.name)


def test_status_reports_every_group_as_done(output_directory, capsys):
    # A library result is in no sweep, and only its rows have a `step`.
    library_groups = set(backflow.load(output_directory).dropna(subset="step")["group"])
    group_count = len(set(cases.read_ids(output_directory)["groups"]) - library_groups)
    assert count_done_groups(output_directory, capsys) == group_count
    shutil.rmtree(output_directory / "linearised")
    assert count_done_groups(output_directory, capsys) == group_count - 1


@pytest.mark.parametrize("record_kind", ["attempt", "submission"])
def test_status_reads_job_records_under_their_released_names(output_directory, capsys, record_kind):
    record_name = f"{cases.read_ids(output_directory)['jobs'][0]}.{record_kind}.json"
    (output_directory / "jobs" / record_name).write_text("not JSON")
    backflow.status.main([f"out={output_directory}"])
    assert record_name in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", cases.FIXTURE_COMMANDS)
def test_repeating_a_command_computes_nothing(output_directory, name):
    cases.run_command(cases.FIXTURE_COMMANDS[name], output_directory)
    # A job that starts rewrites its record in jobs/, even if it then stores no row.
    names = (*cases.TABLE_NAMES, "checkpoints", "jobs")
    assert read_files(output_directory, names) == read_files(cases.RELEASED_OUTPUT, names)


def test_released_library_group_is_not_extended_without_replicate(output_directory):
    released = read_files(cases.RELEASED_OUTPUT, ["shards", "curves"])
    with pytest.warns(UserWarning, match="not pooled.*release 0.1.0"):
        cases.save_library_case("draw_from", output_directory, seed=4)
    assert released.items() < read_files(output_directory, ["shards", "curves"]).items()


def test_extending_the_groups_adds_the_released_rows(output_directory):
    for name, override in cases.EXTENSIONS.items():
        cases.run_command(f"{cases.FIXTURE_COMMANDS[name]} {override}", output_directory)
    cases.save_library_case("draw_from", output_directory, seed=4, replicate=True)

    assert read_files(output_directory, ["checkpoints"]) == read_files(cases.RELEASED_OUTPUT, ["checkpoints"])
    extended_tables = cases.read_tables(output_directory)
    for name, stored in cases.read_tables(cases.RELEASED_OUTPUT).items():
        rows = extended_tables[name][stored.columns].merge(stored, how="left", indicator="origin")
        added = rows[rows["origin"] == "left_only"]
        assert len(rows) - len(added) == len(stored), f"A stored row of {name} has changed."
        expected_path = cases.EXPECTED_DIRECTORY / "extended" / f"{name}.csv"
        if expected_path.exists():
            # The stored checkpoints are used, so all the arithmetic is float64. `channels` is an iterative fit.
            rtol = 1e-2 if name == "channels" else 1e-6
            cases.assert_rows_close(added, cases.read_csv(expected_path), rtol=rtol, atol=1e-11)
        else:
            assert added.empty, name
