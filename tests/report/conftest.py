import pytest

from backflow.aggregate import aggregate
from benchmarks.synthetic_shards import SyntheticGroup, make_grid, make_job_group


@pytest.fixture(scope="session")
def unescaped_name():
    return "_<b>50%_a&b $x^$ [red]"


@pytest.fixture(scope="session")
def full_report(tmp_path_factory, unescaped_name):
    """A small aggregated grid with every diagnostic and curve, an ablation, and names that require escaping."""
    out = tmp_path_factory.mktemp("report")
    for group in make_grid(["cifar100"], ["vgg11", unescaped_name], ["none", "reset", "mean"], repeats=4):
        group.write(out, diagnostics=True, decay=0.9 if group.group.names["regime"] == "standard" else None)
    SyntheticGroup(make_job_group(changes={"regime.momentum": 0}, model="vgg11"), repeats=4).write(out)
    SyntheticGroup(make_job_group("=1+1", model="vgg11"), repeats=4).write(out)
    assert aggregate(out, compare="regime.momentum") == 0
    return out
