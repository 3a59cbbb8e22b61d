"""Reading image data sets from .npz files."""

import numpy as np
import pytest

from backflow import BackflowError


def identity(array):
    return array


@pytest.fixture
def write_npz(tmp_path, expected_arrays):
    def write(images=identity, labels=identity, **overrides):
        arrays = {key: (images if key.endswith("x") else labels)(array) for key, array in expected_arrays.items()}
        np.savez(
            tmp_path / "data.npz", **{key: array for key, array in (arrays | overrides).items() if array is not None}
        )
        return tmp_path / "data.npz"

    return write


IMAGE_VARIANTS = {
    "NCHW": lambda x: x.transpose(0, 3, 1, 2),
    "ToTensor": lambda x: (x.transpose(0, 3, 1, 2) / 255).astype(np.float32),
    "half precision": lambda x: (x / 255).astype(np.float16),
    "slightly outside the unit range": lambda x: x / 255 * 1.000002 - 1e-6,
    "floats to 255": lambda x: x.astype(float),
    "int64": lambda x: x.astype(np.int64),
    "bytes in uint16": lambda x: x.astype(np.uint16),
    "16 bits": lambda x: x.astype(np.uint16) * 257,
    "16 bits in int32": lambda x: x.astype(np.int32) * 257,
    "opaque RGBA": lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], -1),
    "Fortran order": np.asfortranarray,
}
LABEL_VARIANTS = {
    "column": lambda y: y[:, None],
    "one-hot": lambda y: np.eye(3)[y],
    "one-hot booleans": lambda y: np.eye(3, dtype=bool)[y],
    "floats": lambda y: y.astype(np.float32),
    "from 1": lambda y: (y + 1).astype(np.uint8),
    "names": lambda y: np.array(["ant", "bee", "chèvre"])[y],
    "bytes": lambda y: np.array([b"ant", b"bee", "chèvre".encode()])[y],
}


@pytest.mark.parametrize("variant", [*IMAGE_VARIANTS, *LABEL_VARIANTS])
def test_array_variants_give_same_data(read_dataset, write_npz, expected_arrays, variant):
    np.testing.assert_equal(
        read_dataset(write_npz(IMAGE_VARIANTS.get(variant, identity), LABEL_VARIANTS.get(variant, identity))),
        expected_arrays,
    )


@pytest.mark.parametrize(
    "to_grey",
    [
        lambda x: x[..., 0],
        lambda x: x[..., :1],
        lambda x: x[:, None, :, :, 0],
        lambda x: np.stack([x[..., 0], np.full_like(x[..., 0], 255)], -1),
    ],
)
def test_greyscale_fills_all_three_channels(read_dataset, write_npz, expected_arrays, to_grey):
    np.testing.assert_array_equal(
        read_dataset(write_npz(to_grey))["train_x"], expected_arrays["train_x"][..., [0, 0, 0]]
    )


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("X_train", "y_train", "X_val", "y_val"),
        ("train_images", "train_labels", "test_images", "test_labels"),
    ],
)
def test_keras_and_medmnist_array_names_are_accepted(read_dataset, tmp_path, expected_arrays, keys):
    np.savez_compressed(tmp_path / "data.npz", **dict(zip(keys, expected_arrays.values(), strict=True)))
    np.testing.assert_equal(read_dataset(tmp_path / "data.npz"), expected_arrays)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": lambda x: x / 127.5 - 1}, "range from -1 to 1; expected 0–255 or 0–1, not normalised"),
        ({"images": lambda x: x / 100}, "range from 0 to 2.55"),
        ({"images": lambda x: x.astype(np.uint16) * 4}, "range from 0 to 1020"),
        ({"images": lambda x: x * np.nan}, "range from nan"),
        ({"images": lambda x: x.reshape(len(x), -1)}, r"not \(6, 3072\)"),
        ({"images": lambda x: x.astype(str)}, "expected non-empty numeric image arrays"),
        ({"test_x": np.full((3, 32, 32, 3), 0.5)}, "splits differ in scale"),
        ({"labels": lambda y: y[1:]}, "one label per image"),
        ({"labels": lambda y: y / 2}, "the label 0.5"),
        ({"labels": lambda y: y - 1}, "the label -1"),
        ({"labels": lambda y: np.where(y, y, np.nan)}, "the label nan"),
        ({"labels": lambda y: 1 - np.eye(3)[y]}, "expected one number, name or one-hot row per image"),
        ({"labels": lambda y: y * 0}, "one class, 0"),
        ({"images": lambda x: x[..., :2]}, "have 2 channels, and the last is not an opaque alpha channel"),
        ({"images": lambda x: x[..., [0, 1, 2, 0]]}, "have 4 channels"),
        ({"images": lambda x: np.pad(x, [(0, 0)] * 3 + [(0, 1)]).transpose(0, 3, 1, 2) / 255}, "have 4 channels"),
        ({"images": lambda x: x[..., [0, 1, 2, 0, 1]]}, r"not \(6, 32, 32, 5\); C is the channels"),
        ({"images": lambda x: np.where(x == 255, 65535, x.astype(np.uint16) * 16)}, "hold 12-bit data"),
        *[
            ({"labels": lambda y, label=label: np.array(["a", label, "c"])[y]}, "row 2 has the empty or missing label")
            for label in ("", " ", b"", np.nan, "<NA>")
        ],
        ({"labels": lambda y: np.array(["a", "a ", "c"])[y]}, "'a' and 'a ' differ only in whitespace"),
        ({"y_train": np.arange(6) % 3}, "train_y and y_train are names for the same array"),
        ({"test_y": None}, "expected the arrays val_x .* test_x and test_y; found train_x, train_y, test_x"),
    ],
)
def test_invalid_arrays_are_rejected(read_dataset, write_npz, overrides, message):
    with pytest.raises(BackflowError, match=message):
        read_dataset(write_npz(**overrides))


def test_class_named_none_is_read_with_warning(read_dataset, write_npz, expected_arrays, caplog):
    path = write_npz(labels=lambda y: np.array(["Crack", "None", "Rust"])[y])
    np.testing.assert_equal(read_dataset(path), expected_arrays)
    assert "The label 'None' is read as a class" in caplog.text


def test_truncated_file_is_reported(read_dataset, write_npz):
    path = write_npz()
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(BackflowError, match=r"data\.npz cannot be used: it is truncated"):
        read_dataset(path)


def test_pickled_objects_are_not_loaded(read_dataset, write_npz, unpickle_sentinel):
    with pytest.raises(BackflowError, match="holds Python objects"):
        read_dataset(write_npz(train_y=np.array([unpickle_sentinel] * 6)))
    assert not unpickle_sentinel.was_unpickled
