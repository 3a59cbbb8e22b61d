"""Extracting and validating the logits that a user's `predict` returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from backflow.engine.trainer import Batch
from backflow.errors import BackflowError
from backflow.library.batch_copy import CachedBatch, list_tensors
from backflow.library.model_adapter import OUTPUTS_ADVICE, extract_output, get_padding_mask, move_class_axis

Predict = Callable[[nn.Module, Batch], Any]  # returns the outputs, or (outputs, mask)


@dataclass(frozen=True)
class LogitExtractor:
    """Calls `predict` on a copy of the inputs, and removes the padding from its logits."""

    predict: Predict
    device: torch.device
    class_axis: int | None = None  # None: the last axis, unless the shapes suggest another

    def __call__(self, model: nn.Module, inputs: CachedBatch) -> Tensor:
        return _flatten_logits(*self.predict_unmasked(model, inputs))

    def predict_unmasked(self, model: nn.Module, inputs: CachedBatch) -> tuple[Tensor, Tensor | None]:
        logits, mask = split_mask(self.predict(model, inputs.get_copy(self.device)))
        logits = move_class_axis(logits, self.class_axis)
        if logits.ndim < 2 or logits.shape[-1] < 2:
            raise BackflowError(
                f"The output has shape {tuple(logits.shape)}: a single logit, whose softmax is always 1. For two "
                "classes, return torch.stack([torch.zeros_like(z), z], -1) from predict=, where z has one axis. For "
                'regression, pass outputs="values" and loss=.'
            )
        if mask is None and logits.ndim > 2:
            mask = get_padding_mask(model, inputs.batch)
        if mask is not None and not (isinstance(mask, Tensor) and mask.shape == logits.shape[:-1]):
            raise BackflowError(
                f"The logits have shape {tuple(logits.shape)}, so with the classes on the last axis their mask needs "
                f"shape {tuple(logits.shape[:-1])}. Got {describe_value(mask)} from predict= or the batch."
            )
        return logits, mask

    def predict_validated(self, model: nn.Module, inputs: CachedBatch) -> Tensor:
        """Like `__call__`, but raise if the softmax of the output is not the model's prediction."""
        logits, mask = self.predict_unmasked(model, inputs)
        if not logits.is_floating_point():
            raise BackflowError(f"predict: expected floating-point logits, got {describe_value(logits)}.")
        check_mask_values(mask)
        if mask is None and self.class_axis is None and _is_channels_first(logits, inputs.batch):
            raise BackflowError(
                f"The output has shape {tuple(logits.shape)}, which suggests classes on another axis than the last. "
                f"Pass class_axis=1, or class_axis=-1 if they are on the last. {OUTPUTS_ADVICE}"
            )
        rows = _flatten_logits(logits, mask)
        if not rows.amax(-1).isfinite().all():
            raise BackflowError("The model's outputs on the probe are not finite before the first step.")
        # The tolerance of 0.01 covers the rounding error of a softmax in bfloat16.
        if len(rows) and rows.min() >= 0 and ((rows.sum(-1, dtype=torch.float32) - 1).abs() < 0.01).all():
            raise BackflowError(
                "predict: expected logits or log-probabilities, got probabilities that sum to 1. To compare them as "
                'they are, pass outputs="values".'
            )
        return rows


def split_mask(prediction: Any) -> tuple[Tensor, Any]:
    """Return the outputs and the mask, which may be None, from the result of `predict`."""
    output, mask = prediction if isinstance(prediction, tuple) and len(prediction) == 2 else (prediction, None)
    return extract_output(output, "predict"), mask


def check_mask_values(mask: Tensor | None) -> None:
    if mask is not None and len(invalid := mask[(mask != 0) & (mask != 1)]):
        raise BackflowError(f"mask: expected 1 for an included output and 0 for padding, got {invalid[0]:g}.")


def _flatten_logits(logits: Tensor, mask: Tensor | None) -> Tensor:
    """Return an (outputs, classes) copy. A view could keep a larger tensor alive, or alias a weight."""
    return logits.flatten(end_dim=-2).clone() if mask is None else logits[mask.to(logits.device, torch.bool)]


def _is_channels_first(logits: Tensor, inputs: Batch) -> bool:
    """Return whether the shapes suggest (examples, classes, *positions), as in the output of a convolution."""
    position_ndim = logits.ndim - 2
    shapes = [tensor.shape for tensor in list_tensors(inputs) if tensor.ndim > position_ndim > 0]
    positions_last = any(shape[-position_ndim:] == logits.shape[2:] for shape in shapes)
    classes_last = any(shape[-position_ndim:] == logits.shape[1:-1] for shape in shapes)
    is_sequence = position_ndim == 1 and any(shape[1] == logits.shape[1] for shape in shapes)  # (N, time, features)
    return positions_last and not classes_last and not is_sequence


def describe_value(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
