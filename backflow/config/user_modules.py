"""Finding the user's modules that a module imports. It parses them, and executes none."""

import ast
import importlib.util
import os
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution
from pathlib import Path

UNHASHED_PACKAGES = ("backflow", "torch", "torchvision")  # shards record their versions instead of a source hash
_LIBRARY_PACKAGES = (*UNHASHED_PACKAGES, "numpy", "__main__")
_IMPORT_FUNCTIONS = ("import_module", "__import__", "resolve_name", "locate")
_UNEXECUTED_CONDITIONS = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def find_user_modules(names: Iterable[str], strings: Iterable[str] = ()) -> dict[str, Path]:
    """Return the files of the user's modules among `names` and all that they import, by module name.

    A module that computes the name of an import is assumed to import each of its own strings, and of `strings`.
    """
    pending, visited, files = list(names), set[str](), dict[str, Path]()
    while pending:
        if not (name := pending.pop()) or name in visited:
            continue
        visited.add(name)
        pending.append(parent := name.rpartition(".")[0])  # importing a module executes its packages
        if name.endswith(".*"):
            spec = _find_spec(parent)
            locations = list(spec.submodule_search_locations or ()) if spec else []
            pending += [f"{parent}.{module.name}" for module in pkgutil.iter_modules(locations)]
        elif path := find_user_file(name):
            files[name], package = path, name if path.stem == "__init__" else parent
            pending += _list_imports(tree, package, strings) if (tree := _parse_file(path)) else ()
    return files


def find_user_file(name: str) -> Path | None:
    """Return the file of a user's module, unless it has no statement, as is common for an `__init__.py`."""
    if not ((spec := _find_spec(name)) and spec.origin and (path := Path(spec.origin)).is_file()):
        return None
    tree = _parse_file(path)
    return None if tree and len(tree.body) == (ast.get_docstring(tree) is not None) else path


def _find_spec(name: str) -> ModuleSpec | None:
    """Return None for a module that does not exist or belongs to a library."""
    package, _, leaf = name.rpartition(".")
    if package:  # `importlib.util.find_spec` would execute the package
        locations = spec.submodule_search_locations if (spec := _find_spec(package)) else None
        return PathFinder.find_spec(leaf, list(locations)) if locations else None
    with suppress(ImportError, ValueError):
        if name.isidentifier() and name not in _LIBRARY_PACKAGES and (spec := importlib.util.find_spec(name)):
            paths = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
            return spec if any(not _is_library_path(Path(path)) for path in paths) else None
    return None


def _is_library_path(path: Path) -> bool:
    """`path` is a top-level module's file or directory."""
    if path.parent.name in ("site-packages", "dist-packages"):
        return path.name not in _list_direct_installs(path.parent)
    return path.parent == Path(os.__file__).parent or path.parent.name == "lib-dynload"


@cache
def _list_direct_installs(site_directory: Path) -> set[str]:
    """Return the top-level names of the distributions that were installed from a path or URL, not from an index."""
    distributions = [Distribution.at(path.parent) for path in site_directory.glob("*.dist-info/direct_url.json")]
    # Conda's packages keep the record of the directory in which they were built.
    direct = [item for item in distributions if (item.read_text("INSTALLER") or "").strip() != "conda"]
    return {file.parts[0] for distribution in direct for file in distribution.files or ()}


def _parse_file(path: Path) -> ast.Module | None:
    """Return None for a compiled module, and for a syntax error, which the import reports if it is ever executed."""
    with suppress(SyntaxError, ValueError):
        return ast.parse(path.read_bytes()) if path.suffix == ".py" else None
    return None


def _list_imports(tree: ast.Module, package: str, strings: Iterable[str]) -> Iterator[str]:
    """Yield every name that may be an imported module. `name.*` stands for the submodules of a package."""
    nodes, names = list(_walk_executed(tree)), list[str]()
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            names += [prefix + alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _IMPORT_FUNCTIONS:
            if node.args and isinstance(node.args[0], ast.Constant):
                names.append(str(node.args[0].value).replace(":", "."))
                continue
            constants = [item.value for item in nodes if isinstance(item, ast.Constant) and isinstance(item.value, str)]
            names += [".*", *(f"{text.replace(':', '.').rstrip('.')}.*" for text in (*constants, *strings))]
    for name in names:
        with suppress(ImportError):  # a relative name outside a package
            yield importlib.util.resolve_name(name, package)


def _walk_executed(root: ast.AST) -> Iterator[ast.AST]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.If) and ast.unparse(node.test) in _UNEXECUTED_CONDITIONS:
            pending += node.orelse
        else:
            pending += ast.iter_child_nodes(node)
