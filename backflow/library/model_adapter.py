"""The default `loss` and `predict`, which call a model on (x, y) pairs, or on dicts as keyword arguments."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from backflow.engine.trainer import Batch
from backflow.errors import BackflowError
from backflow.library.batch_copy import list_tensors

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
OUTPUT_KEYS = ("logits", "out")  # in Hugging Face models, and in torchvision's for segmentation
IGNORE_INDEX = -100  # the target that cross-entropy skips
OUTPUTS_ADVICE = (
    'For regression, embeddings or multi-label outputs, pass outputs="values" and loss=. If the outputs are the logits '
    'of one class after all, pass outputs="logits".'
)


def is_pair(batch: Batch) -> bool:
    return isinstance(batch, tuple | list) and len(batch) == 2


def get_target(batch: Batch) -> Any:
    """Return the y of an (x, y) pair or the target of a dict, or None if there is none."""
    if isinstance(batch, Mapping):
        return next((batch[key] for key in TARGET_KEYS if key in batch), None)
    return batch[1] if is_pair(batch) else None


def compute_loss(model: nn.Module, batch: Batch, class_axis: int | None, checks_targets: bool) -> Tensor:
    """Return the loss in the model's output, as for Hugging Face models, or otherwise the cross-entropy."""
    if not isinstance(batch, Mapping) and not is_pair(batch):
        raise BackflowError(
            f"draw: expected each batch to be (x, y) or a dict, got {type(batch).__name__}. Each of a, a_prime and b "
            "is a list of batches, as in [(x, y)]. For other batch types, pass loss=."
        )
    target = get_target(batch)
    output = _call_model(model, batch[0] if is_pair(batch) else batch, with_targets=True)
    if (model_loss := _extract_loss(output)) is not None:
        return model_loss
    if not isinstance(target, Tensor):
        raise BackflowError(
            f"draw: expected a tensor of targets as y or under one of the keys {', '.join(TARGET_KEYS)}, got "
            f"{type(target).__name__}, and the model returned no loss. Add targets, or pass loss=. {OUTPUTS_ADVICE}"
        )
    if _get_field(output, "aux") is not None:
        raise BackflowError("The model has an auxiliary output `aux`, whose weight is unknown. Pass loss=.")
    return _compute_cross_entropy(extract_output(output, "loss"), target, class_axis, checks_targets)


def _extract_loss(output: Any) -> Tensor | None:
    if isinstance(output, Tensor):
        return output if output.ndim == 0 else None
    if isinstance(output, tuple | list) and any(isinstance(item, Tensor) and item.ndim == 0 for item in output):
        raise BackflowError("The model's output includes a scalar, so the loss is ambiguous. Pass loss=.")
    return _get_field(output, "loss")


def _compute_cross_entropy(output: Tensor, target: Tensor, class_axis: int | None, checks_targets: bool) -> Tensor:
    is_soft, logits = target.is_floating_point(), move_class_axis(output, class_axis)
    is_ambiguous = class_axis is None and output.ndim > 3 and output.shape[1] == output.shape[-1]
    if is_ambiguous or target.shape != (output.shape if is_soft else logits.shape[:-1]):
        raise BackflowError(
            f"Cross-entropy cannot use outputs of shape {tuple(output.shape)} and {target.dtype} targets of shape "
            f"{tuple(target.shape)} with class_axis={class_axis}. Pass class_axis= or loss=. {OUTPUTS_ADVICE}"
        )
    target = move_class_axis(target, class_axis).flatten(end_dim=-2) if is_soft else target.flatten()
    if is_soft and checks_targets:
        totals = target.sum(-1, dtype=torch.float32)
        if (target < 0).any() or ((totals != 0) & ((totals - 1).abs() > 0.1)).any():  # a row of zeros is padding
            raise BackflowError(
                f"The targets are not class probabilities: the smallest is {target.min():.3g}, and their rows sum to "
                f"between {totals.min():.3g} and {totals.max():.3g}. {OUTPUTS_ADVICE}"
            )
    try:
        return functional.cross_entropy(logits.flatten(end_dim=-2), target)
    except IndexError as error:
        raise BackflowError(
            f"The targets range from {target.min()} to {target.max()}, and there are {logits.shape[-1]} classes. For "
            f"another ignore_index than {IGNORE_INDEX}, pass loss=. {OUTPUTS_ADVICE}"
        ) from error


