"""Validating class names from a user's file, so that missing labels do not form a class."""

import numpy as np

from backflow.logs import get_logger

logger = get_logger(__name__)

MISSING_LABELS = ("", "nan", "<na>")  # an empty cell, and what `astype(str)` gives for NaN and pandas.NA
SUSPICIOUS_LABELS = ("none", "null", "na", "n/a", "?")  # these can also be the name of a real class


def check_class_names(names: np.ndarray) -> None:
    """Raise `ValueError` if a vector of `str` has a missing label, or two names that differ only in padding."""
    name_by_stripped: dict[str, str] = {}
    unique_names, first_rows = np.unique(names, return_index=True)
    for name, row in zip(unique_names.tolist(), first_rows, strict=True):
        stripped = name.strip()
        if stripped.lower() in MISSING_LABELS:
            raise ValueError(f"row {row} has the empty or missing label {name!r}. Label or remove such rows")
        if (other := name_by_stripped.setdefault(stripped, name)) != name:
            raise ValueError(f"the labels {other!r} and {name!r} differ only in whitespace. Use one spelling")
        if stripped.lower() in SUSPICIOUS_LABELS:
            logger.warning("The label %r is read as a class. If it marks missing labels, remove those rows.", name)
