import numpy as np
import pytest

from backflow.store.dataset_cache import read_images
from backflow.vision.datasets import prepare_dataset


@pytest.fixture
def read_dataset(tmp_path):
    """Return a function that prepares a data set and returns the arrays that a job would read."""

    def read(path=None, name="custom", class_count=None, data_root=tmp_path / "root"):
        out = tmp_path / "out"
        return read_images(out, prepare_dataset(name, path, class_count, data_root, out, log=lambda text: None))

    return read


@pytest.fixture(scope="session")
def make_arrays():
    def make(class_count):
        """Return two training images and one held-out image per class, sorted by class."""
        pixels = np.random.default_rng(0).integers(0, 256, (3 * class_count, 32, 32, 3), np.uint8)
        labels = np.arange(class_count)
        return {
            "train_x": pixels[class_count:],
            "train_y": labels.repeat(2),
            "test_x": pixels[:class_count],
            "test_y": labels,
        }

    return make


@pytest.fixture
def expected_arrays(make_arrays):
    return make_arrays(3)
