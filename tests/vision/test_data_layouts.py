"""Data set layouts and locations, parquet variants, and downloads, which are mocked."""

import io
import json
import pickle
import socket
import tarfile
from http.client import IncompleteRead
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torchvision
from PIL import Image
from sklearn.datasets import load_digits

from backflow import BackflowError
from backflow.vision.decoding import decode_images

REAL_DATA = Path(__file__).parents[3] / "shared" / "data"
CLASS_COUNTS = {"cifar100": 100, "cifar10": 10, "imagenette": 10, "digits": 10, "custom": 3}


@pytest.fixture(autouse=True)
def mock_download(monkeypatch):
    """`mock_download(function)` replaces torchvision's only network call with `function(directory)`."""

    def replace(function):
        for module in (torchvision.datasets.cifar, torchvision.datasets.imagenette):
            monkeypatch.setattr(module, "download_and_extract_archive", lambda url, root, **_: function(Path(root)))

    replace(lambda directory: pytest.fail("nothing should be downloaded"))
    return replace


def encode_png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def write_rows(path, images, labels, names=None, columns=("image", "label")):
    table = pa.table([[{"bytes": encode_png(image), "path": None} for image in images], labels], names=columns)
    if names:
        features = {columns[1]: {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_parquet(directory, arrays, train=("train.parquet",), test="test.parquet", **options):
    for name, rows in zip(train, np.array_split(np.arange(len(arrays["train_y"])), len(train)), strict=True):
        write_rows(directory / name, arrays["train_x"][rows], arrays["train_y"][rows], **options)
    write_rows(directory / test, arrays["test_x"], arrays["test_y"], **options)


def write_class_directories(directory, arrays):
    for split, name in (("train", "train"), ("test", "val")):
        for row, (image, label) in enumerate(zip(arrays[f"{split}_x"], arrays[f"{split}_y"], strict=True)):
            (directory / name / f"n{label:08}").mkdir(parents=True, exist_ok=True)
            (directory / name / f"n{label:08}" / f"{row:03}.png").write_bytes(encode_png(image))


def write_npz(directory, arrays):
    directory.mkdir(parents=True)
    np.savez(directory / "data.npz", **arrays)


def write_torchvision(root, name, arrays):
    if name == "imagenette":
        return write_class_directories(root / "imagenette2", arrays)
    directory, label, train, test = {
        "cifar10": ("cifar-10-batches-py", "labels", [f"data_batch_{n}" for n in range(1, 6)], "test_batch"),
        "cifar100": ("cifar-100-python", "fine_labels", ["train"], "test"),
    }[name]
    (root / directory).mkdir(parents=True)
    for split, files in (("train", train), ("test", [test])):
        planes = arrays[f"{split}_x"].transpose(0, 3, 1, 2).reshape(-1, 3072)
        for file, rows in zip(files, np.array_split(np.arange(len(planes)), len(files)), strict=True):
            batch = {"data": planes[rows], label: arrays[f"{split}_y"][rows].tolist()}
            (root / directory / file).write_bytes(pickle.dumps(batch, protocol=2))
    return None


@pytest.mark.parametrize("write", [write_class_directories, write_parquet, write_npz])
@pytest.mark.parametrize("name", CLASS_COUNTS)
def test_dataset_is_read_from_every_layout_and_location(read_dataset, make_arrays, tmp_path, name, write):
    arrays = make_arrays(CLASS_COUNTS[name])
    write(tmp_path / "copies" / name, arrays)
    np.testing.assert_equal(read_dataset(tmp_path / "copies" / name, name, CLASS_COUNTS[name]), arrays)
    np.testing.assert_equal(read_dataset(None, name, CLASS_COUNTS[name], data_root=tmp_path / "copies"), arrays)


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "imagenette"])
def test_torchvision_root_is_read(read_dataset, make_arrays, tmp_path, name):
    arrays, root = make_arrays(CLASS_COUNTS[name]), tmp_path / "copies" / name
    write_torchvision(root, name, arrays)
    np.testing.assert_equal(read_dataset(root, name), arrays)
    np.testing.assert_equal(read_dataset(next(root.iterdir()), name), arrays)
    for data_root in (root, root.parent):
        np.testing.assert_equal(read_dataset(None, name, data_root=data_root), arrays)


