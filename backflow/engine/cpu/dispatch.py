"""Dispatches a model's linear layers, convolutions and global pooling to faster implementations."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from backflow.engine.batchnorm_folding import fold_batchnorm
from backflow.engine.cpu import matmul


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    is_supported = _is_channels_last(input) and not isinstance(padding, str) and _pair(dilation) == (1, 1)
    if is_supported and len(_pair(stride)) == len(_pair(padding)) == 2:
        return matmul.conv2d(input, weight, bias, _pair(stride), _pair(padding), groups)
    return functional.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Tensor:
    """PyTorch's version returns a channels-first gradient, which slows the backward pass of all earlier layers."""
    if _is_channels_last(input) and _pair(output_size) == (1, 1):
        return input.permute(0, 2, 3, 1).mean((1, 2))[:, :, None, None]
    return functional.adaptive_avg_pool2d(input, output_size)


def _is_channels_last(tensor: Tensor) -> bool:
    """The replacements return channels-last tensors, which a channels-first model may not accept."""
    return tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.linear: matmul.linear,
    functional.conv2d: _conv2d,
    functional.adaptive_avg_pool2d: _adaptive_avg_pool2d,
}


class LayerDispatchMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.multi_head_attention_forward:  # for the linear layers inside it
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))


def tune_model(model: nn.Module) -> nn.Module:
    """Make the model compute the same function faster. Its parameters, buffers and modules are unchanged."""
    fold_batchnorm(model)
    if next(model.parameters()).is_cpu:
        model.forward = partial(_run_forward, model.forward)  # unlike a closure, it follows a deep copy
    return model


def _run_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with nullcontext() if torch.is_autocast_enabled("cpu") else LayerDispatchMode():
        return forward(*args, **kwargs)
