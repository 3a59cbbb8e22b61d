"""Finding the mutable state that is reachable from some Python objects, and reading and writing it in place."""

import array
import copy
import dis
import functools
import math
import operator
import random
import sys
import sysconfig
import threading
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from backflow.engine.tensor_state import (
    has_tensor_content,
    is_writable,
    read_hooks,
    read_tensor,
    write_hooks,
    write_tensor,
)
from backflow.protocol.state import list_slots

_UNSET = object()
_OPAQUE_MODULES = ("torch._dynamo", "torch._inductor", "backflow.engine.iterator_guard")
_IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]))


class Accessor(NamedTuple):
    read: Callable[[Any], Any]  # returns a list if the content consists of references to other objects
    write: Callable[[Any, Any], object]
    has_content: Callable[[Any, Any], bool]


class Node(NamedTuple):
    """One unit of mutable state, with its content at some moment."""

    target: Any
    accessor: Accessor
    content: Any
    path: str  # for error messages


def _make_accessor(read: Callable[[Any], list[Any]], write: Callable[[Any, list[Any]], object]) -> Accessor:
    def has_content(target: Any, content: list[Any]) -> bool:
        return len(current := read(target)) == len(content) and all(map(operator.is_, current, content))

    return Accessor(read, write, has_content)


def _has_dict_content(target: dict[Any, Any], content: list[Any]) -> bool:
    if not content:  # most are a module's empty dicts of hooks
        return not target
    return 2 * len(target) == len(content) and all(map(operator.is_, [*target.keys(), *target.values()], content))


