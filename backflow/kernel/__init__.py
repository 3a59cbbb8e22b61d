"""Tangent kernels of backpropagation and feedback alignment, and the loss gap that early kernels predict."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from backflow.kernel.tangent import tangent_kernel as tangent_kernel
    from backflow.kernel.tangent import tangent_operator as tangent_operator

__all__ = ["tangent_kernel", "tangent_operator"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help`, `status` and `aggregate` never wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'backflow.kernel' has no attribute {name!r}")
    return getattr(import_module("backflow.kernel.tangent"), name)
