"""Scaling pixel values to 8 bits, and rejecting data whose white level is not the one that scaling assumes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from backflow.errors import BackflowError
from backflow.logs import get_logger

logger = get_logger(__name__)

MAX_16_BIT = 65535
MIN_16_BIT_PEAK = 2**14  # a maximum under a quarter of the scale implies another scaling
MAX_12_BIT = 4095
MAX_DARK_FRACTION = 0.1  # of a split's 16-bit images; more suggests a class or a device with another bit depth
RANGE_TOLERANCE = 1e-3  # for pixel values that rounding errors put outside their range


class PixelRange(NamedTuple):
    """The values of one image that has more than 8 bits per sample."""

    name: str
    sample_type: str  # "16-bit", or else "integer" or "float", whose scale is inferred from the values
    scale: int
    peak: float


def infer_scale(values: np.ndarray) -> int:
    """Infer the white level (1, 255 or 65535) from the values, since `astype` changes the dtype but not the scale."""
    if values.dtype.kind not in "buif" or not values.size:
        raise ValueError(f"expected non-empty numeric image arrays, found {values.dtype} of shape {values.shape}")
    low, high = float(values.min()), float(values.max())
    is_integer = values.dtype.kind != "f"
    if low >= -RANGE_TOLERANCE:
        if high <= 1 + RANGE_TOLERANCE:
            return 1
        # A maximum under a quarter of the scale implies another scaling, and rounding would lose precision.
        if high <= 255 + RANGE_TOLERANCE and (is_integer or high >= 64 or np.array_equal(values, values.round())):
            return 255
        if MIN_16_BIT_PEAK <= high <= MAX_16_BIT and is_integer:
            return MAX_16_BIT
    advice = ", nor 10- to 14-bit values" if is_integer and low >= 0 else ""
    raise ValueError(f"its pixels range from {low:g} to {high:g}; expected 0–255 or 0–1, not normalised{advice}")


def scale_to_bytes(values: np.ndarray, scale: int) -> np.ndarray:
    if values.dtype == np.uint8 and scale == 255:
        return values
    scaled = np.multiply(values, 255 / scale, dtype=np.float32)
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def measure_16_bit_range(name: str, values: np.ndarray) -> PixelRange:
    """The peak excludes 65535, which marks defective or missing pixels in data of any bit depth."""
    if values.any() and not (values % np.uint16(257)).any():  # 8-bit values that were scaled to 16 bits
        return PixelRange(name, "16-bit", MAX_16_BIT, MAX_16_BIT)
    return PixelRange(name, "16-bit", MAX_16_BIT, int(values.max(initial=0, where=values < MAX_16_BIT)))


def measure_high_byte_range(name: str, high_bytes: np.ndarray) -> PixelRange:
    """Estimate the peak of a 16-bit colour image, which Pillow truncates or rounds to 8 bits while decoding."""
    peak = int(high_bytes.max(initial=0, where=high_bytes < 255))
    is_binary = not peak and high_bytes.any()
    return PixelRange(name, "16-bit", MAX_16_BIT, MAX_16_BIT if is_binary else 256 * max(peak, 1) - 1)


def check_ranges(*splits: Sequence[PixelRange]) -> None:
    """Judge whole splits, because one image cannot show whether it is dark or has another white level."""
    splits = tuple([image for image in split if image.peak] for split in splits)  # black is 0 at every scale
    first_by_type: dict[str, PixelRange] = {}
    for image in (image for split in splits for image in split):
        if (first := first_by_type.setdefault(image.sample_type, image)).scale != image.scale:
            raise BackflowError(
                f"{first.name} has the scale 0–{first.scale}, but {image.name} has 0–{image.scale}. The scale of "
                f"32-bit {image.sample_type} files is inferred from their values, so convert them to 8 or 16 bits."
            )
    for split in splits:
        if images := [image for image in split if image.scale == MAX_16_BIT]:
            _check_16_bit_peaks(images)


def _check_16_bit_peaks(images: Sequence[PixelRange]) -> None:
    is_all_dark = max(image.peak for image in images) < MIN_16_BIT_PEAK
    dark = images if is_all_dark else [image for image in images if image.peak <= MAX_12_BIT]
    if not dark:
        return
    peak = int(max(image.peak for image in dark))
    message = (
        f"{dark[0].name}: {len(dark)} of the {len(images)} 16-bit images of its split have values up to about {peak}, "
        f"where white is {MAX_16_BIT}. If they hold {max(peak.bit_length(), 8)}-bit data, scaling loses their "
        f"contrast: rescale them to 0–{MAX_16_BIT}, or save them with 8 bits."
    )
    if is_all_dark or len(dark) > max(1, MAX_DARK_FRACTION * len(images)):
        raise BackflowError(message)
    logger.warning("%s", message)