def test_cifar_batch_executes_no_code(read_dataset, make_arrays, tmp_path, unpickle_sentinel):
    write_torchvision(tmp_path, "cifar10", make_arrays(10))
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps({"data": unpickle_sentinel}))
    with pytest.raises(BackflowError, match=r"test_batch is not a CIFAR batch \(forbidden global posix.mkdir"):
        read_dataset(tmp_path, "cifar10")
    assert not unpickle_sentinel.was_unpickled


def test_digits_need_no_files(read_dataset):
    arrays, digits = read_dataset(name="digits", class_count=10), load_digits()
    assert (arrays["train_x"].shape, arrays["test_x"].shape) == ((1297, 32, 32, 3), (500, 32, 32, 3))
    pixels, labels = (np.concatenate([arrays[f"train_{part}"], arrays[f"test_{part}"]]) for part in "xy")
    for digit in range(10):
        mean_intensity = digits.images[digits.target == digit].mean() / 16
        assert pixels[labels == digit].mean() / 255 == pytest.approx(mean_intensity, abs=0.003)


@pytest.mark.parametrize(
    "layout",
    [
        {
            "train": [
                f"data/train-0000{n}-of-00002-{hexadecimal * 8}.parquet" for n, hexadecimal in enumerate(["9f", "c0"])
            ]
        },
        {"train": ["train/0000.parquet", "train/0001.parquet"], "test": "validation/0000.parquet"},
        {"train": ["train.parquet/part-00000.parquet"], "test": "test.parquet/part-00000.parquet"},
        {"train": ["pets_Train.PARQUET"], "test": "pets-val.parquet"},
        {"train": ["320px/train/0000.parquet", "320px/train/0001.parquet"], "test": "320px/validation/0000.parquet"},
        {"train": ["320px/data/train-00000-of-00001.parquet"], "test": "320px/data/test-00000-of-00001.parquet"},
        {"train": ["train-1-of-2.parquet", "train-2-of-2.parquet"]},
        {"train": ["train_0.parquet", "train_1.parquet"]},
        {"train": ["train/part.0.parquet", "train/part.1.parquet"]},
        {"train": [f"train/part-0000{n}-0a1b2c3d-0123-4567-89ab-0123456789ab-c000.snappy.parquet" for n in (0, 1)]},
        {"train": ["cifar10_train_v2_0000.parquet", "cifar10_train_v2_0001.parquet"]},
        {"train": ["train_2024.parquet"], "test": "test_v2.parquet"},
        {"columns": ("img", "fine_label")},
        {"columns": ("Image", "Label")},
        {"names": ["tench", "church", "parachute"]},  # numbered as in the file, and not by name
        {"names": ["crane", "crane", "tench"]},  # ImageNet has two classes with this name
    ],
)
def test_parquet_variants_give_same_data(read_dataset, expected_arrays, tmp_path, layout):
    write_parquet(tmp_path / "hub", expected_arrays, **layout)
    np.testing.assert_equal(read_dataset(tmp_path / "hub"), expected_arrays)


@pytest.mark.parametrize("directory", ["test", "train"])
def test_root_directory_name_does_not_select_split(read_dataset, expected_arrays, tmp_path, directory):
    write_parquet(tmp_path / directory, expected_arrays)
    np.testing.assert_equal(read_dataset(tmp_path / directory), expected_arrays)


@pytest.mark.parametrize("labels", [pd.Categorical, lambda y: y * 1.0, lambda y: np.array(["a", "b", "c"])[y]])
def test_parquet_from_pandas_gives_same_data(read_dataset, expected_arrays, tmp_path, labels):
    for split in ("train", "test"):
        columns = {
            "label": labels(expected_arrays[f"{split}_y"]),
            "id": 7,
            "image": list(map(encode_png, expected_arrays[f"{split}_x"])),
        }
        pd.DataFrame(columns).to_parquet(tmp_path / f"{split}.parquet", row_group_size=2)
    np.testing.assert_equal(read_dataset(tmp_path), expected_arrays)


