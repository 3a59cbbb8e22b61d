"""Checks that reject unsupported models and optimizers before any state is modified."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from backflow.errors import BackflowError
from backflow.protocol.state import list_parameters

# Matched by class name, because most of these classes are slow to import or belong to other packages.
DISTRIBUTED_CLASSES = {
    "DistributedDataParallel": "DDP",
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
    "DTensor": "DTensor",
    "ShardedTensor": "ShardedTensor",
    "ZeroRedundancyOptimizer": "ZeRO",
    "DeepSpeedEngine": "DeepSpeed ZeRO",
    "ZeROOptimizer": "DeepSpeed ZeRO",
}


def check_supported(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    if not isinstance(model, nn.Module):
        raise BackflowError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    weights = list(model.parameters())
    _reject_distributed([*model.modules(), *weights, *optimizers])
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise BackflowError(f"`{name}` belongs to a lazy module and has no values yet. Run one forward pass first.")
        if tensor.device.type not in ("cpu", "cuda"):
            raise BackflowError(f"`{name}` is on the device {tensor.device}. Only cpu and cuda are supported.")
    if not optimizers or len(set(map(id, optimizers))) < len(optimizers):
        raise BackflowError(f"optimizer: expected distinct optimizers, got {'duplicates' if optimizers else 'none'}.")
    for optimizer in optimizers:
        _check_optimizer(optimizer, set(weights))


def _reject_distributed(objects: Iterable[Any]) -> None:
    for object_type in dict.fromkeys(map(type, objects)):
        for name in (base.__name__ for base in object_type.__mro__ if base.__name__ in DISTRIBUTED_CLASSES):
            raise BackflowError(
                f"{name}: training under {DISTRIBUTED_CLASSES[name]} is not supported, because each branch needs "
                "the whole state in one process. Load a checkpoint into a plain model and optimizer, and measure those."
            )


def _check_optimizer(optimizer: Optimizer, weights: set[nn.Parameter]) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise BackflowError(f"optimizer must be a torch.optim.Optimizer or a list of them; got {name}.")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise BackflowError(f"{name} needs a closure to step, and such optimizers are not supported.")
    if weights.isdisjoint(list_parameters([optimizer])):
        raise BackflowError(
            f"optimizer: this {name} has none of the model's parameters, so its steps would change no prediction. "
            "Check that it was not built for another copy of the model."
        )
