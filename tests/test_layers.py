"""Imports have no cycle between modules, and follow the layers that docs/architecture.md describes."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "backflow"
# Lowest first. A module belongs to the longest name that prefixes it, and may import only from that name or from an
# earlier row.
LAYERS = [
    ["errors", "logs"],
    ["settings", "cli"],
    ["protocol", "store", "vision.settings"],
    ["engine", "stats", "config"],
    ["vision", "report"],
    ["jobs", "library"],
    ["studies", "kernel"],
    ["monitoring"],
    ["launchers"],
    ["run", "status", "aggregate", "kernel.__main__", "merge", "__main__"],
]
# Imports that the order of the layers would allow.
FORBIDDEN_IMPORTS = {
    "protocol": ["hydra", "pathlib"],
    "engine": ["hydra", "backflow.store", "backflow.vision"],
    "stats": ["torch", "backflow.protocol"],
    "report": ["torch", "backflow.protocol", "backflow.engine"],
    "jobs": ["backflow.report", "backflow.vision"],
    "studies": ["backflow.report"],
    "kernel": ["backflow.report"],
    "library": ["hydra", "backflow.config"],
    "monitoring": ["torch"],
}


def read_imports(package_directory):
    """Map each module's name to the names that it imports anywhere, including inside functions."""
    paths = {
        ".".join(path.relative_to(package_directory.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package_directory.rglob("*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                anchor = path.relative_to(package_directory.parent).parts[: -node.level]
                parent = ".".join(filter(None, [*anchor, node.module]))
                candidates = (f"{parent}.{alias.name}" for alias in node.names)
                imports[module] |= {name if name in paths else parent for name in candidates}
    return imports


def find_cycle(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


def find_layer_violations(imports):
    ranks = {name: rank for rank, names in enumerate(LAYERS) for name in names}

    def get_layer(module):
        return max((name for name in ranks if is_within(module, f"backflow.{name}")), key=len)

    def is_allowed(layer, name):
        if any(is_within(name, forbidden) for forbidden in FORBIDDEN_IMPORTS.get(layer, ())):
            return False
        if not is_within(name, "backflow"):
            return True
        return name != "backflow" and (get_layer(name) == layer or ranks[get_layer(name)] < ranks[layer])

    return sorted(
        (module, name)
        for module in imports.keys() - {"backflow"}
        for name in imports[module]
        if not is_allowed(get_layer(module), name)
    )


def write_package(directory, sources):
    for name, source in sources.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    return read_imports(directory)


def test_modules_have_no_import_cycle():
    assert find_cycle(read_imports(PACKAGE_DIRECTORY)) is None


def test_imports_follow_layers():
    assert find_layer_violations(read_imports(PACKAGE_DIRECTORY)) == []


@pytest.mark.parametrize(
    "statement",
    ["import toy.jobs.spec", "from toy.jobs import spec", "from toy.jobs.spec import Job", "from .spec import Job"],
)
def test_function_level_cycle_is_detected(tmp_path, statement):
    sources = {"jobs/__init__.py": "", "jobs/spec.py": "from toy.jobs.runner import run", "jobs/runner.py": ""}
    assert find_cycle(write_package(tmp_path / "toy", sources)) is None
    imports = write_package(tmp_path / "toy", {"jobs/runner.py": f"def run():\n    {statement}"})
    assert set(find_cycle(imports)) == {"toy.jobs.spec", "toy.jobs.runner"}


@pytest.mark.parametrize(
    ("module", "imported"),
    [("store", "backflow.jobs.job"), ("store", "backflow.protocol"), ("jobs", "backflow.report"), ("stats", "torch")],
)
def test_layer_violation_is_detected(tmp_path, module, imported):
    imports = write_package(tmp_path / "backflow", {f"{module}/example.py": f"import backflow.errors, {imported}"})
    assert find_layer_violations(imports) == [(f"backflow.{module}.example", imported)]
