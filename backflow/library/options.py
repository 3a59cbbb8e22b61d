"""Validation of the scalar arguments, breaks and metrics of `measure`."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, field_validator
from torch import Tensor

from backflow.errors import BackflowError
from backflow.protocol.breaks import Break, BreakRule
from backflow.protocol.divergences import DIVERGENCES, VALUE_DISTANCES, Divergence
from backflow.settings import Settings

Names = str | Iterable[str]


class Arguments(Settings):
    @field_validator("*", mode="before")
    @classmethod
    def _convert_numpy_integer(cls, value: Any) -> Any:
        return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


class MeasureOptions(Arguments):
    repeats: int = Field(ge=1)
    clip: float | None = Field(gt=0)
    batchnorm: Literal["running", "batch"]
    warmup: int = Field(ge=0)
    horizon: int = Field(ge=0)
    lag: int = Field(ge=1)
    seed: int = Field(ge=0, lt=2**63)
    outputs: Literal["logits", "values"] | None
    class_axis: int | None


@dataclass(frozen=True)
class UserMetric:
    """A user's metric, which may modify its arguments. Its values are summed, so each row must have its own."""

    name: str
    function: Divergence

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        distances = self.function(first.clone(), second.clone())
        if not isinstance(distances, Tensor) or distances.shape not in ((len(first),), (len(first), 1)):
            actual = f"shape {tuple(distances.shape)}" if isinstance(distances, Tensor) else type(distances).__name__
            raise BackflowError(
                f"metrics: {self.name!r} must return one distance for each row of two tensors of shape "
                f"{tuple(first.shape)}, got {actual}. Reduce over the last axis only."
            )
        return distances


def resolve_breaks(breaks: Names | Mapping[str, str | BreakRule]) -> dict[str, Break]:
    rules = _index_by_name("breaks", breaks)
    return {name: Break.from_name(rule) if isinstance(rule, str) else Break(rule) for name, rule in rules.items()}


def resolve_metrics(
    metrics: Names | Mapping[str, str | Divergence] | None, outputs: str | None
) -> dict[str, Divergence]:
    available = VALUE_DISTANCES if outputs == "values" else DIVERGENCES
    selected = _index_by_name("metrics", list(available) if metrics is None else metrics)
    for metric in selected.values():
        if isinstance(metric, str) and metric not in available:
            is_known = metric in DIVERGENCES | VALUE_DISTANCES
            problem = f"does not apply to outputs={outputs or 'logits'!r}" if is_known else "is unknown"
            raise BackflowError(f"metrics: {metric!r} {problem}. Choose from {', '.join(available)}.")
    return {
        name: available[metric] if isinstance(metric, str) else UserMetric(name, metric)
        for name, metric in selected.items()
    }


def _index_by_name(parameter: str, choices: Any) -> dict[str, str | Callable[..., Any]]:
    names = [choices] if isinstance(choices, str) or not isinstance(choices, Iterable) else list(choices)
    values = list(choices.values()) if isinstance(choices, Mapping) else names
    has_valid_names = all(isinstance(name, str) and name for name in names)
    if not names or not has_valid_names or not all(isinstance(value, str) or callable(value) for value in values):
        raise BackflowError(f"{parameter}: expected one or more names, or a dict of functions; got {choices!r}.")
    return dict(zip(names, values, strict=True))


def to_list(value: Any) -> list[Any]:
    """Convert None, a single item, or a list or tuple of items to a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
