"""Explicit Jacobians, for parameters outside linear layers and for models that cannot be traced."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor, nn

from backflow.engine.snapshots import Snapshot, StateManager
from backflow.errors import BackflowError
from backflow.protocol.rng import preserve_rng_state


class ModelRunner:
    """Runs each forward pass from the same state and dropout masks. A pass invalidates the previous one's graph."""

    def __init__(self, model: nn.Module, manager: StateManager) -> None:
        self.model, self._manager, self._has_run = model, manager, False

    def compute_outputs(self, x: Tensor, context: AbstractContextManager[object] | None = None) -> Tensor:
        """Return N × C outputs."""
        if self._has_run:
            self._manager.load_snapshot(Snapshot({}, {}))  # the baseline, without gradients
        self._has_run, batch = True, x.clone()
        with preserve_rng_state(), context or nullcontext():
            outputs = self.model(batch)
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != x.shape[:1] or not outputs.numel():
            is_tensor = isinstance(outputs, Tensor)
            actual = f"the shape {tuple(outputs.shape)}" if is_tensor else f"a {type(outputs).__name__}"
            raise BackflowError(
                f"The model must return a tensor with a row for each of {len(x)} examples, not {actual}."
            )
        return outputs.reshape(len(x), -1)


def sample_coefficients(outputs: Tensor) -> Tensor:
    """Return fixed random weights for `outputs`. Their gradient detects whether the examples interact."""
    return torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)


def compute_gradients(outputs: Tensor, sources: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    """Return, for each source, the gradients of Σ weights[p]·outputs, stacked over p."""

    def run_backward(cotangent: Tensor, is_batched: bool) -> list[Tensor]:
        options = {"retain_graph": True, "allow_unused": True, "is_grads_batched": is_batched}
        batch_shape = weights.shape[: int(is_batched)]
        return [
            source.new_zeros((*batch_shape, *source.shape)) if gradient is None else gradient.to_dense()
            for source, gradient in zip(
                sources, torch.autograd.grad(outputs, sources, cotangent, **options), strict=True
            )
        ]

    # vmap rejects sparse gradients, and a backward function that branches on its input or calls NumPy.
    with suppress(RuntimeError):
        return run_backward(weights, True)
    return [torch.stack(parts) for parts in zip(*(run_backward(row, False) for row in weights), strict=True)]


def compute_jacobian(runner: ModelRunner, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return the N × C × P Jacobian. The time is linear in N, or quadratic if the examples interact in a batch."""
    outputs = runner.compute_outputs(x)
    coefficients, identity = sample_coefficients(outputs), torch.eye(outputs.shape[1]).to(outputs)
    result = outputs.new_empty(*outputs.shape, sum(parameter.numel() for parameter in parameters))
    epsilon = torch.finfo(outputs.dtype).eps

    def compute_rows(values: Tensor, weights: Tensor) -> Tensor:
        gradients = compute_gradients(values, parameters, weights)
        return torch.cat([gradient.reshape(len(weights), -1) for gradient in gradients], 1)

    expected_gradient, outputs = compute_rows(outputs, coefficients[None])[0], outputs.detach().clone()
    tolerance = epsilon ** (2 / 3) * outputs.norm(dim=1).mean()
    with suppress(Exception):  # a model may accept only its own batch size
        for index in range(len(x)):
            isolated = runner.compute_outputs(x[[index, index]])[0]  # duplicated: some layers reject size 1
            if (isolated - outputs[index]).norm() > tolerance:
                break
            result[index] = compute_rows(isolated, identity)
        else:
            # Equal outputs do not imply equal gradients, as after a BatchNorm whose scale is 0.
            error = coefficients.flatten() @ result.flatten(0, 1) - expected_gradient
            if error.norm() <= epsilon**0.5 * expected_gradient.norm():
                return result
    for index, row in enumerate(runner.compute_outputs(x)):
        result[index] = compute_rows(row, identity)
    return result


def accumulate_jacobian(runner: ModelRunner, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """The same Jacobian from one forward pass and one `backward()` per output, which every trainable model supports."""
    if any(parameter._post_accumulate_grad_hooks for parameter in parameters):
        raise BackflowError(
            "This model's gradients need backward(), which would run its parameters' post-accumulate-grad hooks. "
            "Remove those hooks, or use checkpointing with use_reentrant=False."
        )
    outputs = runner.compute_outputs(x).detach()
    result = outputs.new_empty(*outputs.shape, sum(parameter.numel() for parameter in parameters))
    for index, row in enumerate(result.flatten(0, 1)):
        runner.compute_outputs(x).flatten()[index].backward()
        gradients = (torch.zeros_like(item) if item.grad is None else item.grad.to_dense() for item in parameters)
        row.copy_(torch.cat([gradient.flatten() for gradient in gradients]))
    return result
