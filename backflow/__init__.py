"""Measure memory in neural-network training by the back-flow of distinguishability."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from backflow.errors import BackflowError as BackflowError
    from backflow.library.dataset_sampler import draw_from as draw_from
    from backflow.library.measurement import measure as measure
    from backflow.library.result import Result as Result
    from backflow.store.shards import load as load

# Imported on first use, so that `--help`, `status` and `aggregate` do not import torch.
_MODULE_BY_NAME = {
    "BackflowError": "backflow.errors",
    "Result": "backflow.library.result",
    "draw_from": "backflow.library.dataset_sampler",
    "load": "backflow.store.shards",
    "measure": "backflow.library.measurement",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'backflow' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_BY_NAME]
