"""Base checkpoints in `<out>/checkpoints`, and the partial state of a base training in progress."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock

from backflow.store.arrays import read_arrays, read_metadata, write_arrays
from backflow.store.filesystem import get_lock

CheckpointData = tuple[dict[str, np.ndarray], dict[str, Any]]


@dataclass(frozen=True)
class Checkpoint:
    out: Path
    id: str

    @property
    def path(self) -> Path:
        return self.out / "checkpoints" / f"{self.id}.safetensors"

    @property
    def _partial_path(self) -> Path:
        return self.path.with_name(f".partial-{self.path.name}")

    def get_lock(self) -> BaseFileLock:
        """Return the lock that the process training this checkpoint holds."""
        return get_lock(self.out, f"checkpoint-{self.id}")

    def read(self) -> CheckpointData:
        return read_arrays(self.path), read_metadata(self.path)

    def write(self, arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> None:
        write_arrays(self.path, arrays, metadata)
        self.discard_partial()

    def read_partial(self) -> CheckpointData | None:
        path = self._partial_path
        return (read_arrays(path), read_metadata(path)) if path.exists() else None

    def write_partial(self, arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> None:
        write_arrays(self._partial_path, arrays, metadata)

    def discard_partial(self) -> None:
        self._partial_path.unlink(missing_ok=True)