def move_class_axis(logits: Tensor, class_axis: int | None) -> Tensor:
    """Return a view of `logits` with the classes on the last axis."""
    if class_axis is None:
        return logits
    if not -logits.ndim <= class_axis < logits.ndim:
        raise BackflowError(f"class_axis={class_axis}: the output has shape {tuple(logits.shape)}.")
    return logits.movedim(class_axis, -1)


def predict_outputs(model: nn.Module, inputs: Batch) -> Tensor:
    if isinstance(inputs, tuple | list):
        if len(inputs) > 2:
            raise BackflowError(f"probe: expected a batch of 1 or 2 items, got {len(inputs)}. Pass predict=.")
        inputs = inputs[0]
    return extract_output(_call_model(model, inputs, with_targets=_is_encoder_decoder(model)), "predict")


def predict_logits(model: nn.Module, inputs: Batch) -> Tensor:
    """Return the model's logits. If they have more than two axes, all but the last must match an input's shape."""
    logits = predict_outputs(model, inputs)
    inputs = inputs[0] if isinstance(inputs, tuple | list) else inputs
    if logits.ndim > 2 and not any(_matches_input_positions(logits, tensor) for tensor in list_tensors(inputs)):
        raise BackflowError(
            f"The model's output has shape {tuple(logits.shape)}, and its classes may be on another axis than the "
            f"last. Pass class_axis=1 for segmentation, or class_axis=-1 if they are on the last. {OUTPUTS_ADVICE}"
        )
    return logits


def _matches_input_positions(logits: Tensor, inputs: Tensor) -> bool:
    return inputs.shape[: logits.ndim - 1] == logits.shape[:-1] and inputs.shape[-1] != logits.shape[-1]


def get_padding_mask(model: nn.Module, inputs: Batch) -> Tensor | None:
    """Return the mask of non-padding outputs from a batch's Hugging Face keys, or None if it has none."""
    if isinstance(inputs, tuple | list):
        inputs = inputs[0]
    if not isinstance(inputs, Mapping):
        return None
    if not _is_encoder_decoder(model):
        return inputs.get("attention_mask")
    return inputs.get("decoder_attention_mask", inputs["labels"] != IGNORE_INDEX if "labels" in inputs else None)


def _is_encoder_decoder(model: nn.Module) -> bool:
    """Return whether the outputs correspond to the target tokens instead of the input tokens."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def extract_output(output: Any, keyword: str) -> Tensor:
    if isinstance(output, Tensor):
        return output
    items = output if isinstance(output, tuple | list) else [_get_field(output, key) for key in OUTPUT_KEYS]
    tensors = [item for item in items if isinstance(item, Tensor) and item.ndim > 0]
    if len(tensors) != 1:
        raise BackflowError(f"Expected 1 output tensor in {type(output)}, found {len(tensors)}. Pass {keyword}=.")
    return tensors[0]


def _get_field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _call_model(model: nn.Module, inputs: Batch, with_targets: bool) -> Any:
    if not isinstance(inputs, Mapping):
        return model(inputs)
    names, has_var_keyword = _inspect_parameters(type(unwrap_compiled(model)).forward)
    accepted_keys = {*names, "labels"} if has_var_keyword else set(names)
    kwargs = {key: inputs[key] for key in inputs if key not in TARGET_KEYS or (with_targets and key in accepted_keys)}
    if has_var_keyword or kwargs.keys() <= set(names):
        return model(**kwargs)
    if len(kwargs) == 1:
        return model(*kwargs.values())
    raise BackflowError(
        f"The batch has the keys {', '.join(map(str, kwargs))}, but the model takes {', '.join(names)}. "
        "Pass loss= and predict= to specify how to call the model."
    )


@lru_cache(maxsize=16)
def _inspect_parameters(forward: Callable[..., Any]) -> tuple[list[str], bool]:
    _, *parameters = inspect.signature(forward).parameters.values()
    return [item.name for item in parameters], any(item.kind is item.VAR_KEYWORD for item in parameters)


def unwrap_compiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)
