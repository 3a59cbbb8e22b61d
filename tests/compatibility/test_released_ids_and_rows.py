"""In an empty directory, each case gives the ids and the rows that commit 624bd8f gives.

A failure means that users' stored results would be computed again, or pooled with rows from other draws.
"""

import json

import compatibility_cases as cases
import pytest

import backflow.aggregate

EXPECTED_IDS = cases.read_expected_json("ids")
EXPECTED_TABLES = {path.stem: cases.read_csv(path) for path in (cases.EXPECTED_DIRECTORY / "rows").glob("*.csv")}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    cases.write_input_files(directory)
    cases.copy_released_checkpoint(directory)
    return directory


@pytest.fixture
def output_directory(input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(input_directory)
    return tmp_path / "output"


def assert_released_rows(case, output_directory, rtol=1e-4, atol=1e-7):
    """The default tolerances allow for a base checkpoint trained in float32. Another draw changes the first digits."""
    expected_tables = {name: rows[rows["case"] == case] for name, rows in EXPECTED_TABLES.items()}
    expected_tables = {name: rows.drop(columns="case") for name, rows in expected_tables.items() if len(rows)}
    tables = cases.read_values(output_directory)
    assert expected_tables
    assert expected_tables.keys() <= tables.keys()
    for name, expected in expected_tables.items():
        # `channels` comes from an iterative fit, which stops within 0.1% of the least squared error.
        cases.assert_rows_close(tables[name], expected, rtol=1e-2 if name == "channels" else rtol, atol=atol)


@pytest.mark.parametrize("name", cases.BUILT_IN_COMMANDS)
def test_built_in_option_has_the_released_ids_and_rows(output_directory, name):
    cases.run_command(cases.BUILT_IN_COMMANDS[name], output_directory)
    assert cases.read_ids(output_directory) == EXPECTED_IDS[f"built_in/{name}"]
    # Muon orthogonalises its update in bfloat16.
    tolerances = {"rtol": 2e-2, "atol": 2e-5} if name.startswith("muon") else {}
    assert_released_rows(f"built_in/{name}", output_directory, **tolerances)


@pytest.mark.parametrize("name", cases.FULL_SIZE_COMMANDS)
def test_full_size_option_has_the_released_ids(output_directory, name):
    """A corrupt file under the expected checkpoint id stops the job before it builds its model."""
    expected = EXPECTED_IDS[f"full_size/{name}"]
    (checkpoint_id,), (job_id,) = expected["checkpoints"], expected["jobs"]
    (output_directory / "checkpoints").mkdir(parents=True)
    (output_directory / "checkpoints" / f"{checkpoint_id}.safetensors").write_bytes(b"corrupt")

    cases.run_command(cases.FULL_SIZE_COMMANDS[name], output_directory, cases.FULL_SIZE_DEFAULTS, expected_exit_code=1)

    assert cases.read_ids(output_directory)["jobs"] == [job_id]
    attempt = json.loads((output_directory / "jobs" / f"{job_id}.attempt.json").read_text(encoding="utf-8"))
    assert checkpoint_id in attempt["cause"]
    backflow.aggregate.main([f"out={output_directory}"])
    unfinished = (output_directory / "summary" / "unfinished.csv").read_text(encoding="utf-8")
    assert [group for group in expected["groups"] if group in unfinished] == expected["groups"]


@pytest.mark.parametrize("name", cases.RANDOM_KEY_COMMANDS)
def test_random_keys_give_the_released_rows(output_directory, name):
    cases.run_command(cases.RANDOM_KEY_COMMANDS[name], output_directory)
    assert_released_rows(f"random_keys/{name}", output_directory)


@pytest.mark.parametrize("name", cases.LIBRARY_CASES)
def test_library_result_has_the_released_ids_and_rows(output_directory, name):
    """A declared replicate has the released ids, which do not cover the user's code and data."""
    cases.save_library_case(name, output_directory, replicate=True)
    assert cases.read_ids(output_directory) == EXPECTED_IDS[f"library/{name}"]
    assert_released_rows(f"library/{name}", output_directory, rtol=1e-7, atol=1e-11)


@pytest.mark.parametrize("name", cases.LIBRARY_CASES)
def test_library_result_has_the_released_rows_under_a_stronger_id(output_directory, name):
    cases.save_library_case(name, output_directory)
    assert set(cases.read_ids(output_directory)["groups"]).isdisjoint(EXPECTED_IDS[f"library/{name}"]["groups"])
    assert_released_rows(f"library/{name}", output_directory, rtol=1e-7, atol=1e-11)
