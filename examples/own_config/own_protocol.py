"""A custom break and a custom metric."""

from typing import Any

from torch import Tensor


def scale_momentum(own: dict[str, Any], other: dict[str, Any], fresh: dict[str, Any], factor: float) -> dict[str, Any]:
    """Scale SGD's momentum. Each dict is the optimizer's state for one parameter."""
    return own | {"momentum_buffer": own["momentum_buffer"] * factor} if "momentum_buffer" in own else own


def compute_largest_gap(p: Tensor, q: Tensor) -> Tensor:
    """Return one distance per example, from two (examples, classes) tensors of probabilities."""
    return (p - q).abs().amax(-1)
