"""The hash of a user's `_target_` covers the user's modules that it imports, and nothing else."""

import importlib
import shutil
import sys

import pytest

from backflow.config import targets, user_modules
from backflow.config.targets import Target
from backflow.launchers.execution import execute_job
from backflow.monitoring.sweep_status import read_requests
from backflow.store.filesystem import hash_file, hash_json

BUILD = "def build(**_): pass\n"
MODEL = "from torch import nn\nimport toy_layers\ndef build(classes): return toy_layers.build_layers(classes)\n"
LAYERS = "from torch import nn\ndef build_layers(n): return nn.Sequential(nn.Flatten(), nn.Linear(3072, n), nn.{}())\n"
METRIC = "import toy_scale\ndef measure(p, q): return toy_scale.SCALE * (p - q).abs().sum(-1)\n"
JOB = ("break=none", "metric=tv", "stage=init")


def unload_modules():
    for name in [name for name in sys.modules if name.startswith("toy_")]:
        del sys.modules[name]
    importlib.invalidate_caches()
    targets._searches.clear()


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """Write files into a directory on `sys.path`, and unload their modules as a new process would have them."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path / "code")

    def write(files, directory=tmp_path / "code"):
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
        unload_modules()

    yield write
    unload_modules()


def hash_source(name="toy_main.build", **arguments):
    return Target(_target_=name, **arguments).hash_source()


@pytest.mark.parametrize(
    ("source", "other_files", "imported_file"),
    [
        ("import toy_a", {"toy_a.py": "from toy_b import X"}, "toy_b.py"),
        ("import toy_a", {"toy_a.py": "import toy_main, toy_b"}, "toy_b.py"),
        ("def lazy():\n    import toy_a", {}, "toy_a.py"),
        ("def lazy():\n    import toy_p.a", {"toy_p/a.py": "", "toy_p/__init__.py": ""}, "toy_p/__init__.py"),
        ("def lazy():\n    from toy_p.q import a", {}, "toy_p/q/a.py"),
        ("import toy_p.q.a", {"toy_p/q/a.py": "def lazy():\n    from ..b import X"}, "toy_p/b.py"),
        ("import toy_p", {"toy_p/__init__.py": "from . import a"}, "toy_p/a.py"),
        ("from toy_p import *", {"toy_p/__init__.py": "__all__ = ['a']"}, "toy_p/a.py"),
        ("from importlib import import_module\nimport_module('toy_a')", {}, "toy_a.py"),
        ("import importlib\ndef lazy(name): importlib.import_module(f'toy_p.{name}')", {}, "toy_p/a.py"),
        ("import importlib\ndef lazy(block): importlib.import_module(block)", {}, "toy_argument.py"),
    ],
)
def test_edit_to_imported_module_changes_hash(write_files, source, other_files, imported_file):
    write_files(other_files | {"toy_main.py": f"{source}\n{BUILD}", imported_file: "X = 1", "toy_other.py": "X = 1"})
    original = hash_source(block="toy_argument")
    write_files({"toy_other.py": "X = 2"})
    importlib.import_module("toy_other")
    assert hash_source(block="toy_argument") == original
    write_files({imported_file: "X = 2"})
    assert hash_source(block="toy_argument") != original


def test_hash_is_independent_of_location_and_executes_no_lazy_import(write_files, tmp_path, monkeypatch):
    files = {"toy_p/__init__.py": "1 / 0", "toy_p/a.py": "X = 1", "toy_broken.py": "def ("}
    write_files(files | {"toy_main.py": f"def lazy():\n    import toy_p.a, toy_broken, toy_absent\n{BUILD}"})
    original = hash_source()
    monkeypatch.syspath_prepend(shutil.move(tmp_path / "code", tmp_path / "moved"))
    unload_modules()
    assert hash_source() == original and "+" in original


def test_single_file_target_has_released_hash(write_files, tmp_path):
    source = f"import json, numpy, pandas, torch\nif __name__ == '__main__':\n    import toy_a\n{BUILD}"
    write_files({"toy_p/main.py": source, "toy_p/__init__.py": '"""No statement."""', "toy_a.py": "X = 1"})
    assert hash_source("toy_p.main.build") == hash_json([hash_file(tmp_path / "code/toy_p/main.py")])


def test_argument_named_source_changes_identity(write_files):
    write_files({"toy_main.py": BUILD})
    first, second = (Target(_target_="toy_main.build", source=value).get_identity() for value in "ab")
    assert first != second


@pytest.mark.parametrize(("is_direct", "is_covered"), [(True, True), (False, False)])
def test_installed_package_is_covered_unless_from_an_index(write_files, tmp_path, monkeypatch, is_direct, is_covered):
    site = tmp_path / "site-packages"
    record = {"toy_p-1.dist-info/RECORD": "toy_p/__init__.py,,", "toy_p/__init__.py": "X = 1"}
    write_files(record | ({"toy_p-1.dist-info/direct_url.json": "{}"} if is_direct else {}), site)
    write_files({"toy_main.py": f"import toy_p\n{BUILD}"})
    monkeypatch.syspath_prepend(site)
    assert ("+" in hash_source()) == is_covered


def test_editable_install_with_import_hook_is_covered(write_files, tmp_path, monkeypatch):
    class EditableFinder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            location = tmp_path / "project/src/__init__.py"
            return importlib.util.spec_from_file_location(name, location) if name == "toy_p" else None

    write_files({"src/__init__.py": "", "src/a.py": "X = 1"}, tmp_path / "project")
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, EditableFinder])
    assert user_modules.find_user_modules(["toy_p.a"]) == {"toy_p.a": tmp_path / "project/src/a.py"}


def test_edit_to_imported_module_starts_new_group_and_checkpoint(write_files, run_job):
    write_files({"toy_main.py": MODEL, "toy_layers.py": LAYERS.format("ReLU")})
    first = run_job(*JOB, "model._target_=toy_main.build")
    assert "computed at run time" not in first.stdout
    write_files({"toy_layers.py": LAYERS.format("Tanh")})
    rows = run_job(*JOB, "model._target_=toy_main.build", "repeats=3").rows
    assert sorted(rows.group.value_counts()) == [2, 3]
    assert len(list((first.out / "checkpoints").iterdir())) == 2


def test_import_that_the_hash_misses_is_named(write_files, run_job, tmp_path):
    lazy_import = "import sys\ndef build(classes):\n    sys.path.append({!r})\n    import toy_layers\n"
    write_files({"toy_layers.py": LAYERS.format("Tanh")}, tmp_path / "lib")
    source = lazy_import.format(str(tmp_path / "lib")) + "    return toy_layers.build_layers(classes)"
    write_files({"toy_main.py": source})
    assert "toy_layers.py is imported under a name or path" in run_job(*JOB, "model._target_=toy_main.build").stdout


def run_with_released_hashes(run_job, monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(targets, "find_user_modules", lambda *_: {})
        result = run_job(*arguments)
    unload_modules()
    return result


def test_released_group_of_multi_file_model_gets_no_rows(write_files, run_job, monkeypatch):
    write_files({"toy_main.py": MODEL, "toy_layers.py": LAYERS.format("Tanh")})
    arguments = (*JOB, "model._target_=toy_main.build")
    (path,) = (run_with_released_hashes(run_job, monkeypatch, *arguments).out / "shards").iterdir()
    (request,), _ = read_requests(path.parents[1])
    assert "model was planned without a hash of the modules" in execute_job(request.job)
    content, result = path.read_bytes(), run_job(*arguments, "repeats=3")
    assert f"Warning: {path} has an id that does not cover" in result.stdout
    assert path.read_bytes() == content and sorted(result.rows.group.value_counts()) == [2, 3]


def test_released_multi_file_metric_is_extended_with_warning_and_then_checked(write_files, run_job, monkeypatch):
    write_files({"toy_main.py": METRIC, "toy_scale.py": "SCALE = 1"})
    arguments = (*JOB, "+metrics.own._target_=toy_main.measure")
    run_with_released_hashes(run_job, monkeypatch, *arguments)
    result = run_job(*arguments, "repeats=3")
    assert "without a hash of the modules that metric=own imports" in result.stdout and len(result.rows) == 6
    write_files({"toy_scale.py": "SCALE = 2"})
    assert "already holds a different metric" in run_job(*arguments, "repeats=4", check=False).stderr
