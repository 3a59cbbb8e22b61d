"""Copying batches of any structure: tensors nested in tuples, lists, dicts and data classes."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping

import torch
from torch import Tensor

from backflow.engine.trainer import Batch


def map_tensors(transform: Callable[[Tensor], Tensor], batch: Batch, device: torch.device | None = None) -> Batch:
    """Return `batch` on `device`, with `transform` applied to each tensor and every other value deep-copied."""
    if isinstance(batch, Tensor):
        return transform(batch).to(device)
    if isinstance(batch, tuple | list):
        items = [map_tensors(transform, item, device) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = map_tensors(transform, value, device)
        return result
    if dataclasses.is_dataclass(batch):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_tensors(transform, getattr(batch, field.name), device))
        return record
    copied_value = copy.deepcopy(batch)
    return copied_value.to(device) if device and hasattr(copied_value, "to") else copied_value


def copy_batch(batch: Batch, device: torch.device | None = None) -> Batch:
    """Copy `batch` for code that may modify it, so that the original is the same for every branch."""

    def copy_tensor(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return tensor.detach().to(device, copy=True).requires_grad_()
        return tensor.to(device, copy=True)

    return map_tensors(copy_tensor, batch, device)


def list_tensors(batch: Batch) -> list[Tensor]:
    tensors: list[Tensor] = []

    def collect_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect_tensor, batch)
    return tensors


class CachedBatch:
    """`copy_batch` for a batch that is used many times. Its tensors are copied again only after they are modified."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._refresh_copy()

    def get_copy(self, device: torch.device) -> Batch:
        # Writes through NumPy or `.data` do not increment `_version`, so values are compared after the first use.
        if any(tensor._version for tensor in self._tensors) or (self._use_count == 1 and not self._is_intact()):
            self._refresh_copy()
        self._use_count += 1
        return map_tensors(lambda tensor: tensor, self._copy, device)

    def _refresh_copy(self) -> None:
        self._copy = map_tensors(lambda tensor: tensor.detach().clone(), self.batch)
        self._tensors, self._use_count = list_tensors(self._copy), 0

    def _is_intact(self) -> bool:
        pairs = zip(self._tensors, list_tensors(self.batch), strict=True)
        return all(copied.layout == torch.strided and torch.equal(copied, original) for copied, original in pairs)
