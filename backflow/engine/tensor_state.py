"""Reading, comparing and restoring one tensor in place, even after it was resized or given other storage."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class TensorContent(NamedTuple):
    alias: Tensor  # the storage, shape and strides, with a separate version counter
    value: Tensor
    requires_grad: bool


def is_writable(tensor: Tensor) -> bool:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return False
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # `functional_call` leaves these in a repeated module
        return False
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.layout == torch.sparse_coo
    return all(stride or size <= 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def is_dense(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_quantized


def read_tensor(tensor: Tensor) -> TensorContent:
    alias = tensor.data
    return TensorContent(alias, alias.clone(), tensor.requires_grad)


def write_tensor(tensor: Tensor, content: TensorContent) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return write_tensor(tensor, content)
    if is_dense(tensor):
        tensor.data = content.alias
        content.alias.copy_(content.value)
    else:
        with torch.no_grad():
            tensor.copy_(content.value)
    if tensor.is_leaf and tensor.requires_grad != content.requires_grad:
        tensor.requires_grad = content.requires_grad
    return None


def read_hooks(tensor: Tensor) -> tuple[dict[int, Any], ...]:
    return tuple(dict(getattr(tensor, name) or {}) for name in _HOOK_ATTRIBUTES)


def write_hooks(tensor: Tensor, content: tuple[dict[int, Any], ...]) -> None:
    for name, saved in zip(_HOOK_ATTRIBUTES, content, strict=True):
        if (hooks := getattr(tensor, name)) is not None:  # autograd holds this very dict
            hooks.clear()
            hooks.update(saved)


def has_tensor_content(tensor: Tensor, content: TensorContent) -> bool:
    """A bitwise comparison, so that a NaN equals itself."""
    if tensor.requires_grad != content.requires_grad or tensor.shape != content.value.shape:
        return False
    if not is_dense(tensor):
        return not tensor.is_sparse and torch.equal(tensor, content.value)
    if tensor.data_ptr() != content.alias.data_ptr() or tensor.stride() != content.alias.stride():
        return False
    if tensor.is_floating_point():
        dtype = _INTEGER_DTYPES[tensor.itemsize]
        return torch.equal(content.alias.view(dtype), content.value.view(dtype))
    return torch.equal(content.alias, content.value)
