"""Splitting a user's probe into batches, so that the memory needed for predictions is bounded."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from backflow.engine.eager import EagerTrainer
from backflow.engine.probe import Probe
from backflow.engine.trainer import Batch
from backflow.errors import BackflowError
from backflow.library.batch_copy import CachedBatch, list_tensors, map_tensors
from backflow.library.logits import LogitExtractor
from backflow.library.values import ValueExtractor
from backflow.protocol.divergences import rmse
from backflow.protocol.rng import derive_seed, seed_global_rngs

Extractor = LogitExtractor | ValueExtractor

# The limits of one forward pass, unless a single example exceeds them.
MAX_OUTPUT_BYTES = 2**25
MAX_INPUT_VALUES = 2**20
VALUES_PER_TOKEN = 256  # the assumed embedding size of an integer input


@torch.no_grad()
def build_probe(probe: Any, extractor: Extractor, trainer: EagerTrainer) -> tuple[Probe, bool]:
    """Return the validated probe, and whether the model's predictions on it depend on the input."""
    trainer.load_model(trainer.start)
    model = trainer.model.eval()
    seed_global_rngs(derive_seed("probe"))  # a DataLoader may shuffle or augment
    parts = _split_probe(probe, extractor, model) if isinstance(probe, Tensor | Mapping) else _list_batches(probe)
    batches = [CachedBatch(part) for part in parts]
    depends_on_input = _has_varying_rows(extractor.predict_validated(model, batch) for batch in batches)
    if isinstance(extractor, ValueExtractor):
        return Probe(batches, extractor, primary_metric=rmse, applies_softmax=False), depends_on_input
    return Probe(batches, extractor), depends_on_input


def _list_batches(probe: Any) -> list[Batch]:
    if isinstance(probe, Dataset) or hasattr(probe, "__array__") or not isinstance(probe, Iterable):
        raise BackflowError(f"probe: expected a tensor, a dict of tensors or a list of batches, got {type(probe)}.")
    batches = list(probe)
    if not batches:
        raise BackflowError("probe is empty; expected at least one batch.")
    if len(formats := {(batch.ndim, batch.dtype) for batch in batches if isinstance(batch, Tensor)}) > 1:
        raise BackflowError(f"probe: expected batches of one (ndim, dtype), got {formats}. For (x, y), pass only x.")
    return batches


def _split_probe(probe: Batch, extractor: Extractor, model: nn.Module) -> list[Batch]:
    tensors = list_tensors(probe)
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
    if lengths <= {0}:
        raise BackflowError("probe is empty; expected a tensor with at least one row.")
    if len(lengths) > 1 or (isinstance(probe, Mapping) and len(tensors) != len(probe)):
        raise BackflowError(f"probe: expected only tensors of one length, got {lengths}. Pass a list of batches.")
    (example_count,) = lengths
    if example_count <= 2:
        return [probe]

    def predict_rows(rows: list[int]) -> Tensor:
        seed_global_rngs(derive_seed("probe"))
        return extractor.predict_unmasked(model, CachedBatch(_select_rows(probe, rows)))[0]

    outputs = predict_rows([0, 1])
    input_size = sum(tensor[0].numel() * (1 if tensor.is_floating_point() else VALUES_PER_TOKEN) for tensor in tensors)
    output_limit = 2 * MAX_OUTPUT_BYTES // max(outputs.untyped_storage().nbytes(), 1)
    batch_size = max(1, min(output_limit, MAX_INPUT_VALUES // max(input_size, 1)))
    if batch_size >= example_count:
        return [probe]
    if _mixes_rows(outputs, predict_rows([1, 1]), isinstance(extractor, LogitExtractor)):
        raise BackflowError(
            "probe is too large for one pass, and cannot be split along its first axis: the model's output for one row "
            "depends on the others, as with batch_first=False. Pass it as a list of batches."
        )
    return [_select_rows(probe, slice(start, start + batch_size)) for start in range(0, example_count, batch_size)]


def _mixes_rows(outputs: Tensor, duplicate_outputs: Tensor, are_logits: bool) -> bool:
    """Return whether the last output differs between the batches of rows [0, 1] and [1, 1]."""
    if are_logits:
        mixed, isolated = (x.flatten(end_dim=-2)[-1:].float().softmax(-1) for x in (outputs, duplicate_outputs))
        return bool((mixed - isolated).abs().sum() > 0.05 * (mixed - 1 / mixed.shape[-1]).abs().sum() + 1e-6)
    first, mixed, isolated = outputs[0].float(), outputs[-1].float(), duplicate_outputs[-1].float()
    return bool((mixed - isolated).abs().sum() > 0.01 * (mixed - first).abs().sum() + 1e-6 * mixed.abs().sum())


def _select_rows(probe: Batch, rows: slice | list[int]) -> Batch:
    return map_tensors(lambda tensor: tensor[rows], probe)


def _has_varying_rows(batches: Iterable[Tensor]) -> bool:
    """Return whether two rows differ, reading only as many batches as needed. True for fewer than two rows."""
    first_row, row_count = None, 0
    for rows in filter(len, batches):
        first_row = rows[0] if first_row is None else first_row
        row_count += len(rows)
        if rows.shape[1:] != first_row.shape or (rows != first_row).any():
            return True
    return row_count < 2
