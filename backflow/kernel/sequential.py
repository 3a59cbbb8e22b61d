"""The kernel of a sequence of linear layers and pointwise activations, computed without tracing."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from backflow.engine.cpu.matmul import linear
from backflow.errors import BackflowError
from backflow.kernel.factors import Factors, Kernel

POINTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Tanh, nn.Sigmoid)


def build_mlp_kernel(
    inputs: Sequence[Tensor], slopes: Sequence[Tensor], weights: Sequence[Tensor], feedback: Sequence[Tensor] | None
) -> Kernel:
    """`slopes` holds the activations' derivatives, and `feedback` a matrix for each layer except the first."""

    def compute_gradients(matrices: Sequence[Tensor]) -> list[Tensor]:
        identity = torch.eye(len(weights[-1]), dtype=inputs[0].dtype, device=inputs[0].device)
        gradients = [identity.repeat(len(inputs[0]), 1, 1, 1)]
        for matrix, slope in zip(reversed(matrices), reversed(slopes), strict=True):
            gradient = matrix if len(gradients) == 1 else linear(gradients[0], matrix.T)
            gradients.insert(0, gradient * slope[:, None, None])
        return gradients

    forward = compute_gradients(weights[1:])
    backward = forward if feedback is None else compute_gradients(feedback)
    return Kernel([Factors(rows[:, None], *pair) for rows, *pair in zip(inputs, forward, backward, strict=True)])


def is_plain_mlp(model: nn.Module, x: Tensor) -> TypeGuard[nn.Sequential]:
    """Return whether `model` alternates `nn.Linear` and `POINTWISE`, with no hook or frozen or shared parameter."""
    if type(model) is not nn.Sequential or len(model) % 2 == 0 or x.ndim != 2 or not len(x):
        return False
    layers, modules = list(model), [model, *model]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    return (
        all(type(layer) is nn.Linear for layer in layers[::2])
        and all(type(layer) in POINTWISE for layer in layers[1::2])
        and not any(_has_hooks(item) or "forward" in vars(item) for item in modules)
        and not nn.modules.module._has_any_global_hook()
        and all(parameter.requires_grad and not parameter._backward_hooks for parameter in parameters)
        and len(set(parameters)) == len(parameters)
    )


def _has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def build_sequential_kernel(model: nn.Sequential, x: Tensor, feedback: Sequence[Tensor] | None) -> Kernel:
    """Build the kernel of a model for which `is_plain_mlp` is true. Gradients must be enabled."""
    layers: list[Any] = list(model)
    hidden, slopes = [x], []
    for layer, activation in zip(layers[:-1:2], layers[1::2], strict=True):
        with torch.no_grad():
            preactivations = layer(hidden[-1])
        values = activation(preactivations.requires_grad_().clone())  # cloned, since it may run in place
        slopes += torch.autograd.grad(values, preactivations, torch.ones_like(preactivations))
        hidden.append(values.detach())
    if hidden[-1].shape[1] != layers[-1].in_features:
        raise BackflowError(f"The last layer expects {layers[-1].in_features} inputs, got {hidden[-1].shape[1]}.")
    pairs = zip(layers[::2], hidden, strict=True)
    inputs = [rows if layer.bias is None else pad(rows, (0, 1), value=1) for layer, rows in pairs]
    weights = [layer.weight.detach() for layer in layers[::2]]
    matrices = None if feedback is None else match_feedback(feedback, weights)[1:]
    return build_mlp_kernel(inputs, slopes, weights, matrices)


def match_feedback(feedback: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """Return a feedback matrix for each weight, in the weight's dtype and on its device."""
    matrices = [*weights[: len(weights) > len(feedback)], *feedback]
    if [matrix.shape for matrix in matrices] != [weight.shape for weight in weights]:
        raise BackflowError(
            f"feedback has the shapes {[tuple(matrix.shape) for matrix in feedback]}. Expected those of the linear "
            f"layers' weights, with or without the first: {[tuple(weight.shape) for weight in weights]}."
        )
    return [matrix.detach().to(weight) for matrix, weight in zip(matrices, weights, strict=True)]