def test_parquet_classes_are_matched_by_name(read_dataset, expected_arrays, tmp_path):
    write_parquet(tmp_path, expected_arrays, names=["c", "a", "b"])
    write_rows(tmp_path / "test.parquet", expected_arrays["test_x"], [2, 0, 1], names=["a", "b", "c"])
    np.testing.assert_equal(read_dataset(tmp_path), expected_arrays)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"label": [-1, -1, -1]}, "the label -1"),
        ({"label": [0, None, 2]}, "expected one number, name or one-hot row per image"),
        ({"label": ["a", None, "c"]}, "row 1 has no label"),
        ({"label": ["a", "", "c"]}, "row 1 has the empty or missing label ''"),
        ({"label": ["0", "1", "2"]}, "one has names as labels and the other has numbers"),
        ({"label": [[0, 1], [1], [2]]}, "cannot be read as image parquet"),
        (
            {"image": [{"bytes": None, "path": "a.png"}] * 3},
            "expected the bytes of an image file in row 0, found NoneType",
        ),
        ({"image": [b"text"] * 3}, "Row 0 of .*test.parquet is not a readable image"),
        ({"label": None, "class": [0, 1, 2]}, "expected a column label or fine_label or labels, found image, class"),
    ],
)
def test_invalid_parquet_is_rejected(read_dataset, expected_arrays, tmp_path, table, message):
    write_parquet(tmp_path, expected_arrays)
    columns = {"image": list(map(encode_png, expected_arrays["test_x"])), "label": expected_arrays["test_y"]} | table
    pq.write_table(
        pa.table({name: column for name, column in columns.items() if column is not None}), tmp_path / "test.parquet"
    )
    with pytest.raises(BackflowError, match=message):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (["train-00000-of-00003.parquet", "train-00002-of-00003.parquet"], "one of 3 parts, but its directory has 2"),
        (["train.parquet", "train (1).parquet"], "not parts of one split"),
        (["train.parquet", "train_small.parquet"], "not parts of one split"),
        (["160px/train.parquet", "320px/train.parquet"], "not parts of one split"),
        *[
            ([template.format(number) + ".parquet" for number in (0, 1)], "not parts of one split")
            for template in ("train_v{}", "train_fold_{}", "train_3{}px", "train ({})", "train_v{0}-0000{0}-of-00002")
        ],
        (["train.parquet", "train/0000.parquet"], "not parts of one split"),
        (["train-00000-of-00002.parquet", "train-00001-of-00003.parquet"], "not parts of one split"),
        ([f"train-00000-of-00002-{digit * 16}.parquet" for digit in "ab"], "not parts of one split"),
        (["train_2023.parquet", "train_2024.parquet"], "part 0 of its split is missing"),
        (["train/0000.parquet", "train/0002.parquet"], "part 1 of its split is missing"),
        (["train/0001.parquet"], "part 0 of its split is missing"),
        (["train/part-1.parquet", "train/part-2.parquet"], "part 0 of its split is missing"),
        (["train-00000-of-00002.parquet", "train-00002-of-00002.parquet"], "part 1 of its split is missing"),
        (["train_test.parquet"], "matches both the training and the held-out split"),
    ],
)
def test_incomplete_or_ambiguous_parquet_split_is_rejected(read_dataset, expected_arrays, tmp_path, train, message):
    write_parquet(tmp_path, expected_arrays, train)
    with pytest.raises(BackflowError, match=message):
        read_dataset(tmp_path)


def test_several_hub_subsets_are_named(read_dataset, expected_arrays, tmp_path):
    for subset in ("160px", "320px", "full_size"):
        write_parquet(tmp_path / "hub" / subset, expected_arrays, ["train/0000.parquet"], "validation/0000.parquet")
    with pytest.raises(BackflowError, match=r"in 160px, 320px, full_size\. Select one, as in dataset\.path=.*160px"):
        read_dataset(tmp_path / "hub")
    np.testing.assert_equal(read_dataset(tmp_path / "hub/320px"), expected_arrays)


@pytest.mark.parametrize("link", ["train/0001.parquet", "validation", "val.parquet"])
def test_dangling_parquet_symlink_is_rejected(read_dataset, expected_arrays, tmp_path, link):
    write_parquet(tmp_path, expected_arrays, ["train/0000.parquet"])
    (tmp_path / link).symlink_to("absent")
    with pytest.raises(BackflowError, match=f"{link} is a dangling symlink"):
        read_dataset(tmp_path)


