"""Hashes of user code and of the values that it reads, which are equal across the runs of one configuration.

A value is described before and after the measurement. Whatever changed is training state, such as a counter, a cache
or a weight average, and is omitted. So are seeds, random generators, the model's weights and the optimizers.
"""

import dataclasses
import enum
import functools
import gc
import hashlib
import inspect
import io
import marshal
import numbers
import random
import re
import sys
from argparse import Namespace
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from backflow.engine.object_graph import get_instance_dict, is_user_namespace
from backflow.library.code_accesses import Access, hash_code, list_accesses
from backflow.protocol.state import hash_tensors, list_slots

# Larger values are sampled at even intervals.
MAX_ARRAY_VALUES = 2**22
MAX_ITEMS = 1024
MAX_DEPTH = 40

SEED_NAME = re.compile(r"(^|[^a-z])seeds?($|[^a-z])", re.IGNORECASE)
MODULE_INTERNALS = frozenset(vars(nn.Module()))
REPR_TYPES = (type(None), str, bytes, numbers.Number, np.generic, enum.Enum, PurePath, range, slice, torch.dtype)
STATE_TYPES = (
    *(Optimizer, ReduceLROnPlateau, torch.GradScaler, torch.Generator, torch.device, io.IOBase),
    *(np.random.Generator, np.random.RandomState, random.Random),
)
# Their functions are identified by name, so that an upgrade does not split a group.
STABLE_PACKAGES = {"backflow", "numpy", "torch", "torchvision", *sys.stdlib_module_names}
MISSING = object()


@dataclasses.dataclass(eq=False, slots=True)
class Description:
    label: str
    children: Mapping[str, "Description"] = dataclasses.field(default_factory=dict)


def hash_constant_part(before: Description, after: Description) -> str:
    """Hash what two descriptions of one value have in common."""

    @functools.cache
    def hash_pair(first: Description, second: Description) -> str | None:
        if first.label != second.label:
            return None
        names = sorted(first.children.keys() & second.children.keys())
        parts = {name: part for name in names if (part := hash_pair(first.children[name], second.children[name]))}
        return _hash_bytes(repr((first.label, parts)).encode()) if parts or not names else None

    return (hash_pair(before, after) or "variable")[:12]


