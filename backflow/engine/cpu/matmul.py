"""Linear layers and convolutions as the matrix products that a CPU runs fastest."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from backflow.engine.cpu import winograd

Pair = tuple[int, int]

MIN_ONEDNN_PRODUCTS = 2**22  # multiplications, below which copying into oneDNN costs more than it saves
MIN_POINTWISE_WEIGHTS = 2**12  # weights of a 1×1 kernel, from which it is faster as a linear layer


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer through oneDNN. PyTorch's default, MKL, reaches half the rate on AMD's processors."""
    row_count = input.numel() // max(1, input.shape[-1])
    is_supported = input.dtype == torch.float32 and input.is_cpu and weight.ndim == 2
    if not is_supported or not torch.backends.mkldnn.is_available() or row_count * weight.numel() < MIN_ONEDNN_PRODUCTS:
        return functional.linear(input, weight, bias)
    output = functional.linear(input.reshape(row_count, -1).to_mkldnn(), weight.contiguous(), bias).to_dense()
    return output.view(*input.shape[:-1], -1)


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, groups: int) -> Tensor:
    size, kernel = (x.shape[2], x.shape[3]), (weight.shape[2], weight.shape[3])
    smaller_than_kernel = size[0] < kernel[0] and size[1] < kernel[1]
    if groups == 1:
        if kernel == stride == (1, 1) and padding == (0, 0) and weight.numel() >= MIN_POINTWISE_WEIGHTS:
            return _ToChannelsLast.apply(linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias))
        if smaller_than_kernel and max(size) <= 2:
            return _ToChannelsLast.apply(_conv2d_dense(x, weight, bias, stride, padding))
        if kernel == (3, 3) and stride == padding == (1, 1) and winograd.should_use_winograd(x, weight):
            return _ToChannelsLast.apply(winograd.conv2d(x, weight, bias, linear))
    elif smaller_than_kernel:
        is_depthwise = groups == x.shape[1] == len(weight)
        if size == (1, 1) and is_depthwise and kernel == (2 * padding[0] + 1, 2 * padding[1] + 1):
            output = x * weight[:, 0, padding[0], padding[1]].view(-1, 1, 1)
            return output if bias is None else output + bias.view(-1, 1, 1)
        # On such a feature map oneDNN has no tuned kernel for the weights' gradient.
        x, padding = functional.pad(x, (padding[1], padding[1], padding[0], padding[0])), (0, 0)
    return functional.conv2d(x, weight, bias, stride, padding, groups=groups)


class _ToChannelsLast(torch.autograd.Function):
    """(examples, rows, columns, channels) as a channels-last tensor that autograd does not treat as a view.

    After an in-place activation on a view, autograd would copy the gradient twice and return it channels-first.
    """

    @staticmethod
    def forward(ctx: object, pixels: Tensor) -> Tensor:
        return pixels.permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: object, *gradients: Tensor) -> Tensor:
        return gradients[0].permute(0, 2, 3, 1)


def _conv2d_dense(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair) -> Tensor:
    """One matrix from the whole input map to the whole output map, without the taps that read only padding."""
    taps = _build_tap_mask(x.shape[2:], weight.shape[2:], stride, padding).to(x.dtype)
    pixels, _, height, width = taps.shape
    matrix = torch.einsum("qtp,otc->poqc", taps.flatten(2), weight.permute(0, 2, 3, 1).flatten(1, 2))
    output = linear(x.permute(0, 2, 3, 1).flatten(1), matrix.reshape(-1, pixels * x.shape[1]))
    output = output.view(len(x), height, width, -1)
    return output if bias is None else output + bias


@cache
def _build_tap_mask(size: torch.Size, kernel: torch.Size, stride: Pair, padding: Pair) -> Tensor:
    """[input pixel, tap, output row, output column] is 1 where the tap joins the two pixels."""
    pixels, taps = (torch.eye(shape.numel()).view(-1, 1, *shape) for shape in (size, kernel))
    return functional.conv2d(pixels, taps, stride=stride, padding=padding)
