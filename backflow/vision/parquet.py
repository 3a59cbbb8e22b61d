"""Reading the splits of an image data set in the Hugging Face Hub's parquet layout."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from backflow.errors import BackflowError
from backflow.logs import get_logger
from backflow.store.labels import check_class_names
from backflow.vision.decoding import IMAGE_SIZE, decode_images
from backflow.vision.splits import Split, concat_splits, to_classes, to_nfc

logger = get_logger(__name__)

BATCH_SIZE = 1024


def read_splits(train: Sequence[Path], test: Sequence[Path]) -> tuple[Split, Split]:
    """Read both splits. Labels use the training split's class indices, which a user's checkpoint was trained on."""
    parts = {path: _read_file(path) for path in (*train, *test)}
    train_names = parts[train[0]][1]

    def remap_labels(path: Path) -> Split:
        split, names = parts[path]
        if split.classes.dtype.kind != parts[train[0]][0].classes.dtype.kind:
            raise BackflowError(f"Of {train[0]} and {path}, one has names as labels and the other has numbers.")
        if not names or not train_names or names == train_names:
            return split
        if unknown := sorted({names[label] for label in split.classes} - set(train_names)):
            raise BackflowError(f"{path} has classes that {train[0]} lacks: {unknown[:10]}.")
        return replace(split, classes=np.array([train_names.index(names[label]) for label in split.classes]))

    for files in (train, test):
        row_count = sum(len(parts[path][0].classes) for path in files)
        logger.info("Read %d rows from %s", row_count, " to ".join(dict.fromkeys(map(str, (files[0], files[-1])))))
    return concat_splits(*map(remap_labels, train)), concat_splits(*map(remap_labels, test))


def _read_file(path: Path) -> tuple[Split, list[str]]:
    """Return the rows, and the class names if the file's metadata has them."""
    try:
        with path.open("rb") as stream:
            file = pq.ParquetFile(stream)
            schema = file.schema_arrow
            image, label = _find_column(schema, "image", "img"), _find_column(schema, "label", "fine_label", "labels")
            if not file.metadata.num_rows:
                raise ValueError("it has no rows")
            labels = file.read([label])[0].to_pylist()
            if None in labels:
                raise ValueError(
                    f"expected one number, name or one-hot row per image, but row {labels.index(None)} has no label"
                )
            classes = to_classes(np.array(labels))
            pixels, ranges = np.empty((len(classes), IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8), []
            row = 0
            for batch in file.iter_batches(BATCH_SIZE, columns=[image]):
                pixels[row : row + len(batch)], batch_ranges = decode_images(_get_image_files(path, batch[0], row))
                ranges += batch_ranges
                row += len(batch)
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        names = [to_nfc(name) for name in features.get(label, {}).get("names", [])] if classes.dtype.kind == "i" else []
        if names and classes.max() >= len(names):
            raise ValueError(f"expected labels below {len(names)}, the number of class names; found {classes.max()}")
        if names:
            check_class_names(np.array(names)[classes])
    except BackflowError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BackflowError(f"{path} cannot be read as image parquet: {error}") from error
    return Split(pixels, classes, ranges), names


def _find_column(schema: pa.Schema, *names: str) -> str:
    columns = {column.lower(): column for column in schema.names}
    for name in names:
        if name in columns:
            return columns[name]
    raise ValueError(f"expected a column {' or '.join(names)}, found {', '.join(schema.names)}")


def _get_image_files(path: Path, images: pa.Array, first_row: int) -> dict[str, bytes]:
    files = {}
    for row, cell in enumerate(images.to_pylist(), first_row):
        if not isinstance(data := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
            raise ValueError(f"expected the bytes of an image file in row {row}, found {type(data).__name__}")
        files[f"Row {row} of {path}"] = data
    return files
