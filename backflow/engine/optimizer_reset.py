"""The state of a new optimizer with the same hyperparameters, for the break `reset`.

Hyperparameters are never replaced. Only state is, and its initial value comes from a new instance if the constructor
can be called, or else from `defaults` and lazy initialisation. If neither determines it, `reset` is refused.
"""

import functools
import inspect
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from numbers import Real
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from backflow.engine.object_graph import list_instructions
from backflow.errors import BackflowError
from backflow.protocol.state import find_instances, find_optimizers, get_defaults, list_parameters, list_tensors

# Attributes that PyTorch and its schedulers set on any optimizer.
_INTERNALS = frozenset({"state", "defaults", "param_groups", "_opt_called", "_warned_capturable_if_run_uncaptured"})


class Assignments(NamedTuple):
    """What an optimizer's step assigns, including in branches that the observed steps did not take."""

    attributes: set[str]
    group_keys: set[str]  # as in `group["key"] = ...`
    other_keys: set[str]
    arguments: set[str]  # of the constructors, which are hyperparameters
    constants: dict[str, Any]  # attributes that the constructors set to a literal


class InitialState(NamedTuple):
    state: dict[Any, Any]
    attributes: dict[str, Any]
    groups: list[dict[str, Any]]
    parameter_attributes: list[dict[str, Any]]


def _list_methods(kind: type, name: str) -> Iterator[FunctionType]:
    for base in kind.__mro__:
        member: Any = vars(base).get(name) if base is not Optimizer else None
        if isinstance(function := inspect.unwrap(getattr(member, "__func__", member)), FunctionType):
            yield function


def find_assignments(optimizer: Any) -> Assignments:
    return _find_class_assignments(optimizer.__class__)


@functools.lru_cache(maxsize=256)
def _find_class_assignments(kind: type) -> Assignments:
    """From the bytecode of the class's step methods, and of the methods that those call."""
    attributes, group_keys, other_keys = set[str](), set[str](), set[str]()
    names = [name for name in dir(kind) if name.endswith("step")]
    for name in names:
        for function in _list_methods(kind, name):
            instructions = list(list_instructions(function.__code__))
            for owner, key, use in zip(instructions, instructions[1:], instructions[2:], strict=False):
                if use.opname == "STORE_ATTR":
                    attributes.add(use.argval)
                elif (
                    use.opname in ("STORE_SUBSCR", "COPY")
                    and key.opname == "LOAD_CONST"
                    and "state" not in owner.argrepr
                ):
                    (group_keys if "group" in owner.argrepr else other_keys).add(key.argval)
            names += [called for called in function.__code__.co_names if called not in (*names, "train", "eval")]
    constructors = [function.__code__ for function in _list_methods(kind, "__init__")]
    arguments = {"lr", *(name for x in constructors for name in x.co_varnames[: x.co_argcount + x.co_kwonlyargcount])}
    return Assignments(attributes - {"grad", "data"}, group_keys, other_keys, arguments, _find_constants(constructors))


def _find_constants(constructors: list[CodeType]) -> dict[str, Any]:
    stores = defaultdict(list)
    for code in constructors:
        instructions = list(list_instructions(code))
        for value, owner, use in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if use.opname == "STORE_ATTR":  # after a conditional expression, the owner is a jump target
                stores[use.argval].append(owner if owner.is_jump_target else value)
    return {name: values[0].argval for name, values in stores.items() if [x.opname for x in values] == ["LOAD_CONST"]}


def list_state_attributes(optimizer: Optimizer) -> list[str]:
    """The attributes that may hold state."""
    return [
        name
        for name, value in vars(optimizer).items()
        if name not in _INTERNALS and not name.startswith("_optimizer_")
        if not isinstance(value, Optimizer) and (isinstance(value, nn.Module) or not inspect.isroutine(value))
    ]


@functools.lru_cache(maxsize=256)
def _list_arguments(kind: type) -> list[inspect.Parameter]:
    return list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]


