"""A tangent kernel K = J·J_bᵀ, stored as the factors of its Jacobians.

J is the outputs' Jacobian in the parameters, and J_b the one that the learning rule backpropagates: J itself for
backpropagation. Shapes: N examples, C outputs, and T uses of a layer for each example (tokens, or repeated calls).
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from backflow.engine.cpu.matmul import linear
from backflow.errors import BackflowError

BLOCK_COUNT = 3


@dataclass(frozen=True)
class Factors:
    """One weight matrix's term of the kernel. Its Jacobian is J[i, c] = Σ_t forward[i, t, c] ⊗ inputs[i, t].

    A bias is a weight on a constant input of 1. Any other parameter has that input too, and its Jacobian as `forward`.
    """

    inputs: Tensor  # N × T × fan-in
    forward: Tensor  # N × T × C × fan-out: each output's gradient at the layer's output
    backward: Tensor  # the same gradient, as the learning rule backpropagates it

    def vjp(self, vector: Tensor) -> Tensor:
        """J_bᵀ·vector, from N × C to fan-out × fan-in."""
        return sum_weighted(self.backward, vector).flatten(0, 1).T @ self.inputs.flatten(0, 1)

    def jvp(self, tangent: Tensor) -> Tensor:
        """J·tangent, from fan-out × fan-in to N × C."""
        return ((self.inputs @ tangent.T)[:, :, None] * self.forward).sum((1, 3))

    def add_to(self, block: Tensor, rows: slice, columns: slice) -> None:
        """Add the inputs' Gram matrix times the gradients' to `block`, which is rows × C × (columns·C)."""
        for left, right in itertools.product(range(self.inputs.shape[1]), repeat=2):
            inputs = linear(self.inputs[rows, left], self.inputs[columns, right])
            gradients = linear(self.forward[rows, left].flatten(0, 1), self.backward[columns, right].flatten(0, 1))
            # Repeated and not broadcast, so that the product is vectorised over whole rows.
            block.addcmul_(gradients.view(block.shape), inputs.repeat_interleave(block.shape[1], 1)[:, None])


@dataclass(frozen=True)
class Kernel:
    """`kernel @ residual` takes time and memory linear in N. Only `to_dense` forms the matrix."""

    layers: Sequence[Factors]

    def vjp(self, vector: Tensor) -> list[Tensor]:
        return [layer.vjp(vector) for layer in self.layers]

    def jvp(self, tangents: Sequence[Tensor]) -> Tensor:
        return torch.stack([layer.jvp(tangent) for layer, tangent in zip(self.layers, tangents, strict=True)]).sum(0)

    def __matmul__(self, vector: Tensor) -> Tensor:
        """K·vector, in the shape of `vector`: N × C, or flat."""
        example_count, _, output_count, _ = self.layers[0].forward.shape
        if vector.shape not in (shapes := [(example_count, output_count), (example_count * output_count,)]):
            raise BackflowError(f"vector: expected a shape in {shapes}, got {tuple(vector.shape)}.")
        return self.jvp(self.vjp(vector.reshape(example_count, output_count))).view(vector.shape)

    def to_dense(self, max_examples: int | None = None) -> Tensor:
        """Return the matrix, or its rows for the first `max_examples`. Row i·C + c is output c of example i."""
        forward = self.layers[0].forward
        example_count, _, output_count, _ = forward.shape
        row_examples = min(max_examples or example_count, example_count)
        symmetric = row_examples == example_count and all(layer.forward is layer.backward for layer in self.layers)
        matrix = forward.new_zeros(row_examples * output_count, example_count * output_count)
        # Row blocks keep the temporaries small, and skip most of a symmetric kernel's lower triangle.
        bounds = sorted({row_examples * index // BLOCK_COUNT for index in range(BLOCK_COUNT + 1)})
        for start, end in itertools.pairwise(bounds):
            first_column = start if symmetric else 0
            rows = slice(start * output_count, end * output_count)
            block = matrix[rows, first_column * output_count :].unflatten(0, (-1, output_count))
            for layer in self.layers:
                layer.add_to(block, slice(start, end), slice(first_column, None))
            if symmetric:
                matrix[rows.stop :, rows] = matrix[rows, rows.stop :].T
        return matrix


def sum_weighted(gradients: Tensor, weights: Tensor) -> Tensor:
    """Σ_c weights[i, c]·gradients[i, t, c]."""
    return (weights[:, None, :, None] * gradients).sum(2)
