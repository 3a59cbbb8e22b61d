"""Distances between predictions (paper §3.6). Each maps two (examples, classes) tensors of probabilities, or for
`rmse` two (examples, values) tensors of raw outputs, to one value for each example."""

from collections.abc import Callable

import torch
from torch import Tensor

Divergence = Callable[[Tensor, Tensor], Tensor]


def tv(p: Tensor, q: Tensor) -> Tensor:
    """Total variation, ½‖p − q‖₁.

    >>> tv(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.25, 0.75]]))
    tensor([0.7500])
    """
    return (p - q).abs_().sum(-1) / 2


def js(p: Tensor, q: Tensor) -> Tensor:
    """Jensen–Shannon divergence in nats, ½KL(p‖m) + ½KL(q‖m) with m = ½(p + q); at most ln 2.

    >>> js(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]]))
    tensor([0.6931])
    """
    tiny = torch.finfo(p.dtype).tiny  # makes 0·log 0 = 0
    mixture = (p + q).div_(2).clamp_min_(tiny)
    kl_p, kl_q = ((r / mixture).masked_fill_(r < tiny, 1).log_().mul_(r).sum(-1) for r in (p, q))
    return ((kl_p + kl_q) / 2).clamp_min_(0)


def hellinger(p: Tensor, q: Tensor) -> Tensor:
    """½‖√p − √q‖₂: the paper's scaling, which is the usual Hellinger distance over √2.

    >>> hellinger(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]]))
    tensor([0.7071])
    """
    return torch.linalg.vector_norm(p.sqrt().sub_(q.sqrt()), dim=-1) / 2


def rmse(first: Tensor, second: Tensor) -> Tensor:
    """The root mean square of one example's differences. For a single output it is the absolute difference.

    >>> rmse(torch.tensor([[1.0, 7.0]]), torch.tensor([[0.0, 0.0]]))
    tensor([5.])
    """
    return (first - second).square_().mean(-1).sqrt_()


VALUE_DISTANCES: dict[str, Divergence] = {"rmse": rmse}
DIVERGENCES: dict[str, Divergence] = {"tv": tv, "js": js, "hellinger": hellinger}
