"""Reading data sets with one directory of image files per class."""

import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from backflow import BackflowError
from backflow.vision import datasets

GREY = np.arange(1024).reshape(32, 32) // 4
GREY_AS_RGB = np.stack([GREY] * 3, -1).astype(np.uint8)
COLOURS = np.array([[200, 30, 10], [0, 90, 250], [255, 255, 255], [17, 17, 60]], np.uint8)[GREY // 64]


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(COLOURS)).save(path, **options)


@pytest.fixture
def dataset_directory(tmp_path):
    """A data set with the classes a and b, in which train/a is empty."""
    for name in ("train/b/1.png", "val/a/1.png", "val/b/1.png"):
        save_image(tmp_path / "images" / name)
    (tmp_path / "images/train/a").mkdir()
    return tmp_path / "images"


def make_transparent_image(mode):
    rgba = np.dstack([COLOURS, np.where(GREY < 64, 0, 255).astype(np.uint8)])
    return Image.fromarray(rgba).quantize(8) if mode == "P" else Image.fromarray(rgba)


ON_WHITE = np.where(GREY[..., None] < 64, 255, COLOURS)
IMAGE_FORMATS = {
    **{f"rgb.{suffix}": (Image.fromarray(COLOURS), COLOURS) for suffix in ("png", "PNG", "Bmp", "tif", "ppm", "tga")},
    "palette.gif": (Image.fromarray(COLOURS).quantize(4), COLOURS),
    "palette.png": (Image.fromarray(COLOURS).quantize(4), COLOURS),
    "cmyk.tiff": (Image.fromarray(COLOURS).convert("CMYK"), COLOURS),
    "opaque.png": (Image.fromarray(COLOURS).convert("RGBA"), COLOURS),
    "transparent.png": (make_transparent_image("RGBA"), ON_WHITE),
    "transparent palette.png": (make_transparent_image("P"), ON_WHITE),
    "grey.png": (Image.fromarray(GREY.astype(np.uint8)), GREY_AS_RGB),
    "grey alpha.png": (Image.fromarray(GREY.astype(np.uint8)).convert("LA"), GREY_AS_RGB),
    "one bit.png": (Image.fromarray(GREY > 99), np.where(GREY_AS_RGB > 99, 255, 0)),
    **{
        f"16 bit.{suffix}": (Image.fromarray((GREY * 257).astype(np.uint16)), GREY_AS_RGB)
        for suffix in ("png", "tif", "pgm")
    },
    "dark 16 bit.png": (Image.fromarray((GREY // 128 * 257).astype(np.uint16)), GREY_AS_RGB // 128),
    "big endian.tif": (Image.fromarray((GREY * 257).astype(">u2")), GREY_AS_RGB),
    "32 bit.tif": (Image.fromarray(GREY.astype(np.int32)), GREY_AS_RGB),
    "float.tif": (Image.fromarray((GREY / 255).astype(np.float32)), GREY_AS_RGB),
    "tall.png": (Image.new("RGB", (7, 300), (9, 80, 200)), np.full((32, 32, 3), (9, 80, 200))),
}


@pytest.mark.parametrize("name", IMAGE_FORMATS)
def test_lossless_format_gives_exact_pixels(read_dataset, dataset_directory, name):
    image, expected = IMAGE_FORMATS[name]
    save_image(dataset_directory / "train/a" / name, image)
    np.testing.assert_array_equal(read_dataset(dataset_directory)["train_x"][0], expected)


@pytest.mark.parametrize(("name", "mode"), [("x.JPEG", "RGB"), ("x.jpg", "CMYK"), ("x.jfif", "RGB"), ("x.webp", "RGB")])
def test_lossy_format_gives_approximate_colour(read_dataset, dataset_directory, name, mode):
    save_image(
        dataset_directory / "train/a" / name, Image.new("RGB", (50, 40), (200, 30, 10)).convert(mode), quality=95
    )
    np.testing.assert_allclose(
        read_dataset(dataset_directory)["train_x"][0], np.full((32, 32, 3), (200, 30, 10)), atol=3
    )


def test_exif_orientation_is_applied(read_dataset, dataset_directory):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(dataset_directory / "train/a/rotated.png", Image.fromarray(np.rot90(COLOURS)), exif=exif)
    np.testing.assert_array_equal(read_dataset(dataset_directory)["train_x"][0], COLOURS)


def build_exif(*tags):
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)


ROTATION_TAG = struct.pack("<HHIHH", 274, 3, 1, 6, 0)
CORRUPT_EXIF_BLOCKS = {  # with the number of quarter turns that each specifies
    "resolution as text": (build_exif(ROTATION_TAG, struct.pack("<HHI4s", 282, 2, 3, b"72")), -1),
    "resolution without value": (build_exif(ROTATION_TAG, struct.pack("<HHI4s", 282, 5, 0, b"")), -1),
    "resolution cut off": (build_exif(ROTATION_TAG, struct.pack("<HHII", 282, 5, 1, 38)), -1),
    "offset out of range": (build_exif(ROTATION_TAG, struct.pack("<HHII", 34665, 4, 1, 9999)), -1),
    "truncated": (build_exif(ROTATION_TAG)[:12], 0),
    "invalid header": (b"Exif\0\0not a TIFF header", 0),
}


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("name", CORRUPT_EXIF_BLOCKS)
def test_corrupt_exif_block_keeps_readable_orientation(read_dataset, dataset_directory, name, suffix):
    exif, turn_count = CORRUPT_EXIF_BLOCKS[name]
    save_image(dataset_directory / f"train/a/1.{suffix}", exif=exif)
    save_image(dataset_directory / f"train/a/2.{suffix}")
    actual, unrotated = read_dataset(dataset_directory)["train_x"][:2]
    np.testing.assert_array_equal(actual, np.rot90(unrotated, turn_count))


def save_16_bit(path, grey):
    """Save greyscale, or RGB if the name starts with rgb, which Pillow cannot write with 16 bits."""
    samples = np.stack([grey] * 3, -1).astype(">u2")
    if not path.name.startswith("rgb"):
        save_image(path, Image.fromarray(grey.astype(np.uint16)))
    elif path.suffix == ".ppm":
        path.write_bytes(b"P6 32 32 65535\n" + samples.tobytes())
    else:
        scanlines = b"".join(b"\0" + row.tobytes() for row in samples)
        chunks = [b"IHDR" + struct.pack(">2I5B", 32, 32, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(scanlines), b"IEND"]
        encoded = [(len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks]
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))


@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "grey.pgm", "rgb.png", "rgb.ppm"])
@pytest.mark.parametrize(("bit_depth", "has_hot_pixel"), [(8, False), (10, False), (12, True), (14, False)])
def test_low_bit_depth_in_16_bit_file_is_rejected(read_dataset, dataset_directory, name, bit_depth, has_hot_pixel):
    values = GREY << (bit_depth - 8)
    values[0, 0] = 65535 * has_hot_pixel
    save_16_bit(dataset_directory / "train/a" / name, values)
    with pytest.raises(BackflowError, match=f"{name}: 1 of the 1 16-bit images .* hold {bit_depth}-bit data"):
        read_dataset(dataset_directory)


