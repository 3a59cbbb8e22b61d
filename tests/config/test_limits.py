"""A command may reach each documented limit and not exceed it, and a stored job may exceed it."""

import copy
import json

import pytest

import backflow.kernel.__main__
from backflow.config.composition import Composer
from backflow.config.schema import Config
from backflow.errors import BackflowError
from backflow.monitoring.sweep_status import read_sweep_status

EXPECTED_LIMITS = {"regime.k": 10_000, "horizon": 100_000, "lag": 100_000, "warmup": 1_000_000, "repeats": 100_000}
EXPECTED_LIMITS |= {"seeds": 10_000, "threads": 1024, "pilot.seeds": 10_000, "pilot.repeats": 100_000}


@pytest.fixture(scope="module")
def default_values():
    return Composer("backflow.run", "config", (), "", []).get_defaults()


def set_count(values, key, count):
    values = copy.deepcopy(values)
    parent, _, leaf = key.rpartition(".")
    (values[parent] if parent else values)[leaf] = list(range(count)) if key == "seeds" else count
    return values


@pytest.mark.parametrize(("key", "limit"), EXPECTED_LIMITS.items())
def test_limit_is_accepted_and_next_value_is_rejected(default_values, key, limit):
    Config.from_dict(set_count(default_values, key, limit))
    with pytest.raises(BackflowError, match=rf"^{key}(=| has ){limit + 1}( values)?: the limit is {limit}\.$"):
        Config.from_dict(set_count(default_values, key, limit + 1))


def test_commands_reject_value_before_writing(run_job, tmp_path):
    result = run_job("+arms.long.regime.k=1000000000", check=False)
    assert (result.exit_code, result.stderr) == (1, "error: regime.k=1000000000: the limit is 10000.\n")
    with pytest.raises(BackflowError, match="threads=5000: the limit is 1024"):
        backflow.kernel.__main__.main(["threads=5000", f"out={result.out}"])
    assert not result.out.exists()


def test_sweep_record_above_limits_is_read(run_job):
    out = run_job("break=none").out
    (path,) = out.glob("sweeps/*.json")
    record = json.loads(path.read_bytes())
    record["jobs"][0]["common"] |= {"repeats": 100_001, "threads": 2000, "lag": 200_000}
    path.write_text(json.dumps(record))
    status = read_sweep_status(out)
    assert not status.problems and status.rows["done"].tolist() == [2]
