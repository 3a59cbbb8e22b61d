"""The rows of the training data that A and B use (paper §4.1)."""

import numpy as np
import torch
from torch import Tensor

from backflow.protocol.overlap import count_shared_rows
from backflow.protocol.rng import make_generator


def sample_rows(
    key: int, example_count: int, batch_size: int, overlap: float, labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """I_A, drawn without replacement, and I_B, which takes ⌊overlap × batch⌋ rows from I_A and the rest from outside.

    With `labels`, I_B has I_A's class histogram as far as the data allow. All overlaps use the same permutation.
    """
    order = torch.randperm(example_count, generator=make_generator(key, "rows")).numpy()
    rows_a, candidates = order[:batch_size], order[batch_size:]
    shared_count = count_shared_rows(overlap, batch_size)
    if labels is not None and shared_count < batch_size:
        candidates = _prioritise_matches(candidates, labels.numpy(), rows_a[shared_count:])
    rows_b = np.concatenate([rows_a[:shared_count], candidates[: batch_size - shared_count]])
    return torch.from_numpy(rows_a), torch.from_numpy(rows_b)


def _prioritise_matches(candidates: np.ndarray, labels: np.ndarray, target_rows: np.ndarray) -> np.ndarray:
    """`candidates`, with the earliest ones that reproduce the class histogram of `target_rows` moved to the front."""
    classes = labels[candidates].astype(np.min_scalar_type(labels.max()))  # NumPy radix-sorts narrow integers
    order, sizes = classes.argsort(kind="stable"), np.bincount(classes)
    quotas = np.bincount(labels[target_rows], minlength=len(sizes))[: len(sizes)]
    matches = np.empty(len(classes), dtype=bool)
    matches[order] = np.arange(len(classes)) < np.repeat(sizes.cumsum() - sizes + quotas, sizes)
    return np.concatenate([candidates[matches], candidates[~matches]])