@pytest.mark.parametrize("name", ["rgb.png", "rgb.ppm"])
def test_16_bit_colour_file_gives_exact_pixels(read_dataset, dataset_directory, name):
    save_16_bit(dataset_directory / "train/a" / name, GREY * 257)
    np.testing.assert_array_equal(read_dataset(dataset_directory)["train_x"][0], GREY_AS_RGB)


def test_one_dark_16_bit_image_keeps_scale_but_dark_class_is_rejected(read_dataset, dataset_directory, caplog):
    save_16_bit(dataset_directory / "train/a/1.png", GREY * 16)
    for index in range(5):
        save_16_bit(dataset_directory / f"train/b/bright{index}.png", GREY * 256)
    np.testing.assert_array_equal(read_dataset(dataset_directory)["train_x"][0, ..., 0], np.round(GREY * 16 / 257))
    assert "1.png: 1 of the 6 16-bit images" in caplog.text
    save_16_bit(dataset_directory / "train/a/2.png", GREY * 16)
    with pytest.raises(BackflowError, match="2 of the 7 16-bit images"):
        read_dataset(dataset_directory)


@pytest.mark.parametrize(("dtype", "factor"), [(np.int32, 257), (np.float32, 1 / 255)])
def test_32_bit_files_with_different_scales_are_rejected(read_dataset, dataset_directory, dtype, factor):
    save_image(dataset_directory / "train/a/1.tif", Image.fromarray((GREY * factor).astype(dtype)))
    save_image(dataset_directory / "val/a/2.tif", Image.fromarray(GREY.astype(dtype)))
    with pytest.raises(BackflowError, match=r"1.tif has the scale 0–\d+, but .*2.tif has 0–255"):
        read_dataset(dataset_directory)


def test_undeclared_fourth_tiff_channel_is_rejected(read_dataset, dataset_directory):
    save_image(path := dataset_directory / "train/a/1.tif", make_transparent_image("RGBA"))
    np.testing.assert_array_equal(read_dataset(dataset_directory)["train_x"][0], ON_WHITE)
    extra_samples_tag, private_tag = struct.pack("<HHI", 338, 3, 1), struct.pack("<HHI", 65000, 3, 1)
    path.with_name("2.tif").write_bytes(path.read_bytes().replace(extra_samples_tag, private_tag))
    with pytest.raises(BackflowError, match="fourth channel is not declared as alpha"):
        read_dataset(dataset_directory)


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        *[("train/a/link", target, "are the same directory") for target in (".", "..", "../..", "../../..", "../b")],
        ("train/c", "b", "are the same directory"),
        *[
            (link, "absent", "is a dangling symlink to absent")
            for link in ("train/c", "train/St. Bernard", "train/a/more", "train/a/2.png", "val/c")
        ],
        ("train/c", "c", "is a dangling symlink to c"),
    ],
)
def test_symlink_that_repeats_or_drops_images_is_rejected(read_dataset, dataset_directory, link, target, message):
    save_image(dataset_directory / "train/a/1.png")
    (dataset_directory / link).symlink_to(target)
    with pytest.raises(BackflowError, match=message) as error:
        read_dataset(dataset_directory)
    assert link in str(error.value)