def test_empty_parquet_class_name_is_rejected(read_dataset, expected_arrays, tmp_path):
    write_parquet(tmp_path, expected_arrays, names=["", "a", "b"])
    with pytest.raises(BackflowError, match="row 0 has the empty or missing label"):
        read_dataset(tmp_path)


def test_plain_png_in_memory_is_decoded_like_file(tmp_path):
    gradient = np.add.outer(np.arange(32) * 3, np.arange(96)).reshape(32, 32, 3).astype(np.uint8)  # uses PNG's filters
    exif = Image.Exif()
    exif[0x0112] = 3
    for options in ({}, {"optimize": True}, {"compress_level": 0}, {"transparency": (0, 1, 2)}, {"exif": exif}):
        Image.fromarray(gradient).save(path := tmp_path / "image.png", **options)
        actual, expected = decode_images({"bytes": path.read_bytes(), "file": path})[0]
        np.testing.assert_array_equal(actual, expected)
    data = encode_png(gradient)
    with pytest.raises(BackflowError, match="corrupt is not a readable image"):
        decode_images({"corrupt": data[:45] + bytes(20) + data[65:]})


@pytest.mark.parametrize(
    "error",
    [URLError("no route"), RuntimeError("File corrupted."), IncompleteRead(b""), tarfile.ReadError("truncated")],
)
@pytest.mark.parametrize("name", ["cifar100", "imagenette"])
def test_failed_download_suggests_dataset_path(read_dataset, mock_download, name, error):
    def raise_error(directory):
        raise error

    mock_download(raise_error)
    with pytest.raises(BackflowError, match=rf"dataset={name} is not in .* download failed .* dataset\.path=PATH"):
        read_dataset(name=name)


def test_unresponsive_server_times_out(read_dataset, mock_download, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        url = f"http://127.0.0.1:{server.getsockname()[1]}/data.tar.gz"
        mock_download(lambda directory: torchvision.datasets.utils.download_and_extract_archive(url, directory))
        monkeypatch.setattr("backflow.vision.datasets.DOWNLOAD_TIMEOUT_S", 0.2)
        with pytest.raises(BackflowError, match=r"download failed .*timed out"):
            read_dataset(name="cifar10")
    assert socket.getdefaulttimeout() is None


def test_interrupted_download_is_not_read_as_data(read_dataset, mock_download, make_arrays):
    arrays = make_arrays(10)

    def download_partially(directory):
        write_torchvision(directory, "imagenette", {key: array[:10] for key, array in arrays.items()})
        raise KeyboardInterrupt

    mock_download(download_partially)
    with pytest.raises(KeyboardInterrupt):
        read_dataset(name="imagenette")
    mock_download(lambda directory: write_torchvision(directory, "imagenette", arrays))
    with pytest.MonkeyPatch.context() as patch:  # torchvision accepts only the real class ids
        patch.setattr(torchvision.datasets.Imagenette, "_WNID_TO_CLASS", {f"n{n:08}": ("x",) for n in range(10)})
        patch.setattr(torchvision.datasets.imagenette, "make_dataset", lambda *_, **__: [])
        np.testing.assert_equal(read_dataset(name="imagenette"), arrays)
    mock_download(lambda directory: pytest.fail("the data set should not be downloaded again"))
    np.testing.assert_equal(read_dataset(name="imagenette"), arrays)


@pytest.mark.skipif(not REAL_DATA.is_dir(), reason="needs copies of the real data")
@pytest.mark.parametrize(
    ("directory", "sizes", "mean"),
    [
        ("imagenette_sample", (40, 20), None),
        pytest.param("imagenette", (9469, 2500), [0.4625, 0.4579, 0.4301], marks=pytest.mark.slow),
        pytest.param("cifar100", (50000, 3000), [0.5071, 0.4865, 0.4409], marks=pytest.mark.slow),
    ],
)
def test_real_data_are_read(read_dataset, directory, sizes, mean):
    name = directory.removesuffix("_sample")
    arrays = read_dataset(REAL_DATA / directory, name, CLASS_COUNTS[name])
    assert (len(arrays["train_x"]), len(arrays["test_x"])) == sizes
    if mean:
        np.testing.assert_allclose(arrays["train_x"].mean((0, 1, 2)) / 255, mean, atol=1e-4)
        assert arrays["train_y"].tolist() == pq.read_table(REAL_DATA / directory / "train.parquet")["label"].to_pylist()
