"""Breaks: interventions on the optimizer state just before B.

A break is a function of three dicts, each holding the optimizer state of one parameter: in this branch (`own`,
a copy), in the other branch, and in a new optimizer (`fresh`). It returns this branch's new state.
"""

import copy
import random
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from backflow.errors import BackflowError
from backflow.protocol.state import OptStates, ParamState, clone_tensors, get_attributes

BreakRule = Callable[[ParamState, ParamState, ParamState], ParamState]

_GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)  # not averaged

# The state keys of the moments in torch.optim.
STATE_PARTS = {
    "first_moment": ("momentum_buffer", "exp_avg"),
    "second_moment": ("exp_avg_sq", "max_exp_avg_sq", "square_avg", "exp_inf", "sum", "row_var", "col_var", "variance"),
}


def none(own: ParamState, other: ParamState, fresh: ParamState) -> ParamState:
    return own


def reset(own: ParamState, other: ParamState, fresh: ParamState) -> ParamState:
    return fresh


def swap(own: ParamState, other: ParamState, fresh: ParamState) -> ParamState:
    return other


def mean(own: ParamState, other: ParamState, fresh: ParamState) -> ParamState:
    """The average of the two states. An entry missing from one branch, as for an unused parameter, is zero."""
    return {name: _average_values(name, own.get(name), other.get(name)) for name in own | other}


def _average_values(name: Any, first: Any, second: Any) -> Any:
    if first is second or isinstance(first, _GENERATOR_TYPES):
        return first
    if first is None or second is None:
        present = second if first is None else first
        return _average_values(name, present, _make_zero(name, present))
    if isinstance(first, Tensor | np.ndarray) and type(first) is type(second) and first.shape == second.shape:
        if isinstance(first, Tensor) and (first.is_floating_point() or first.is_complex()):
            return torch.add(first, cast(Tensor, second)).div_(2)
        if np.array_equal(first, second) if isinstance(first, np.ndarray) else first.equal(cast(Tensor, second)):
            return first
        if isinstance(first, np.ndarray) and first.dtype.kind in "fc":
            return (first + second) / 2
    elif isinstance(first, dict) and isinstance(second, dict):
        return _replace_items(first, mean(first, second, {}))
    elif isinstance(first, list | tuple | deque) and type(first) is type(second) and len(first) == len(second):
        return _replace_items(first, [_average_values(name, *pair) for pair in zip(first, second, strict=True)])
    elif type(first) is type(second) and get_attributes(first):
        return _replace_items(first, mean(get_attributes(first), get_attributes(second), {}))
    elif not isinstance(first, Tensor | np.ndarray) and first == second:
        return first
    elif isinstance(first, Real) and isinstance(second, Real) and not isinstance(first, bool):
        return (float(first) + float(second)) / 2
    raise BackflowError(
        f"The break `mean` cannot average the optimizer's `{name}`, a {type(first).__name__}: the branches' values "
        "are discrete or differ in shape. Use the breaks `none`, `reset` and `swap`."
    )


def _make_zero(name: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return _replace_items(value, {key: _make_zero(key, item) for key, item in value.items()})
    if isinstance(value, list | tuple | deque):
        return _replace_items(value, [_make_zero(name, item) for item in value])
    if isinstance(value, Tensor | np.ndarray | Real | None):
        return None if value is None else value * 0
    raise BackflowError(f"A break needs a zero for the optimizer's `{name}`, but a {type(value).__name__} has none.")


def _replace_items(container: Any, items: Any) -> Any:
    """A container or record of the same type that holds `items`."""
    if isinstance(container, tuple):
        return container._make(items) if hasattr(container, "_make") else type(container)(items)
    result = copy.copy(container)
    if isinstance(container, list | deque):
        result.clear()
        result.extend(items)
    elif isinstance(container, dict):
        result.update(items)
    else:
        for name, value in items.items():
            object.__setattr__(result, name, value)
    return result


RULES: dict[str, BreakRule] = {"none": none, "reset": reset, "mean": mean, "swap": swap}


@dataclass(frozen=True)
class Break:
    rule: BreakRule
    parts: tuple[str, ...] = ()  # keys of STATE_PARTS or of the optimizer state; empty for the whole state

    @classmethod
    def from_name(cls, name: str) -> "Break":
        """Parse a rule such as `reset`, or a rule on one part: `mean_first_moment`, `mean:exp_avg_sq`."""
        match = re.fullmatch(rf"({'|'.join(RULES)})(?:[:_](.+))?", name)
        if not match:
            raise BackflowError(
                f"breaks: {name!r} is unknown. Choose from {', '.join(RULES)}, or name a part of the state, as in "
                "'mean_first_moment' or 'mean:exp_avg_sq'."
            )
        return cls(RULES[match[1]], (match[2],) if match[2] else ())

    def __call__(self, own: OptStates, other: OptStates, fresh: OptStates) -> OptStates:
        """One branch's optimizer states after the break. They may share values with the arguments."""
        names = self._resolve_parts([*own, *other])
        return [
            {key: self._apply_rule(x.get(key, {}), y.get(key, {}), z.get(key, {}), names) for key in x | y | z}
            for x, y, z in zip(own, other, fresh, strict=True)
        ]

    def _apply_rule(self, own: ParamState, other: ParamState, fresh: ParamState, names: set[str]) -> ParamState:
        # A user's rule may modify `own`. The built-in rules do not, so they skip the copy.
        result = self.rule(own if self.rule in RULES.values() else copy.deepcopy(own, clone_tensors(own)), other, fresh)
        if not self.parts:
            return result
        # A part that a new optimizer has not yet created starts at zero.
        present = (name for name in names if own.get(name) is not None)
        return own | {name: result[name] if name in result else _make_zero(name, own[name]) for name in present}

    def _resolve_parts(self, states: OptStates) -> set[str]:
        if not self.parts:
            return set()
        present = {name for entries in states for state in entries.values() for name in state}
        for part in self.parts:
            if present and present.isdisjoint(STATE_PARTS.get(part, (part,))):
                raise BackflowError(
                    f"A break acts on `{part}`, which this optimizer does not keep. "
                    f"It has {', '.join(sorted(map(str, present)))}."
                )
        return {name for part in self.parts for name in STATE_PARTS.get(part, (part,))}


NO_BREAK = Break(none)
