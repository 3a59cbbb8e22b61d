"""Headers, encodings and syntax of the user's YAML files, and lists of seeds."""

import time

import pytest

from backflow import BackflowError
from backflow.config.composition import Composer
from backflow.run import PATH_KEYS

SWAP = "_target_: backflow.protocol.breaks.swap\n"


@pytest.fixture
def compose(tmp_path):
    def compose_values(files, *arguments):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        composer = Composer("backflow.run", "config", PATH_KEYS, "", [f"--config-dir={tmp_path}", *arguments])
        return [item.values for item in composer.expand_sweep()]

    return compose_values


@pytest.mark.parametrize(
    ("group", "package", "other_files"),
    [
        ("break", "breaks.mean", {}),
        ("break", "_global_.breaks.mean", {}),
        ("break", "metrics.mine", {}),
        ("break", "breaks.other", {"break/other.yaml": SWAP}),
        ("break", "breaks.shared", {"break/other.yaml": f"# @package breaks.shared\n{SWAP}"}),
        ("metric", "metrics.tv", {}),
        ("model", "optimizer", {}),
    ],
)
def test_header_of_another_option_is_refused(compose, group, package, other_files):
    with pytest.raises(BackflowError, match=rf"mine\.yaml: its header `# @package {package}` names another option"):
        compose(other_files | {f"{group}/mine.yaml": f"# @package {package}\n{SWAP}"}, f"{group}=mine")


def test_header_with_a_name_that_no_other_option_has_is_accepted(compose):
    (values,) = compose({"break/mine.yaml": f"# @package breaks.unique\n{SWAP}"}, "break=mine")
    assert list(values["breaks"]) == ["unique"]


@pytest.mark.parametrize(
    "content",
    [
        "k: 2  # é".encode("latin-1"),
        "k: 2".encode("utf-16"),
        "k: 2".encode("utf-16-le"),
        *("k: [2", "k: 2\nk: 3", "k:\n\t- 2", "- 2", "2", "k: ${", "# @package\nk: 2", "defaults: 2", "defaults: [2]"),
    ],
)
def test_invalid_file_is_named(compose, content):
    with pytest.raises(BackflowError, match=r"regime/bad\.yaml is not"):
        compose({"regime/bad.yaml": content, "regime/outer.yaml": "defaults: [bad]"}, "regime=outer")


def test_header_after_byte_order_mark_is_read(compose):
    content = "# @package _global_\r\nregime:\r\n  k: 2\r\n".encode("utf-8-sig")
    assert compose({"experiment/short.yaml": content}, "experiment=short")[0]["regime"]["k"] == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["seeds=range(0,3)"], [[0, 1, 2]]),
        (["-m", "seeds=range(3)"], [[0, 1, 2]]),
        (["-m", "++seeds=range(1, 6, 2)", "regime.k=range(1,3)"], [[1, 3, 5], [1, 3, 5]]),
        (["-m", "seeds=range(0,2),range(2,202),[7]"], [[0, 1], list(range(2, 202)), [7]]),
        (["experiment=ranged"], [[4, 5]]),
        (["experiment=ranged", "seeds=[9]"], [[9]]),
    ],
)
def test_range_is_a_list_of_seeds(compose, arguments, expected):
    files = {"experiment/ranged.yaml": "# @package _global_\nseeds: range(4,6)"}
    assert [values["seeds"] for values in compose(files, *arguments)] == expected


@pytest.mark.parametrize("text", ["range(3,3)", "range(0,1,0.5)", "range(0,3,0)", "range(0,1000000000000)", "range(a)"])
def test_invalid_range_is_refused(compose, text):
    with pytest.raises(BackflowError, match="expected a non-empty range of integers"):
        compose({}, f"seeds={text}")


@pytest.mark.parametrize("is_in_file", [False, True])
def test_long_seed_list_composes_quickly(compose, is_in_file):
    seeds, start = list(range(20_000, 0, -2)), time.process_time()
    files = {"experiment/many.yaml": f"# @package _global_\nseeds: {seeds}"}
    configs = compose(files, "-m", "regime.k=1,2,3", "experiment=many" if is_in_file else f"seeds={seeds}")
    assert [values["seeds"] for values in configs] == [seeds] * 3
    assert time.process_time() - start < 5
