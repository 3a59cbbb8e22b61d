"""Deciding from a loss's autograd graph whether it trains given tensors as class logits.

A classification loss does not change if a constant is added to one example's logits. Added terms may, so it suffices
that the loss contains one softmax of the logits. The tests use fixed cotangents where they can, because the real
gradient of a confident model is rounding error.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from backflow.engine.autograd_graph import list_graph_nodes

MAX_SHIFT_RATIO = 0.02  # of a gradient's sum over the classes to its norm; about 1 for a regression loss

# Patterns of autograd node names.
SOFTMAX_NODES = re.compile("SoftmaxBackward|LogsumexpBackward")
LOGISTIC_NODES = re.compile("BinaryCrossEntropy|Sigmoid|Softplus|SoftMargin")
FUSED_NODES = re.compile("CrossEntropy")
CLASS_SELECTING_NODES = re.compile("CrossEntropy|MultiMargin|Gather|Index|Exp")


def get_shape(edge: GradientEdge) -> tuple[int, ...]:
    return tuple(edge.node._input_metadata[edge.output_nr].shape)


def backpropagate(outputs: Any, cotangents: Any, sources: Sequence[GradientEdge]) -> list[Tensor]:
    """Return the gradients of those `sources` that `outputs` depend on, and keep the graph."""
    gradients = torch.autograd.grad(outputs, sources, cotangents, retain_graph=True, allow_unused=True)
    return [gradient.detach().float() for gradient in gradients if gradient is not None]


def make_zero_sum_cotangent(edge: GradientEdge, axis: int) -> Tensor:
    """Return pseudo-random integers, which are exact in every dtype, whose sum along `axis` is 0."""
    metadata = edge.node._input_metadata[edge.output_nr]
    values = torch.empty(get_shape(edge), dtype=metadata.dtype).random_(64, generator=torch.Generator().manual_seed(0))
    return (values - values.roll(1, axis)).to(metadata.device)


def is_shift_invariant(gradient: Tensor, axis: int) -> bool:
    """Return whether `gradient` is not 0, and sums to 0 along `axis`."""
    return gradient.ndim >= -axis and bool(gradient.sum(axis).norm() < MAX_SHIFT_RATIO * gradient.norm())


class LossGraph:
    """The part of a loss's graph that depends on `sources`, or all of it if there are none."""

    def __init__(self, roots: Sequence[Tensor], cotangents: Any, sources: Sequence[GradientEdge]) -> None:
        self.roots, self.cotangents, self.nodes = roots, cotangents, list_graph_nodes(x.grad_fn for x in roots)
        reachable = set(self.nodes)
        self.sources = [edge for edge in sources if edge.node in reachable]
        if self.sources:
            dependent = {edge.node for edge in self.sources}
            downstream = []
            for node in self.nodes:
                if any(parent in dependent for parent, _ in node.next_functions):
                    dependent.add(node)
                    downstream.append(node)
            self.nodes = downstream

    def trains_logits(self, axis: int) -> bool | None:
        """For sources that are the logits, with classes on the negative `axis`. None if the gradient cannot tell."""
        gradients = [x for x in backpropagate(self.roots, self.cotangents, self.sources) if x.ndim >= -axis]
        trained_counts = [int(x.movedim(axis, 0).reshape(x.shape[axis], -1).any(1).sum()) for x in gradients]
        for edge, softmax_axis in self._list_softmax_inputs():
            if get_shape(edge)[softmax_axis] < max(trained_counts, default=0):  # other outputs are trained too
                continue
            parts = backpropagate([edge], [make_zero_sum_cotangent(edge, softmax_axis)], self.sources)
            if any(is_shift_invariant(part, axis) for part in parts) and self._is_per_example(edge, softmax_axis, axis):
                return True
        if not all(x.isfinite().all() for x in gradients) or not any(x.any() for x in gradients):
            return None
        # A margin loss, a fused kernel, or a gradient that the user computed.
        selects_class = not self.nodes or self._has_node(CLASS_SELECTING_NODES)
        has_softmax = any(self._list_softmax_inputs())
        return selects_class and not has_softmax and all(is_shift_invariant(x, axis) for x in gradients if x.any())

    def has_softmax_over(self, class_count: int) -> bool:
        """For logits that the loss computes itself from the sources. Two classes may share one logistic output."""
        if self._has_node(FUSED_NODES) and not self._has_node(LOGISTIC_NODES):
            return True
        return (class_count == 2 and self._has_node(LOGISTIC_NODES)) or any(
            get_shape(edge)[axis] == class_count and self._is_per_example(edge, axis, -1)
            for edge, axis in self._list_softmax_inputs()
        )

    def _has_node(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(node.name()) for node in self.nodes)

    def _list_softmax_inputs(self) -> Iterator[tuple[GradientEdge, int]]:
        """Yield the input and the axis of each softmax, logsumexp and sum of exponentials."""
        for node in reversed(self.nodes):
            parent = node.next_functions[0][0] if node.next_functions else None
            is_exponential_sum = node.name() == "SumBackward1" and parent and parent.name() == "ExpBackward0"
            if not (is_exponential_sum or SOFTMAX_NODES.search(node.name())) or not hasattr(node, "_saved_dim"):
                continue
            edge = GradientEdge(*(parent if parent and is_exponential_sum else node).next_functions[0])
            axes = node._saved_dim if isinstance(node._saved_dim, tuple) else (node._saved_dim,)
            if len(axes) == 1 and get_shape(edge):
                yield edge, axes[0] - 2**64 if axes[0] >= 2**63 else axes[0]  # a negative axis is stored unsigned

    def _is_per_example(self, edge: GradientEdge, softmax_axis: int, class_axis: int) -> bool:
        """Return False if one softmax depends on most examples, as in a contrastive loss on embeddings."""
        if not self.sources:
            return True
        values = make_zero_sum_cotangent(edge, softmax_axis)
        cotangent, first_row = torch.zeros_like(values), (0,) * (values.ndim - 1)
        cotangent.movedim(softmax_axis, -1)[first_row] = values.movedim(softmax_axis, -1)[first_row]
        parts = (x for x in backpropagate([edge], [cotangent], self.sources) if x.ndim >= -class_axis)
        supports = [part.ne(0).any(class_axis) for part in parts]
        return not any(support.ndim and len(support) > 2 and support.float().mean() > 0.5 for support in supports)