def build_initial_state(
    optimizer: Optimizer, group_keys: set[str], changed_attributes: set[str], memo: dict[int, Any]
) -> InitialState:
    """`group_keys` hold state. `memo` gains the mapping from the new instance's objects to the live ones."""
    assignments, defaults = find_assignments(optimizer), get_defaults(optimizer)
    for key in group_keys & assignments.arguments:
        if defaults.get(key) is not None:
            raise _refuse_reset(optimizer, f"its step changes `{key}`, and each group's initial value is unknown")
    parameters = list_parameters([optimizer]) if assignments.attributes else []
    for parameter, key in itertools.product(parameters, assignments.attributes):
        vars(parameter).pop(key, None)  # a constructor may set these on the live parameters
    instance, unknown = _construct_optimizer(optimizer, group_keys)
    reason = f"it does not record the arguments {', '.join(unknown)}" if unknown else "its constructor cannot be called"

    def check_known(name: str, value: Any) -> Any:
        """An instance that was built with default arguments gives only values that cannot depend on them."""
        if instance is None or (unknown and not _is_neutral(value, optimizer)):
            raise _refuse_reset(optimizer, f"the initial value of `{name}` is unknown, because {reason}")
        return value

    attributes = {}
    for key in list_state_attributes(optimizer):
        value, new_value = vars(optimizer)[key], vars(instance or optimizer).get(key)
        is_state = key in assignments.attributes or key in changed_attributes
        has_tensors = any(id(tensor) not in memo for tensor in list_tensors(value))
        if (
            id(value) in memo
            or not (is_state or has_tensors)
            or (not is_state and instance is not None and _has_equal_tensors(value, new_value))
        ):
            attributes[key] = value
        elif key in assignments.constants and instance is None:
            attributes[key] = assignments.constants[key]
        elif instance is None or key in vars(instance):
            attributes[key] = new_value if key in assignments.constants else check_known(key, new_value)
    own_attributes = [{key: vars(x)[key] for key in assignments.attributes if key in vars(x)} for x in parameters]
    if instance is None:
        if any("state" in method.__code__.co_names for method in _list_methods(type(optimizer), "__init__")):
            check_known("state", None)
        return InitialState({}, attributes, [defaults] * len(optimizer.param_groups), own_attributes)
    for new, live in zip(find_optimizers([instance]), find_optimizers([optimizer]), strict=False):
        pairs = [(new, live), (new.state, live.state), (new.param_groups, live.param_groups)]
        memo |= {id(key): value for key, value in (*pairs, *zip(new.param_groups, live.param_groups, strict=False))}
        memo[id(memo)] = [*memo.get(id(memo), ()), new]  # keeps the ids unique, as deepcopy does
    groups = [
        {key: defaults[key] if key in defaults else check_known(key, group[key]) for key in group_keys & group.keys()}
        for group in instance.param_groups
    ]
    return InitialState(check_known("state", dict(instance.state)), attributes, groups, own_attributes)


def _construct_optimizer(optimizer: Optimizer, group_keys: set[str]) -> tuple[Optimizer | None, list[str]]:
    """A new instance, or None, and the names of the constructor's arguments that the live one does not record."""
    kind, assigned, defaults = type(optimizer), find_assignments(optimizer).attributes, get_defaults(optimizer)
    arguments = _list_arguments(cast(Any, kind))
    attributes = {key.lstrip("_"): value for key, value in vars(optimizer).items() if key not in assigned}
    recorded = {key: value for key, value in optimizer.param_groups[0].items() if key not in group_keys}
    recorded |= attributes | defaults
    named = [x.name for x in arguments[1:] if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    options = [{name: recorded[name] for name in named if name in recorded}]
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments):
        options.insert(0, defaults | options[0])
    wrapped = find_optimizers([optimizer])[1:2]

    def copy_groups() -> list[dict[str, Any]]:
        groups = [{key: x[key] for key in x if key not in group_keys} for x in optimizer.param_groups]
        return [group | {"params": list(group["params"])} for group in groups]

    def rebuild(inner: Optimizer) -> Optimizer:
        return _construct_optimizer(inner, group_keys)[0] or Optimizer(copy_groups(), dict(get_defaults(inner)))

    sources: list[Callable[[], Any]] = [copy_groups, lambda: list_parameters([optimizer])]
    if isinstance(model := attributes.get(arguments[0].name if arguments else ""), nn.Module):
        sources.insert(0, lambda: model)
    if wrapped:
        sources.insert(0, lambda: rebuild(wrapped[0]))
    expected = [list(map(id, group["params"])) for group in optimizer.param_groups]
    unknown = [name for name in named if name not in recorded]
    # A wrapper takes either an optimizer or its class.
    for source, option, convert in itertools.product(sources, options, (rebuild, type)[: 1 + len(wrapped)]):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # then try the next calling convention
            values = {key: convert(x) if isinstance(x, Optimizer) else x for key, x in option.items()}
            instance = kind(source(), **values)
            if [list(map(id, group["params"])) for group in instance.param_groups] == expected:
                return instance, unknown
    return None, unknown


def _refuse_reset(optimizer: Optimizer, reason: str) -> BackflowError:
    name = type(optimizer).__name__
    return BackflowError(f"The break `reset` is not possible for {name}: {reason}. Use the breaks `none` and `mean`.")


def _has_equal_tensors(first: Any, second: Any) -> bool:
    firsts, seconds = list_tensors(first), list_tensors(second)
    return len(firsts) == len(seconds) and all(map(torch.equal, firsts, seconds))


def _is_neutral(value: Any, optimizer: Optimizer) -> bool:
    """Whether an initial value is independent of the hyperparameters: its numbers are zero or copies of parameters."""
    if any(find_instances(value, Real)) or any(array.any() for array in find_instances(value, np.ndarray)):
        return False
    parameters = list_parameters([optimizer])
    tensors = (tensor for tensor in list_tensors(value) if tensor.any())
    return all(any(torch.equal(tensor, x) for x in parameters if x.device == tensor.device) for tensor in tensors)
