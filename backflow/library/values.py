"""Extracting and validating raw outputs, for `outputs="values"`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backflow.errors import BackflowError
from backflow.library.batch_copy import CachedBatch
from backflow.library.logits import Predict, check_mask_values, describe_value, split_mask
from backflow.library.model_adapter import get_padding_mask


@dataclass(frozen=True)
class ValueExtractor:
    """Calls `predict` on a copy of the inputs. A row is one example or, with a mask, one position that it includes."""

    predict: Predict
    device: torch.device

    def __call__(self, model: nn.Module, inputs: CachedBatch) -> Tensor:
        return _flatten_values(*self.predict_unmasked(model, inputs))

    def predict_unmasked(self, model: nn.Module, inputs: CachedBatch) -> tuple[Tensor, Tensor | None]:
        values, mask = split_mask(self.predict(model, inputs.get_copy(self.device)))
        values = torch.atleast_1d(values)
        if mask is None:
            return values, _get_default_mask(model, inputs, values)
        if not _is_mask_of(mask, values):
            raise BackflowError(
                f"The outputs have shape {tuple(values.shape)}, so their mask needs the first axes of that shape. Got "
                f"{describe_value(mask)} as the second item from predict=."
            )
        return values, mask

    def predict_validated(self, model: nn.Module, inputs: CachedBatch) -> Tensor:
        values, mask = self.predict_unmasked(model, inputs)
        if not values.is_floating_point():
            raise BackflowError(f"predict: expected floating-point values, got {describe_value(values)}.")
        check_mask_values(mask)
        if not (rows := _flatten_values(values, mask)).isfinite().all():
            raise BackflowError("The model's outputs on the probe are not finite before the first step.")
        return rows


def _is_mask_of(mask: object, values: Tensor) -> bool:
    return isinstance(mask, Tensor) and mask.ndim > 0 and mask.shape == values.shape[: mask.ndim]


def _get_default_mask(model: nn.Module, inputs: CachedBatch, values: Tensor) -> Tensor | None:
    mask = get_padding_mask(model, inputs.batch)
    if mask is None or not _is_mask_of(mask, values):
        return None
    if mask.ndim < values.ndim:
        return mask
    if not mask.all():
        raise BackflowError(
            f"The outputs have the shape {tuple(values.shape)} of the batch's padding mask, so they may be one value "
            "per token or one vector per example. Return (values, mask) from predict=, with the mask of either."
        )
    return None


def _flatten_values(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return a (rows, values) copy. A view could keep a larger tensor alive, or alias a weight."""
    rows = values.clone() if mask is None else values[mask.to(values.device, torch.bool)]
    return rows[..., None].flatten(1)