def test_dangling_val_symlink_does_not_select_test_split(read_dataset, dataset_directory):
    (dataset_directory / "val").rename(dataset_directory / "test")
    (dataset_directory / "val").symlink_to("absent")
    with pytest.raises(BackflowError, match="val is a dangling symlink"):
        read_dataset(dataset_directory)


def test_valid_symlinks_are_followed(read_dataset, dataset_directory, tmp_path):
    save_image(tmp_path / "external/1.png")
    (dataset_directory / "train/c").symlink_to(tmp_path / "external")
    (dataset_directory / "train/a/1.png").symlink_to(tmp_path / "external/1.png")
    (dataset_directory / "latest_run").symlink_to("absent")
    assert read_dataset(dataset_directory)["train_y"].tolist() == [0, 1, 2]


def test_class_directory_without_images_is_reported(read_dataset, dataset_directory, caplog):
    save_image(dataset_directory / "train/a/1.png")
    (dataset_directory / "train/aa").mkdir()
    assert read_dataset(dataset_directory)["train_y"].tolist() == [0, 1]
    assert "train/aa has no file with an image suffix" in caplog.text


def test_cache_of_first_decoder_version_is_not_used(read_dataset, dataset_directory, monkeypatch):
    save_16_bit(dataset_directory / "train/a/1.png", GREY * 4)
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "DECODER_VERSION", 1)
        patch.setattr(datasets, "check_ranges", lambda *_: None)
        assert read_dataset(dataset_directory)["train_x"][0].max() == 4
    with pytest.raises(BackflowError, match="10-bit data"):
        read_dataset(dataset_directory)


def test_hidden_files_and_other_suffixes_are_ignored(read_dataset, dataset_directory):
    save_image(dataset_directory / "train/a/1.png")
    save_image(dataset_directory / "train/.ipynb_checkpoints/1.png")
    for name in ("train/a/._1.png", "train/a/Thumbs.db", "train/a/notes.pdf", "train/labels.csv", ".DS_Store"):
        (dataset_directory / name).write_text("not an image")
    assert read_dataset(dataset_directory)["train_y"].tolist() == [0, 1]


@pytest.mark.parametrize(("name", "length"), [("empty.jpg", 0), ("truncated.png", 70), ("phone.HEIC", 4)])
def test_unreadable_image_is_reported(read_dataset, dataset_directory, name, length):
    (dataset_directory / "train/a" / name).write_bytes((dataset_directory / "val/a/1.png").read_bytes()[:length])
    with pytest.raises(BackflowError, match=f"train/a/{name} is not a readable image"):
        read_dataset(dataset_directory)


def test_classes_are_matched_across_splits_by_name(read_dataset, tmp_path):
    for name in (
        "Train/ant",
        "Train/chèvre",
        "Train/猫/nested",
        "test/猫",
        unicodedata.normalize("NFD", "test/chèvre"),
    ):
        save_image(tmp_path / "images" / name / "1.png")
    arrays = read_dataset(tmp_path / "images")
    assert (arrays["train_y"].tolist(), arrays["test_y"].tolist()) == ([0, 1, 2], [1, 2])


def test_val_split_is_preferred_to_unlabelled_test_split(read_dataset, dataset_directory):
    save_image(dataset_directory / "train/a/1.png")
    save_image(dataset_directory / "test/1.png")
    assert read_dataset(dataset_directory)["test_y"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (["train/c/1.png"], r"classes that the training split lacks: \['a'\]"),
        (["train/a/1.png", "train/unlabelled.png"], "unlabelled.png is not in a class directory"),
    ],
)
def test_invalid_class_layout_is_rejected(read_dataset, dataset_directory, images, message):
    for name in images:
        save_image(dataset_directory / name)
    with pytest.raises(BackflowError, match=message):
        read_dataset(dataset_directory)


def test_changed_directory_is_decoded_again(read_dataset, dataset_directory):
    save_image(dataset_directory / "train/a/1.png")
    assert len(read_dataset(dataset_directory)["train_y"]) == 2
    save_image(dataset_directory / "train/a/2.png")
    assert len(read_dataset(dataset_directory)["train_y"]) == 3
