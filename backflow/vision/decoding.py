"""Decoding image files to 32×32 RGB bytes."""

import io
import struct
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from backflow.errors import BackflowError
from backflow.vision.bit_depth import (
    MAX_16_BIT,
    PixelRange,
    infer_scale,
    measure_16_bit_range,
    measure_high_byte_range,
    scale_to_bytes,
)

IMAGE_SIZE = 32
MIN_THREADED_PIXELS = 128**2  # smaller images are decoded on one thread
ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A PNG signature and a header for 8-bit RGB of the output size without interlacing, and an end chunk.
PLAIN_PNG_PREFIX = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4s2I5B", 13, b"IHDR", IMAGE_SIZE, IMAGE_SIZE, 8, 2, 0, 0, 0)
PNG_SUFFIX = b"\0\0\0\0IEND\xaeB`\x82"

Item = TypeVar("Item")


def decode_images(files: Mapping[str, Path | bytes]) -> tuple[np.ndarray, list[PixelRange]]:
    """Return the pixels, and the range of each image of over 8 bits. A key is the file's name in error messages."""
    items = list(files.items())
    # Decoding a small image runs mostly Python code, so threads would only contend for the GIL.
    if _read_image(lambda _, image: image.width * image.height, items[0]) >= MIN_THREADED_PIXELS:
        with ThreadPoolExecutor(4) as pool:
            pixels, ranges = zip(*pool.map(_decode_file, items), strict=True)
    else:
        pixels, ranges = zip(*map(_decode_file, items), strict=True)
    return stack_images(pixels), list(filter(None, ranges))


def _decode_file(named_file: tuple[str, Path | bytes]) -> tuple[bytes, PixelRange | None]:
    file = named_file[1]
    if isinstance(file, bytes) and (pixels := _decode_plain_png(file)):
        return pixels, None
    return _read_image(_decode_image, named_file)


def _decode_plain_png(data: bytes) -> bytes | None:
    """Decode a PNG that needs no conversion and has one data chunk and no metadata, such as CIFAR's. Else None.

    This calls the decoder that `Image.open` would, whose parsing takes longer than decoding so small an image.
    """
    if data.startswith(PLAIN_PNG_PREFIX) and data.endswith(PNG_SUFFIX):
        chunk = data[len(PLAIN_PNG_PREFIX) + 4 : -len(PNG_SUFFIX)]  # a length, a type, the content and a checksum
        content = chunk[8:-4]
        if chunk.startswith(struct.pack(">I4s", len(content), b"IDAT")):
            with suppress(ValueError):  # the general path reports a corrupt file
                return Image.frombytes("RGB", (IMAGE_SIZE, IMAGE_SIZE), content, "zip", "RGB").tobytes()
    return None


def _read_image(convert: Callable[[str, Image.Image], Item], named_file: tuple[str, Path | bytes]) -> Item:
    name, file = named_file
    try:
        with _open_image(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            return convert(name, image)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many different exception types
        raise BackflowError(f"{name} is not a readable image ({error}). Replace or remove it.") from error


class _JpegFileWithoutDpi(JpegImageFile):
    def _read_dpi_from_exif(self) -> None:
        """Pillow fails to identify a JPEG whose EXIF resolution tag has no value."""


def _open_image(file: Path | io.BytesIO) -> Image.Image:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        if isinstance(file, io.BytesIO):
            file.seek(0)
        with suppress(SyntaxError):  # not a JPEG
            return _JpegFileWithoutDpi(file)
        raise


def _decode_image(name: str, image: Image.Image) -> tuple[bytes, PixelRange | None]:
    """Apply the EXIF orientation, scale to 8 bits, composite on white and resize."""
    bit_depth = _get_bit_depth(image)
    image.load()
    if _has_undeclared_alpha(image):
        raise ValueError("its fourth channel is not declared as alpha; expected 1 or 3 channels")
    image, pixel_range = _apply_orientation(image), None
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these to 255
        values = np.asarray(image)
        scale = 2**bit_depth - 1 if bit_depth else infer_scale(values)
        if not bit_depth:
            pixel_range = PixelRange(name, "float" if image.mode == "F" else "integer", scale, float(values.max()))
        elif values.min() < 0 or values.max() > scale:
            raise ValueError(f"its pixels range from {values.min()} to {values.max()}; expected 0–{scale}")
        elif bit_depth == 16:
            pixel_range = measure_16_bit_range(name, values)
        image = Image.fromarray(scale_to_bytes(values, scale))
    elif bit_depth == 16:
        pixel_range = measure_high_byte_range(name, np.asarray(image.convert("RGB")))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return resize_to_rgb(image), pixel_range


def _get_bit_depth(image: Any) -> int | None:
    """Return the bits per sample of a 12- or 16-bit file, else None. Loading the image discards this information."""
    if image.format == "TIFF":
        bit_depth = image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0]
        return bit_depth if bit_depth in (12, 16) and image.mode not in ("I", "F") else None
    if image.mode[0] == "I":
        return 16
    if image.format == "PNG":
        return 16 if image.tile[0].args.endswith(";16B") else None
    return 16 if image.format == "PPM" and image.tile[0].args[-1] == MAX_16_BIT else None


def _has_undeclared_alpha(image: Any) -> bool:
    """Pillow opens a four-band TIFF, such as RGB with near infrared, as RGBA if it has no ExtraSamples tag."""
    is_undeclared = image.format == "TIFF" and image.mode == "RGBA" and ExifTags.Base.ExtraSamples not in image.tag_v2
    return is_undeclared and image.getchannel("A").getextrema() != (255, 255)


def _apply_orientation(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also serialises every other tag, and so fails if any of them is corrupt."""
    transpose = None
    if image.info:
        with suppress(Exception):  # a corrupt EXIF block can raise any exception type, and has no orientation
            transpose = ORIENTATION_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def resize_to_rgb(image: Image.Image) -> bytes:
    # Pillow copies the image even where there is nothing to convert or resize.
    if image.mode != "RGB":
        image = image.convert("RGB")
    if image.size != (IMAGE_SIZE, IMAGE_SIZE):
        image = image.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    return image.tobytes()


def stack_images(images: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(images), np.uint8).reshape(-1, IMAGE_SIZE, IMAGE_SIZE, 3)
