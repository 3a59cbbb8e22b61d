"""Importing, validating and hashing the callable that a `_target_` key names."""

import functools
import importlib
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from backflow.config.user_modules import UNHASHED_PACKAGES, find_user_file, find_user_modules
from backflow.errors import BackflowError, wrap_target_errors
from backflow.store.filesystem import hash_file, hash_json

# By root modules and string arguments: the files that they import, and the hash of each when they were last searched.
_searches: dict[str, tuple[dict[str, Path], dict[str, str]]] = {}


def extend_sys_path(directories: Sequence[str]) -> None:
    sys.path.extend(directory for directory in directories if directory not in sys.path)


class Target(BaseModel):
    """A callable's dotted name; every other key is one of its arguments."""

    model_config = ConfigDict(frozen=True, extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    def resolve(self) -> Callable[..., Any]:
        with wrap_target_errors(f"_target_={self.target} cannot be imported"):
            # resolve_name would report a submodule's ImportError as a missing attribute of its package.
            try:
                importlib.import_module(self.target.partition(":")[0])
            except ModuleNotFoundError as error:
                if not f"{self.target}.".startswith(f"{error.name}."):  # otherwise the name continues with an attribute
                    raise
            function = resolve_name(self.target)
        if not callable(function):
            raise BackflowError(f"_target_={self.target} must be callable, but is a {type(function).__name__}.")
        return functools.partial(function, **self.arguments) if self.arguments else function

    def check_arguments(self, prefix: str) -> None:
        """Reject values that Python would coerce: the string in `batchnorm=no` is truthy, and `true` equals 1."""
        parameters = inspect.signature(resolve_name(self.target)).parameters if self.arguments else {}
        for name, value in self.arguments.items():
            annotation = parameters[name].annotation if name in parameters else None
            if annotation in (bool, "bool") and not isinstance(value, bool):
                raise BackflowError(f"{prefix}.{name}={value}: expected true or false")
            is_wrong_type = annotation in (int, float, "int", "float") and isinstance(value, bool | str)
            if is_wrong_type or (isinstance(value, float) and not math.isfinite(value)):
                raise BackflowError(f"{prefix}.{name}={value}: expected a finite number")

    def hash_source(self) -> str | None:
        """Return a hash of the files that name and define a user's target, as release 0.1.0 did.

        If those import other modules of the user's, a `+` and a hash of all the modules follow it.
        """
        if self.target.partition(".")[0] in UNHASHED_PACKAGES:
            return None
        function = self.resolve()
        # Also hash the module that exports the name, because a partial or a decorator's wrapper is defined elsewhere.
        module_name = self.target.replace(":", ".")
        while module_name and module_name not in sys.modules:
            module_name = module_name.rpartition(".")[0]
        modules = sys.modules.get(module_name), inspect.getmodule(inspect.unwrap(getattr(function, "func", function)))
        user_modules = [m for m in modules if m and m.__name__.partition(".")[0] not in UNHASHED_PACKAGES]
        files = {Path(file) for module in user_modules if (file := getattr(module, "__file__", None))}
        source_hash = hash_json(sorted(map(hash_file, files)))
        strings = [value for value in _flatten_values(self.arguments) if isinstance(value, str)]
        paths, hashes = _hash_imports(user_modules, strings)
        if "source" in self.arguments:  # `get_identity` overwrites this argument
            return f"{source_hash}+{hash_json([hashes, self.arguments['source']])}"
        return source_hash if set(paths.values()) <= files else f"{source_hash}+{hash_json(hashes)}"

    def get_identity(self) -> dict[str, Any]:
        source = self.hash_source()
        return self.model_dump() | ({"source": source} if source else {})

    def hash_identity(self) -> str:
        """Return a hash of `get_identity`, with the same `+` suffix as `hash_source`."""
        source, separator, suffix = (self.hash_source() or "").partition("+")
        return hash_json(self.model_dump() | ({"source": source} if source else {})) + separator + suffix


def _flatten_values(value: Any) -> list[Any]:
    if not isinstance(value, dict | list):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _flatten_values(item)]


def _hash_imports(modules: list[ModuleType], strings: list[str]) -> tuple[dict[str, Path], dict[str, str]]:
    """Search again only after an edit, so that the result does not change when a job's code extends `sys.path`."""
    key = hash_json([[repr(module) for module in modules], strings])  # a module's `repr` has its name and path
    if key not in _searches or _hash_files(_searches[key][0]) != _searches[key][1]:
        paths = find_user_modules([module.__name__ for module in modules], strings)
        _searches[key] = paths, _hash_files(paths)
    return _searches[key]


def _hash_files(paths: dict[str, Path]) -> dict[str, str]:
    return {name: hash_file(path) for name, path in paths.items() if path.is_file()}


def find_unhashed_files(module_names: Iterable[str]) -> list[Path]:
    """Return the files of the user's modules among `module_names` that no target's hash has covered."""
    hashed_names = {name for paths, _ in _searches.values() for name in paths}
    # torch generates modules whose names start with an underscore.
    names = [name for name in module_names if name not in hashed_names and not name.startswith("_")]
    paths = [find_user_file(name) for name in names] if hashed_names else []
    return sorted(path for path in paths if path and "site-packages" not in path.parts)


class BreakTarget(Target):
    parts: list[str] = Field(default_factory=list)
