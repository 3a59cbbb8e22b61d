"""The paper's four augmentations (§4.1), as operations on many images with parameters for each image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from backflow.vision.decoding import IMAGE_SIZE

PADDING = 4
JITTER = 0.4
GREY_PROBABILITY = 0.2
SIGMA_RANGE = (0.1, 2.0)
LUMA = (0.2989, 0.587, 0.114)  # torchvision's weights


class Crop(NamedTuple):
    """Each example's offset in its padded image, and whether it is mirrored."""

    top: Tensor
    left: Tensor
    flip: Tensor

    @classmethod
    def sample(cls, count: int, generators: Sequence[torch.Generator]) -> "Crop":
        """Each field has the shape (generators, count)."""
        offsets = torch.stack([torch.randint(2 * PADDING + 1, (2, count), generator=g) for g in generators], 1)
        top, left = offsets.unbind()
        return cls(top, left, torch.stack([torch.rand(count, generator=g) for g in generators]) < 0.5)


class Photometry(NamedTuple):
    """Each example's colour factors and blur width. All are drawn together, so that regimes share their draws."""

    brightness: Tensor
    contrast: Tensor
    saturation: Tensor
    grey: Tensor
    sigma: Tensor

    @classmethod
    def sample(cls, count: int, generators: Sequence[torch.Generator]) -> "Photometry":
        """Each field has the shape (generators, count)."""
        uniform = torch.stack([torch.rand(5, count, generator=g, dtype=torch.float64) for g in generators], 1)
        brightness, contrast, saturation = (1 + JITTER * (2 * uniform[:3] - 1)).unbind()
        low, high = SIGMA_RANGE
        return cls(brightness, contrast, saturation, uniform[3] < GREY_PROBABILITY, low + (high - low) * uniform[4])


def augment_batch(
    name: str, pixels: Tensor, rows: Tensor, crop: Crop, photometry: Photometry | None, dtype: torch.dtype
) -> Tensor:
    """The augmented `rows` of `pixels`, (N, 32, 32, 3) bytes, as a (rows, 3, 32, 32) batch in [0, 1].

    All tensors are on one device. The fields of `crop` have the shape (rows,), those of `photometry` (rows, 1, 1, 1).
    """
    images = to_unit_range(pixels[rows] if name == "none" else _crop_images(pixels, rows, crop), dtype)
    return images if photometry is None else PHOTOMETRIC_TRANSFORMS[name](images, photometry)


def to_unit_range(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    return pixels.permute(0, 3, 1, 2).to(dtype, memory_format=torch.contiguous_format).div_(255)


def _crop_images(pixels: Tensor, rows: Tensor, crop: Crop) -> Tensor:
    """Reflect-pad, crop and flip by indexing, so that no padded image is allocated."""
    size, device = IMAGE_SIZE, pixels.device
    shifted = torch.stack([crop.top, crop.left]).unsqueeze(2) + torch.arange(-PADDING, size - PADDING, device=device)
    ys, xs = (size - 1 - (size - 1 - shifted.abs_()).abs_()).unbind()
    xs = torch.where(crop.flip.unsqueeze(1), xs.flip(1), xs)
    lines = pixels.view(-1, size * 3).index_select(0, ys.add(rows.unsqueeze(1), alpha=size).flatten())
    columns = torch.arange(3, device=device).add(xs.unsqueeze(2), alpha=3).view(-1, 1, size * 3)
    return lines.view(-1, size, size * 3).gather(2, columns.expand(-1, size, -1)).view(-1, size, size, 3)


def _to_greyscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _jitter_colours(images: Tensor, photometry: Photometry) -> Tensor:
    """Brightness, contrast, saturation and random greyscale, in this order."""
    images.mul_(photometry.brightness).clamp_(0, 1)
    images.lerp_(_to_greyscale(images).mean((2, 3), keepdim=True), 1 - photometry.contrast).clamp_(0, 1)
    images.lerp_(_to_greyscale(images), 1 - photometry.saturation).clamp_(0, 1)
    return images.lerp_(_to_greyscale(images), photometry.grey)


def _blur_images(images: Tensor, photometry: Photometry) -> Tensor:
    """A separable 3×3 Gaussian with reflected edges."""
    side = torch.exp(-0.5 / photometry.sigma**2)
    weight = 2 * side / (1 + 2 * side)  # of both neighbours together
    padded = functional.pad(images, (1, 1, 1, 1), mode="reflect")
    horizontal = padded[..., 1:-1].lerp((padded[..., :-2] + padded[..., 2:]).mul_(0.5), weight)
    return horizontal[..., 1:-1, :].lerp((horizontal[..., :-2, :] + horizontal[..., 2:, :]).mul_(0.5), weight)


PHOTOMETRIC_TRANSFORMS = {"color": _jitter_colours, "blur": _blur_images}