class Describer:
    """Describes values as they are now. It runs no user code, except lookups and `extra_repr`."""

    def __init__(self, model: nn.Module, error_label: str) -> None:
        """`error_label` describes a value that raises when it is inspected. It must differ between runs."""
        self._model, self._error_label, self._depth = model, error_label, 0
        # A criterion's buffers are class weights, so it is described like a module outside the model.
        self._model_modules = {id(x) for x in model.modules() if not isinstance(x, nn.modules.loss._Loss)}
        self._descriptions: dict[Any, tuple[Any, Description]] = {}  # holds each value, so that its id stays unique
        for module in model.modules():
            for value in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
                if isinstance(value, Tensor):
                    self._descriptions[id(value)] = value, Description("model tensor")

    def describe(self, value: Any) -> Description:
        if issubclass(type(value), REPR_TYPES):
            return Description(repr(value))
        if id(value) not in self._descriptions:
            self._descriptions[id(value)] = value, Description(type(value).__qualname__)  # ends a cycle
            if self._depth < MAX_DEPTH and not issubclass(type(value), STATE_TYPES):
                self._depth += 1
                try:
                    self._descriptions[id(value)] = value, self._describe_new(value)
                except Exception:
                    self._descriptions[id(value)] = value, Description(self._error_label)
                self._depth -= 1
        return self._descriptions[id(value)][1]

    def _describe_all(self, label: str, members: Iterable[tuple[Any, Any]]) -> Description:
        return Description(label, {str(key): self.describe(x) for key, x in members if not SEED_NAME.search(str(key))})

    def _describe_new(self, value: Any) -> Description:
        kind = type(value)
        if issubclass(kind, pd.DataFrame | pd.Series | Image):
            return self.describe(np.asarray(value))
        if issubclass(kind, np.ndarray) and value.dtype == object:
            return self.describe(value.tolist())
        if issubclass(kind, Tensor | np.ndarray):
            return Description(_hash_array(value))
        if issubclass(kind, FunctionType | MethodType):
            return self._describe_function(value)
        if issubclass(kind, type | ModuleType):
            return self._describe_namespace(value)
        if issubclass(kind, nn.Module):
            return self._describe_module(value)
        if issubclass(kind, dict | list | tuple | deque | set | frozenset):
            return self._describe_collection(value)
        return self._describe_all(kind.__qualname__, [("class", kind), *_list_members(value)])

    def _describe_collection(self, value: Any) -> Description:
        label = f"collection of {len(value)}"
        if isinstance(value, set | frozenset):  # whose order differs between processes
            return Description(repr(sorted(hash_constant_part(x, x) for x in map(self.describe, value))))
        if len(value) > MAX_ITEMS:
            with suppress(ValueError):  # unless it holds only built-in types
                return Description(_hash_bytes(marshal.dumps(value, 2)))
        items = list(value.items() if isinstance(value, dict) else enumerate(value))[:: len(value) // MAX_ITEMS + 1]
        members = [(key if isinstance(key, REPR_TYPES) else index, x) for index, (key, x) in enumerate(items)]
        return self._describe_all(label, [*members, *get_instance_dict(value).items()])

    def _describe_namespace(self, value: Any) -> Description:
        if isinstance(value, ModuleType):
            members = list(vars(value).items()) if is_user_namespace(vars(value)) else []
            return self._describe_all(value.__name__, [item for item in members if not item[0].startswith("__")])
        members = [
            (f"{base.__qualname__}.{name}", member)
            for base in filter(_is_user_class, value.__mro__)
            for name, member in vars(base).items()
            if not name.startswith(("__", "_abc")) or isinstance(member, FunctionType)
        ]
        return self._describe_all(value.__qualname__, members)

    def _describe_module(self, module: nn.Module) -> Description:
        members = {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}
        if id(module) in self._model_modules:
            # A user's model may hold logs and paths, so only the attributes that its code reads count.
            bases = [base for base in type(module).__mro__ if _is_user_class(base) and "forward" in vars(base)]
            members = {name: x for name, x in members.items() if not bases and isinstance(x, int | float | tuple)}
            members |= {f"forward {index}": MethodType(vars(x)["forward"], module) for index, x in enumerate(bases)}
            members["extra_repr"] = re.sub(" at 0x[0-9a-f]+", "", module.extra_repr())
        else:
            # One hash, so that the buffers of a weight average are omitted together with its weights.
            tensors = [*module.parameters(False), *module.buffers(False)]
            members |= {"class": type(module), "tensors": " ".join(map(_hash_array, tensors))}
        return self._describe_all(type(module).__qualname__, [*members.items(), *module.named_children()])

    def _describe_function(self, value: Any) -> Description:
        function, owner = (value.__func__, value.__self__) if isinstance(value, MethodType) else (value, MISSING)
        if not isinstance(function, FunctionType):
            return self._describe_all("method", [("function", function), ("self", owner)])
        code, variables, arguments = function.__code__, _read_closure(function), _read_arguments(function, owner)
        if not is_user_namespace(function.__globals__):
            is_stable = str(function.__globals__.get("__name__")).partition(".")[0] in STABLE_PACKAGES
            label = code.co_qualname if is_stable else hash_code(code)
            has_own_values = "<locals>" in code.co_qualname or owner is not MISSING
            return self._describe_all(label, (variables | arguments).items() if has_own_values else ())
        key = id(function), id(owner)  # each lookup creates another method object, so `describe` sees no cycle
        if key not in self._descriptions:
            self._descriptions[key] = value, Description("function")
            members = []
            for access in list_accesses(code):
                scope = arguments if access.is_local else ChainMap(arguments, variables, function.__globals__)
                if access.name in scope or self._may_be_model(access):
                    members.append(_resolve_access(scope.get(access.name, self._model), access))
            self._descriptions[key] = value, self._describe_all(hash_code(code), members)
        return self._descriptions[key][1]

    def _may_be_model(self, access: Access) -> bool:
        """Return whether a variable of unknown value is used like the model, as in `model.compute_loss(batch)`."""
        is_attribute, name = access.steps[0] if access.steps else (False, "")
        namespaces = map(vars, [self._model, *filter(_is_user_class, type(self._model).__mro__)])
        return is_attribute and any(name in namespace for namespace in namespaces)


def _read_closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            variables[name] = cell.cell_contents
    return variables


def _read_arguments(function: FunctionType, owner: Any) -> dict[str, Any]:
    """Return the arguments that are known before a call: the defaults, and the `owner` of a method."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    arguments = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    arguments |= function.__kwdefaults__ or {}
    return arguments if owner is MISSING else arguments | {names[0] if names else "self": owner}


def _resolve_access(value: Any, access: Access) -> tuple[str, Any]:
    """Return the path and the value of the longest part of `access` that can be evaluated."""
    path, owner = access.name, None
    for is_attribute, key in access.steps:
        if issubclass(type(value), (*STATE_TYPES, Tensor, np.ndarray)):
            return path, value
        try:
            member = inspect.getattr_static(value, key, None) if is_attribute else None
            if isinstance(member, property) and member.fget:
                return f"{path}.{key}", MethodType(member.fget, value)
            if not (is_attribute or isinstance(value, list | tuple) or (isinstance(value, Mapping) and key in value)):
                return path, value
            owner, value, path = value, getattr(value, key) if is_attribute else value[key], f"{path}.{key}"
        except Exception:
            return path, value
    # A logger or a list of results receives values and provides none.
    is_method = isinstance(value, MethodType | BuiltinFunctionType) and access.steps
    if access.is_statement and is_method and not isinstance(owner, LRScheduler) and not _is_user_class(type(owner)):
        return f"{path}()", None
    return path, value


def _list_members(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, functools.partial):
        return [("function", value.func), ("arguments", value.args), *value.keywords.items()]
    if kind is BuiltinFunctionType:
        return [("name", value.__qualname__), ("self", value.__self__)]
    if kind in (staticmethod, classmethod, property):
        return [("function", value.fget if kind is property else value.__func__)]
    if kind is GeneratorType:
        cells = tuple(CellType() for _ in value.gi_code.co_freevars)  # their values are among the locals
        function = value.gi_frame and FunctionType(value.gi_code, value.gi_frame.f_globals, closure=cells)
        return [("function", function), *inspect.getgeneratorlocals(value).items()]
    if issubclass(kind, DataLoader | _BaseDataLoaderIter):
        names = ("dataset", "collate_fn", "batch_size", "sampler", "_dataset", "_collate_fn", "_index_sampler")
        return [item for item in vars(value).items() if item[0] in names]
    if str(kind.__module__).partition(".")[0] in sys.stdlib_module_names and kind not in (SimpleNamespace, Namespace):
        is_iterator = issubclass(kind, Iterator) and not get_instance_dict(value)  # such as `map` or `itertools.cycle`
        if is_iterator:
            return enumerate(gc.get_referents(value))
        return [item for item in get_instance_dict(value).items() if item[0] in ("__wrapped__", "data", "maps")]
    slots = [(name, getattr(value, name, None)) for name in list_slots(kind)]
    return [("name", value.__name__)] if kind is np.ufunc else [*slots, *get_instance_dict(value).items()]


def _is_user_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or is_user_namespace(vars(module))


def _hash_array(array: Any) -> str:
    if isinstance(array, Tensor):
        array = (array.dequantize() if array.is_quantized else array).detach().to_dense()
    flat = array.reshape(-1) if isinstance(array, Tensor) else array.flat
    values = flat[:: len(flat) // MAX_ARRAY_VALUES + 1]
    digest = hash_tensors([values.clone()]) if isinstance(values, Tensor) else _hash_bytes(values.tobytes())
    return f"{array.dtype} {tuple(array.shape)} {digest}"


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
