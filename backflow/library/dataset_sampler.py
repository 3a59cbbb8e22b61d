"""Sampling the paper's batches (§4.1) from a map-style `Dataset`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from backflow.engine.trainer import Batch
from backflow.errors import BackflowError
from backflow.library.batch_copy import copy_batch
from backflow.library.model_adapter import get_target, is_pair
from backflow.library.options import Arguments
from backflow.protocol.overlap import check_batch_fits
from backflow.protocol.rng import derive_seed, preserve_rng_state, seed_global_rngs
from backflow.protocol.sampling import sample_rows

Transform = Callable[[Any], Any]


class SamplerOptions(Arguments):
    batch_size: int = Field(ge=1)
    k: int = Field(ge=1)
    overlap: float = Field(ge=0, le=1)
    same_classes: bool


@dataclass(frozen=True)
class DatasetSampler:
    """A `draw` function whose batches depend only on its generator."""

    dataset: Any
    options: SamplerOptions
    transforms: Mapping[str, Transform | None]  # by phase
    labels: Tensor | None
    collate: Callable[[list[Any]], Batch]

    def __call__(self, generator: torch.Generator) -> tuple[list[Batch], list[Batch], list[Batch]]:
        seed, options = _sample_seed(generator), self.options
        rows_a, rows_b = sample_rows(seed, len(self.dataset), options.batch_size, options.overlap, self.labels)
        a, a_prime = (self._load_batches(rows_a, phase, options.k, seed) for phase in ("a", "a_prime"))
        return a, a_prime, self._load_batches(rows_b, "b", options.k, seed)

    def sample_batch(self, generator: torch.Generator) -> Batch:
        """Sample a batch of new rows under B's transform, for the warm-up and the horizon."""
        seed = _sample_seed(generator)
        rows, _ = sample_rows(seed, len(self.dataset), self.options.batch_size, 1, None)
        return self._load_batches(rows, "b", 1, seed)[0]

    def _load_batches(self, rows: Tensor, phase: str, step_count: int, seed: int) -> list[Batch]:
        with preserve_rng_state():
            seed_global_rngs(derive_seed(seed, phase))
            indices = rows.tolist()
            return [self.collate([self._load_example(index, phase) for index in indices]) for _ in range(step_count)]

    def _load_example(self, index: int, phase: str) -> Any:
        example, transform = self.dataset[index], self.transforms[phase]
        if transform is None:
            return example
        return (transform(copy_batch(example[0])), example[1]) if is_pair(example) else transform(copy_batch(example))


def draw_from(
    dataset: Any,
    a: Transform | None = None,
    a_prime: Transform | None = None,
    b: Transform | None = None,
    *,
    batch_size: int = 64,
    k: int = 3,
    overlap: float = 0.5,
    same_classes: bool = False,
    labels: Sequence[Any] | Tensor | None = None,
    collate: Callable[[list[Any]], Batch] = default_collate,
) -> DatasetSampler:
    """Build a `draw` for `measure`: A and A′ are the same rows under two transforms, and B shares `overlap` of them.

    Each phase is `k` steps on its rows, and the transform is called for each example and step. It receives the x of
    an (x, y) example, or otherwise the whole example. With `same_classes`, B has A's class histogram; the classes come
    from `labels`, else from `dataset.targets`, else from the examples.
    """
    arguments = {"batch_size": batch_size, "k": k, "overlap": overlap, "same_classes": same_classes}
    options = SamplerOptions.from_dict(arguments)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        raise BackflowError(f"dataset: expected an object with a length and indexing, got {type(dataset).__name__}.")
    check_batch_fits(options.batch_size, options.overlap, len(dataset))
    transforms = {"a": a, "a_prime": a_prime, "b": b}
    for phase, transform in transforms.items():
        if transform is not None and not callable(transform):
            raise BackflowError(f"{phase} must be a function of one example, or None; got {transform!r}.")
    classes = _get_class_indices(dataset, labels) if same_classes else None
    return DatasetSampler(dataset, options, transforms, classes, collate)


def _sample_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


def _get_class_indices(dataset: Any, labels: Any) -> Tensor:
    """Return each example's class, numbered from 0."""
    if labels is None:
        labels = getattr(dataset, "targets", None)
    if labels is None:
        with preserve_rng_state():
            labels = [get_target(dataset[index]) for index in range(len(dataset))]
    try:
        values = np.array([label.item() if isinstance(label, Tensor) else label for label in labels])
    except (RuntimeError, ValueError):
        values = np.empty(0)
    if values.shape != (len(dataset),) or values.dtype == object:
        raise BackflowError(f"same_classes=True needs one class for each of {len(dataset)} examples. Pass labels=.")
    return torch.from_numpy(np.unique(values, return_inverse=True)[1])
