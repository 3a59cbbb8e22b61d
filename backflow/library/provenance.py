"""The description of a measured model, optimizer and options that is stored in the shards."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from backflow.engine.optimizer_reset import find_assignments
from backflow.engine.optimizer_state import OptimizerStateEditor
from backflow.engine.witness import DrawFunction
from backflow.library.dataset_sampler import DatasetSampler
from backflow.library.fingerprints import Describer, Description, hash_constant_part
from backflow.library.model_adapter import unwrap_compiled
from backflow.library.options import MeasureOptions, UserMetric
from backflow.protocol.breaks import RULES, Break
from backflow.protocol.divergences import Divergence
from backflow.protocol.state import find_optimizers, get_defaults, hash_tensors
from backflow.store.filesystem import hash_json
from backflow.store.library_groups import AT_STEP_PREFIX, MEASURED_PREFIX

IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable", "differentiable")  # these do not change the update rule
SCHEDULED_ARGUMENTS = ("loss", "step", "scheduler", "optimizer")  # these may read a value that depends on the step


class Provenance:
    """Results are pooled if their `settings` agree, and either their `measured` agree or the user overrides that."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        draw: DrawFunction,
        options: MeasureOptions,
        breaks: Mapping[str, Break],
        metrics: Mapping[str, Divergence],
    ) -> None:
        weights = list(model.parameters())
        self.options, self.optimizer = options, "+".join(type(optimizer).__name__ for optimizer in optimizers)
        self.settings = {"model": type(unwrap_compiled(model)).__name__, "parameters": sum(map(torch.numel, weights))}
        self.settings |= {"optimizer": self.optimizer, **options.model_dump(include={"clip", "batchnorm", "warmup"})}
        self.settings |= {"outputs": "values"} if options.outputs == "values" else {}
        self.settings |= {} if options.class_axis in (None, -1) else {"class_axis": options.class_axis}
        for index, optimizer in enumerate(optimizers):
            self.settings |= _describe_defaults(
                optimizer, "optimizer." if len(optimizers) == 1 else f"optimizer.{index}."
            )
        if isinstance(draw, DatasetSampler):
            self.settings |= {f"draw.{key}": value for key, value in draw.options}
        self.breaks = {
            name: {"name": name, "_target_": _get_import_path(state_break.rule), "parts": list(state_break.parts)}
            for name, state_break in breaks.items()
        }
        self.metrics = {name: _get_import_path(getattr(metric, "function", metric)) for name, metric in metrics.items()}
        self.columns: dict[str, Any] = {"start_hash": hash_tensors(weights), "device": weights[0].device.type}
        self.columns |= {"threads": torch.get_num_threads()}
        self.measured: dict[str, Any] = {}

    @contextmanager
    def record_measured(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        editor: OptimizerStateEditor,
        arguments: Mapping[str, Any],
        breaks: Mapping[str, Break],
        metrics: Mapping[str, Divergence],
    ) -> Iterator[None]:
        """Fill `measured`, and add the code of the user's breaks and metrics. The block must run the measurement."""
        values: dict[Any, Any] = {key: value for key, value in arguments.items() if value is not None}
        values["model"] = unwrap_compiled(model)
        values |= {("break", name): x.rule for name, x in breaks.items() if x.rule not in RULES.values()}
        values |= {("metric", name): x.function for name, x in metrics.items() if isinstance(x, UserMetric)}

        def describe_values() -> dict[Any, Description]:
            describer = Describer(model, self.columns["start_hash"])
            current = values | {"optimizer": list(map(_get_attributes, find_optimizers(optimizers)))}
            return {key: describer.describe(value) for key, value in current.items()}

        before, groups = describe_values(), _copy_groups(model, optimizers)
        layout = [(list(x.shape), str(x.dtype), x.requires_grad) for x in model.parameters()]
        modes = [module.training for module in unwrap_compiled(model).modules()]
        yield
        hashes = {key: hash_constant_part(before[key], after) for key, after in describe_values().items()}
        hashes["model"] = hash_json([hashes["model"], layout, modes])
        for key, digest in hashes.items():
            if isinstance(key, str):
                self.measured[(AT_STEP_PREFIX if key in SCHEDULED_ARGUMENTS else MEASURED_PREFIX) + key] = digest
            elif key[0] == "break":
                self.breaks[key[1]][f"{MEASURED_PREFIX}code"] = digest
            else:
                self.metrics[key[1]] += f" ({digest})"
        for index, (optimizer, group) in enumerate(groups):
            for key in group.keys() - editor.list_state_keys(optimizer):
                prefix = MEASURED_PREFIX if key in ("params", "initial_lr") else AT_STEP_PREFIX
                self.measured[f"{prefix}group.{index}.{key}"] = group[key]


def _get_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Return the code and the hyperparameters that an optimizer keeps outside its groups, as Lookahead does."""
    assigned = find_assignments(optimizer).attributes
    attributes = {key: x for key, x in vars(optimizer).items() if key not in assigned and not key.startswith("_")}
    return {key: x for key, x in attributes.items() if isinstance(x, int | float | str)} | {"class": type(optimizer)}


def _copy_groups(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[tuple[Optimizer, dict[str, Any]]]:
    """Return each distinct parameter group's current values, with a hash of its parameters' indices as `params`."""
    indices = {id(parameter): index for index, parameter in enumerate(model.parameters())}
    groups: dict[int, tuple[Optimizer, dict[str, Any]]] = {}
    omitted = (*IMPLEMENTATION_KEYS, "params", "param_names")
    for optimizer in reversed(find_optimizers(optimizers)):  # so that a shared group belongs to the wrapped optimizer
        for group in optimizer.param_groups:
            values = {key: _to_hyperparameter(value) for key, value in group.items() if key not in omitted}
            values["params"] = hash_json([indices.get(id(parameter)) for parameter in group["params"]])
            groups.setdefault(id(group), (optimizer, values))
    return list(groups.values())


def _describe_defaults(optimizer: Optimizer, prefix: str) -> dict[str, Any]:
    """Return the constructor's hyperparameters. Tensors are omitted, because a scheduler modifies them in place."""
    values = {key: value for key, value in get_defaults(optimizer).items() if key not in IMPLEMENTATION_KEYS}
    return {prefix + key: _to_json_value(value) for key, value in values.items() if not isinstance(value, Tensor)}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_to_json_value(item) for item in value]
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def _to_hyperparameter(value: Any) -> Any:
    """Like `_to_json_value`, with the values of tensors and NumPy scalars. Rounding hides a scheduler's last bits."""
    if isinstance(value, tuple | list):
        return [_to_hyperparameter(item) for item in value]
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return _to_hyperparameter(value.tolist())
    if isinstance(value, dict):
        return {str(key): _to_hyperparameter(item) for key, item in value.items()}
    return float(f"{value:.12g}") if isinstance(value, float) else _to_json_value(value)


def _get_import_path(function: Callable[..., Any]) -> str:
    definition = function if hasattr(function, "__qualname__") else type(function)
    return f"{definition.__module__}.{definition.__qualname__}"
