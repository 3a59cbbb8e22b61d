"""A decoded split, and converting arrays of images and labels to one."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from backflow.store.labels import check_class_names
from backflow.vision.bit_depth import (
    MAX_16_BIT,
    RANGE_TOLERANCE,
    PixelRange,
    infer_scale,
    measure_16_bit_range,
    scale_to_bytes,
)
from backflow.vision.decoding import IMAGE_SIZE, resize_to_rgb, stack_images

HELD_OUT_SPLITS = ("val", "validation", "valid", "test")  # the first that exists is used
SPLIT_NAMES = ("train", *HELD_OUT_SPLITS)


@dataclass(frozen=True)
class Split:
    pixels: np.ndarray  # (N, 32, 32, 3) uint8
    classes: np.ndarray  # each image's class: its number, or its name where the data have no numbers
    ranges: Sequence[PixelRange] = ()  # of the images that had more than 8 bits


def concat_splits(*parts: Split) -> Split:
    if len(parts) == 1:
        return parts[0]
    pixels, classes = np.concatenate([part.pixels for part in parts]), np.concatenate([part.classes for part in parts])
    return Split(pixels, classes, [pixel_range for part in parts for pixel_range in part.ranges])


def to_nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores file names in decomposed form


def to_grey_or_rgb(images: np.ndarray) -> np.ndarray:
    """Convert (N, H, W), (N, H, W, C) or (N, C, H, W) images to (N, H, W) or (N, H, W, 3)."""
    shape = images.shape
    if images.ndim == 3:
        return images
    if images.ndim == 4 and shape[3] > 4:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or not 1 <= images.shape[3] <= 4:
        raise ValueError(f"its images must be (N, H, W), (N, H, W, C) or (N, C, H, W), not {shape}; C is the channels")
    if images.shape[3] in (2, 4):
        # An array does not declare alpha, so the last channel may be data, such as depth or infrared.
        images, last_channel = images[..., :-1], images[..., -1]
        if not np.allclose(last_channel, infer_scale(images), rtol=0, atol=RANGE_TOLERANCE):
            raise ValueError(
                f"its images {shape} have {images.shape[3] + 1} channels, and the last is not an opaque alpha channel. "
                "Expected 1 or 3 channels: select them, or composite the images if the last channel is alpha"
            )
    return images[..., 0] if images.shape[3] == 1 else images


def build_split(images: np.ndarray, labels: np.ndarray, scale: int, name: str = "") -> Split:
    """Convert (N, H, W) or (N, H, W, 3) images with values from 0 to `scale`. Error messages use `name`."""
    if labels.shape[:1] != images.shape[:1]:
        raise ValueError(f"expected one label per image, found shapes {images.shape} and {labels.shape}")
    classes, pixels, ranges = to_classes(labels), scale_to_bytes(images, scale), []
    if scale == MAX_16_BIT:
        ranges = [measure_16_bit_range(f"Row {row} of {name}", image) for row, image in enumerate(images)]
    if pixels.shape[1:] != (IMAGE_SIZE, IMAGE_SIZE, 3):
        pixels = stack_images(resize_to_rgb(Image.fromarray(array)) for array in pixels)
    return Split(pixels, classes, ranges)


def to_classes(labels: np.ndarray) -> np.ndarray:
    """Convert a vector, a column or one-hot rows to a vector of class names or numbers."""
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1 or labels.dtype.kind not in "buifSU":
        raise ValueError(f"expected one number, name or one-hot row per image, found {labels.dtype} {labels.shape}")
    if labels.dtype.kind in "SU":
        names = np.strings.decode(labels) if labels.dtype.kind == "S" else labels
        names = np.array([to_nfc(name) for name in names.tolist()])
        check_class_names(names)
        return names
    if (invalid := ~np.isfinite(labels) | (labels < 0) | (labels != np.floor(labels))).any():
        raise ValueError(f"expected a non-negative integer for every image, found the label {labels[invalid][0]}")
    return labels.astype(np.int64)
