"""Optimizer state as breaks see it, and functions on optimizers and on nested values."""

import hashlib
from collections import deque
from collections.abc import Iterable, Mapping
from enum import Enum
from types import MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

ParamState = dict[Any, Any]  # the optimizer state of one parameter, such as {"momentum_buffer": ...}
OptStates = list[dict[Any, ParamState]]  # for each optimizer, its `state`


def list_parameters(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def get_defaults(optimizer: Optimizer) -> dict[str, Any]:
    """A wrapper that does not call `Optimizer.__init__` may have none."""
    return getattr(optimizer, "defaults", {})


def list_slots(kind: type) -> list[str]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in bases for name, member in vars(base).items() if type(member) is MemberDescriptorType]


def get_attributes(value: Any) -> dict[str, Any]:
    """The attributes of a plain record, in its `__dict__` or its slots. Other objects have none."""
    if isinstance(value, nn.Module | Optimizer | Tensor | Enum | ModuleType):
        return {}
    slots = {name: getattr(value, name) for name in list_slots(type(value)) if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **slots}


def _list_items(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | deque | set):
        return value
    return () if callable(value) else get_attributes(value).values()


def find_instances(value: Any, kind: type) -> list[Any]:
    """The instances of `kind` in nested containers and attributes, outside modules and optimizers."""
    visited, pending = {}, deque([value])
    while pending:
        if id(item := pending.popleft()) not in visited:
            visited[id(item)] = item
            pending.extend(_list_items(item))
    return [item for item in visited.values() if isinstance(item, kind)]


def list_tensors(value: Any) -> list[Tensor]:
    return find_instances(value, Tensor)


def clone_tensors(value: Any) -> dict[int, Any]:
    """A deepcopy memo for the tensors in `value`, which deepcopy refuses if they have an autograd history."""
    return {id(x): x if isinstance(x, nn.Parameter) else x.detach().clone() for x in list_tensors(value)}


def find_optimizers(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """`optimizers`, followed by all that they wrap."""
    found = list(optimizers)
    for optimizer in found:
        attributes = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")]
        found += [inner for inner in find_instances(attributes, Optimizer) if not any(inner is x for x in found)]
    return found


def find_modal_optimizers(optimizers: Iterable[Optimizer]) -> list[Any]:
    """Those with `train` and `eval` methods, such as schedule-free optimizers, which keep other weights for each."""
    return [
        x for x in find_optimizers(optimizers) if all(callable(getattr(x, name, None)) for name in ("train", "eval"))
    ]


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """A hash of the tensors' values, independent of their device and memory layout."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().to_dense().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
