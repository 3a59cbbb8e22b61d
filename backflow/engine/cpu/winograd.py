"""A padded 3×3 convolution with a quarter of the multiplications: Winograd's F(4×4, 3×3) (Lavin and Gray, 2016).

Along each axis, four outputs are Aᵀ[(G w) ⊙ (Bᵀx)], where G and A evaluate a polynomial at six points and Bᵀ
interpolates. These are ordinary tensor operations, so the backward pass has the same savings.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

TILE = 4
POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)  # and infinity; rounding errors depend on the choice
SPAN = len(POINTS) + 1
MIN_CHANNELS = 128


def should_use_winograd(x: Tensor, weight: Tensor) -> bool:
    """The transforms pass over memory several times, so only wide layers on many tiles gain."""
    height, width = x.shape[2:]
    tiles = len(x) * height * width // TILE**2
    return height == width and width in (4, 8) and min(weight.shape[:2]) >= MIN_CHANNELS and tiles >= 128


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, linear: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The output's axes are (examples, rows, columns, channels)."""
    count, channels, side, _ = x.shape
    tiles, outputs = side // TILE, len(weight)
    input_transform, kernel_transform, output_transform = _build_transforms(side, x.dtype)
    patches = _multiply_both_axes(input_transform, x.permute(0, 2, 3, 1)).view(
        count, tiles, SPAN, tiles, SPAN, channels
    )
    patches = patches.permute(2, 4, 0, 1, 3, 5).reshape(SPAN**2, -1, channels)
    kernels = (kernel_transform @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(SPAN**2, outputs, channels)
    products = torch.stack([linear(patch, kernel) for patch, kernel in zip(patches, kernels, strict=True)])
    products = products.view(SPAN, SPAN, count, tiles, tiles, outputs).permute(2, 3, 0, 4, 1, 5)
    output = _multiply_both_axes(output_transform, products.reshape(count, tiles * SPAN, tiles * SPAN, outputs))
    return output if bias is None else output + bias


def _multiply_both_axes(matrix: Tensor, maps: Tensor) -> Tensor:
    """Multiply the rows and the columns of (examples, side, side, channels) maps by `matrix`."""
    count, side, _, channels = maps.shape
    columns = torch.bmm(matrix.expand(count * side, -1, -1), maps.reshape(-1, side, channels))
    result = torch.bmm(matrix.expand(count, -1, -1), columns.view(count, side, -1))
    return result.view(count, len(matrix), len(matrix), channels)


def _build_vandermonde(terms: int) -> Tensor:
    finite = torch.vander(torch.tensor(POINTS, dtype=torch.float64), terms, increasing=True)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])


@cache
def _build_transforms(side: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Bᵀ for a whole row with its padding, G for both axes, and Aᵀ for a whole row."""
    windows = functional.pad(torch.eye(side, dtype=torch.float64), (0, 0, 1, 1)).unfold(0, SPAN, TILE).mT
    input_transform = (_build_vandermonde(SPAN).inverse().T @ windows).flatten(0, 1)
    kernel_transform = torch.kron(_build_vandermonde(3), _build_vandermonde(3))
    output_transform = torch.block_diag(*[_build_vandermonde(TILE).T] * (side // TILE))
    return input_transform.to(dtype), kernel_transform.to(dtype), output_transform.to(dtype)