def _write_dict(target: dict[Any, Any], content: list[Any]) -> None:
    base: Any = OrderedDict if isinstance(target, OrderedDict) else dict  # a subclass may forbid mutation
    base.clear(target)
    for key, value in zip(content[: len(content) // 2], content[len(content) // 2 :], strict=True):
        base.__setitem__(target, key, value)


def _write_collection(target: Any, content: Any) -> None:
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(content)


def _read_attribute(target: tuple[Any, str]) -> list[Any]:
    owner, name = target
    try:
        return [owner[name] if type(owner) is dict else getattr(owner, name)]
    except (KeyError, AttributeError, ValueError):  # an empty cell raises ValueError
        return [_UNSET]


def _write_attribute(target: tuple[Any, str], content: list[Any]) -> None:
    (owner, name), (value,) = target, content
    api: Any = type if isinstance(owner, type) else object  # bypasses frozen dataclasses
    if value is _UNSET:
        (dict.__delitem__ if type(owner) is dict else api.__delattr__)(owner, name)
    else:
        (dict.__setitem__ if type(owner) is dict else api.__setattr__)(owner, name, value)


def _make_value_accessor(read: Callable[[Any], Any], write: Callable[[Any, Any], object]) -> Accessor:
    return Accessor(read, write, lambda target, content: repr(read(target)) == repr(content))


class SerializedState:
    """An object whose `state_dict` may expose state that its attributes do not."""

    def __init__(self, owner: Any, shared: Iterable[Any]) -> None:
        memo = {id(item): item for item in shared}
        self.read = lambda: (copy.deepcopy(owner.state_dict(), dict(memo)),)
        self.write = lambda content: owner.load_state_dict(copy.deepcopy(content[0], dict(memo)))


TENSOR = Accessor(read_tensor, write_tensor, has_tensor_content)
_HOOKS = Accessor(read_hooks, write_hooks, lambda tensor, content: read_hooks(tensor) == content)
_ATTRIBUTE = _make_accessor(_read_attribute, _write_attribute)
_ACCESSORS: dict[Any, Accessor] = {
    Tensor: TENSOR,
    SerializedState: Accessor(lambda x: x.read(), lambda x, content: x.write(content), lambda *_: False),
    dict: Accessor(lambda target: [*target.keys(), *target.values()], _write_dict, _has_dict_content),
    list | deque | set: _make_accessor(list, _write_collection),
    np.ndarray: Accessor(np.copy, np.copyto, lambda target, content: target.tobytes() == content.tobytes()),
    bytearray | array.array: Accessor(
        lambda x: x[:], lambda x, content: x.__setitem__(slice(None), content), operator.eq
    ),
    random.Random: Accessor(random.Random.getstate, random.Random.setstate, lambda x, content: x.getstate() == content),
    torch.Generator: Accessor(
        lambda x: x.get_state(), lambda x, y: x.set_state(y), lambda x, y: x.get_state().equal(y)
    ),
    np.random.RandomState: _make_value_accessor(lambda x: x.get_state(), lambda x, content: x.set_state(content)),
    np.random.BitGenerator: _make_value_accessor(lambda x: x.state, lambda x, content: setattr(x, "state", content)),
}


@functools.lru_cache(maxsize=1024)
def _get_accessor(kind: type) -> Accessor | None:
    return next((accessor for types, accessor in _ACCESSORS.items() if issubclass(kind, types)), None)


def is_opaque(value: Any) -> bool:
    """Whether `value` is input data, I/O or interpreter machinery, which must not be rolled back."""
    kind: Any = type(value)  # isinstance would trigger lazy proxies
    if issubclass(kind, Tensor):
        return not is_writable(value)
    if issubclass(kind, np.ndarray):
        return issubclass(kind, np.memmap) or not value.flags.writeable
    if issubclass(
        kind, nn.Module | Optimizer | tuple | frozenset | SimpleNamespace | Namespace | WeakKeyDictionary
    ) or _get_accessor(kind):
        return False
    module = str(kind.__module__)
    if module == "collections":
        return False
    if module.partition(".")[0] in sys.stdlib_module_names or module.startswith(_OPAQUE_MODULES):
        return True
    # A background thread, as in a package's asynchronous logger, would race with the restoration.
    has_thread = any(issubclass(type(item), threading.Thread) for item in get_instance_dict(value).values())
    if has_thread and not is_user_namespace(getattr(sys.modules.get(module), "__dict__", {})):
        return True
    return issubclass(kind, Dataset | DataLoader | _BaseDataLoaderIter | threading.Thread | type | ModuleType)


def get_instance_dict(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def is_user_namespace(namespace: dict[str, Any]) -> bool:
    file = str(namespace.get("__file__") or "")
    if not file:
        return namespace.get("__name__") not in sys.modules or namespace.get("__name__") == "__main__"
    return "site-packages" not in file and not any(map(Path(file).is_relative_to, _LIBRARY_DIRECTORIES))


def list_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code` and of the functions and comprehensions inside it."""
    yield from (instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from list_instructions(constant)


@functools.lru_cache(maxsize=1024)
def _list_global_names(code: CodeType) -> set[str]:
    return {instruction.argval for instruction in list_instructions(code) if instruction.opname.endswith("_GLOBAL")}


class GraphWalker:
    """Follows containers, attributes, slots and closures and, if asked to, the globals and classes of user code."""

    def __init__(
        self, follows_globals: bool, known: Container[Hashable] = (), leaf_types: tuple[type, ...] = ()
    ) -> None:
        self._leaf_types = leaf_types  # whose instances are visited but not entered
        self.follows_globals, self.known = follows_globals, known
        self.max_references = math.inf  # the children of a larger container are only listed in `deferred`
        self.deferred: list[tuple[str, Any]] = []
        self.visited: dict[Hashable, Any] = {}  # holds the objects, so that their ids stay unique

    def find_nodes(self, roots: Iterable[tuple[str, Any]], read_values: bool = True) -> dict[Hashable, Node]:
        """The nodes that are reachable from the (path, object) `roots` and were not found before."""
        nodes, pending = dict[Hashable, Node](), list(roots)
        while pending:
            path, value = pending.pop()
            if type(value) in _IMMUTABLE_TYPES:
                continue
            is_attribute = type(value) is AttributeReference
            key = (id(value[0]), value[1]) if is_attribute else id(value)
            if key in self.visited or key in self.known:
                continue
            self.visited[key] = value
            if issubclass(type(value), self._leaf_types):
                continue
            if not is_attribute:
                pending.extend(self._list_code_references(path, value))
                if is_opaque(value):
                    continue
                pending.extend(self._list_members(path, value))
            if accessor := _ATTRIBUTE if is_attribute else _get_accessor(cast(Any, type(value))):
                content = accessor.read(value) if read_values or accessor is not TENSOR else None
                nodes[key] = Node(value, accessor, content, path)
                is_large = type(content) is list and len(content) > self.max_references
                (self.deferred if is_large else pending).extend(list_children(nodes[key]))
                if accessor is TENSOR and read_values and value.requires_grad and value.is_leaf:
                    nodes[key, "hooks"] = Node(value, _HOOKS, read_hooks(value), path)
        return nodes

    def _list_members(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if kind in (dict, list, SerializedState):
            return
        if issubclass(kind, tuple | frozenset):
            yield from ((path, item) for item in value)
        if issubclass(kind, np.random.Generator):
            yield path, value.bit_generator
        if kind.__dictoffset__ and kind is not OrderedDict:
            yield path, get_instance_dict(value)
        yield from ((f"{path}.{name}", AttributeReference(value, name)) for name in list_slots(kind))
        yield kind.__name__, kind

    def _list_code_references(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if kind is FunctionType:
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                yield name, cell
            yield path, (value.__defaults__, value.__kwdefaults__, vars(value))
            if self.follows_globals and is_user_namespace(value.__globals__):
                yield from (
                    (name, AttributeReference(value.__globals__, name)) for name in _list_global_names(value.__code__)
                )
        elif kind is CellType:
            yield path, AttributeReference(value, "cell_contents")
        elif kind is MethodType:
            yield path, (value.__self__, value.__func__)
        elif kind is type(len) and not issubclass(type(value.__self__), ModuleType):  # such as `history.append`
            yield path, value.__self__
        elif issubclass(kind, functools.partial):
            yield path, (value.func, value.args, value.keywords)
        elif kind in (staticmethod, classmethod, property):
            yield path, value.fget if kind is property else value.__func__
        elif self.follows_globals and issubclass(kind, type | ModuleType):
            is_class = issubclass(kind, type)
            module = sys.modules.get(value.__module__) if is_class else value
            if module is None or is_user_namespace(vars(module)):
                for name, member in list(vars(value).items()):
                    if callable(member) or hasattr(type(member), "__get__"):
                        yield name, member
                    if not name.startswith("__") and not hasattr(type(member), "__get__"):
                        yield f"{path}.{name}", AttributeReference(value if is_class else vars(value), name)
                yield path, getattr(value, "__bases__", ())


class AttributeReference(NamedTuple):
    """One slot, cell, class attribute or global variable. Its namespace's other names are not state."""

    owner: Any
    name: str


def list_children(node: Node) -> Iterator[tuple[str, Any]]:
    """The (path, object) pairs that the node's content refers to."""
    if type(node.content) is list:
        is_dict, half = isinstance(node.target, dict), len(node.content) // 2
        for index, child in enumerate(node.content):
            if type(child) not in _IMMUTABLE_TYPES:
                key = node.content[index - half] if is_dict and index >= half else None
                yield (f"{node.path}.{key}" if type(key) is str else node.path), child
