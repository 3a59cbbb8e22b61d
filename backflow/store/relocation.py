"""The paths in the sweep record of an output directory that has been moved, copied or merged."""

import os
from pathlib import Path

from backflow.store.sweeps import Sweep


def get_original_out(sweep: Sweep) -> Path:
    return Path(sweep.jobs[0]["common"]["out"])


def relocate_path(path: str, sweep: Sweep, out: Path) -> str:
    """Return `path` if it exists, or else the path that has the same position relative to `out`, if that exists."""
    relocated = os.path.normpath(out / os.path.relpath(path, get_original_out(sweep)))
    return next(filter(os.path.exists, (path, relocated)), path)
