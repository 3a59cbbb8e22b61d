"""The tangent kernel of any module: factorised for its linear layers, from Jacobians for its other parameters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backflow.engine.state_guard import protect_state
from backflow.errors import BackflowError
from backflow.kernel.factors import Factors, Kernel
from backflow.kernel.jacobians import ModelRunner, accumulate_jacobian, compute_jacobian
from backflow.kernel.sequential import build_sequential_kernel, is_plain_mlp, match_feedback
from backflow.kernel.tracing import LinearCall, trace_linear_calls


def tangent_kernel(model: nn.Module, x: Tensor, feedback: Sequence[Tensor] | None = None) -> Tensor:
    """Return the (N·C) × (N·C) kernel J·Jᵀ of the trainable parameters. Row i·C + c is output c of example i.

    With `feedback` it is feedback alignment's J·J_bᵀ. Pass a matrix in the weight's shape for each linear layer, in
    the order in which they run; the first layer's matrix is unused, and may be omitted. The model runs in its current
    mode and dtype, and is not modified.

    >>> tangent_kernel(nn.Linear(2, 1), torch.tensor([[1.0, 0.0], [1.0, 2.0]]))  # x·x′ + 1
    tensor([[2., 2.],
            [2., 6.]])
    """
    return tangent_operator(model, x, feedback).to_dense()


def tangent_operator(model: nn.Module, x: Tensor, feedback: Sequence[Tensor] | None = None) -> Kernel:
    """Return the same kernel as an operator, for large N: `kernel @ vector` never forms the matrix."""
    with torch.inference_mode(False), torch.enable_grad():
        inputs = x.detach().clone()
        if is_plain_mlp(model, inputs):  # which has no state to protect
            return build_sequential_kernel(model, inputs, feedback)
    tensors = [*model.parameters(), *model.buffers()]  # a scripted module does not hold them in its attributes
    if any(map(nn.parameter.is_lazy, tensors)):
        raise BackflowError("The model has a lazy module with no values yet. Run one forward pass first.")
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with protect_state({"model": model, "tensors": tensors}, {}, {}, follows_globals=True) as manager:
        runner = ModelRunner(model, manager)
        inputs.requires_grad_(x.requires_grad)  # for a model that differentiates with respect to its input
        try:
            return _build_traced_kernel(runner, inputs, parameters, feedback)
        except (BackflowError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # if the model itself fails, it raises again without the trace
            if feedback is not None:
                runner.compute_outputs(inputs)
                raise BackflowError(f"feedback requires linear layers that can be traced: {error}") from error
        return Kernel([_wrap_jacobian(accumulate_jacobian(runner, inputs, parameters))])


def _build_traced_kernel(
    runner: ModelRunner, x: Tensor, parameters: Sequence[Tensor], feedback: Sequence[Tensor] | None
) -> Kernel:
    calls, unfactorised = trace_linear_calls(runner, x, parameters)
    backward_calls = calls
    if feedback is not None:
        if unfactorised:
            names = ", ".join(name for name, item in runner.model.named_parameters() if item in unfactorised)
            raise BackflowError(
                "feedback requires a multilayer perceptron, whose trainable parameters are all in linear layers and "
                f"whose examples do not interact. That does not hold for {names}."
            )
        matrices = match_feedback(feedback, [call.weight for call in calls])
        backward_calls, _ = trace_linear_calls(runner, x, parameters, matrices)
    layers = _factorise(calls, backward_calls, [parameter for parameter in parameters if parameter not in unfactorised])
    if unfactorised:
        jacobian = compute_jacobian(runner, x, [item for item in parameters if item in unfactorised])
        layers.append(_wrap_jacobian(jacobian))
    if not layers:
        raise BackflowError("The model's outputs depend on no trainable parameter, so it has no tangent kernel.")
    return Kernel(layers)


def _wrap_jacobian(jacobian: Tensor) -> Factors:
    gradients = jacobian[:, None]
    return Factors(jacobian.new_ones(len(jacobian), 1, 1), gradients, gradients)


def _factorise(calls: list[LinearCall], backward_calls: list[LinearCall], parameters: list[Tensor]) -> list[Factors]:
    # A weight and a bias that are always used together have the same output gradients, so they share one Gram matrix.
    parameters_by_uses = defaultdict[tuple[int, ...], list[Tensor]](list)
    for parameter in parameters:
        uses = tuple(index for index, call in enumerate(calls) if call.weight is parameter or call.bias is parameter)
        if uses:
            parameters_by_uses[uses].append(parameter)

    def get_inputs(call: LinearCall, shared: list[Tensor]) -> Tensor:
        rows = call.inputs.reshape(len(call.gradient), -1, call.inputs.shape[-1])  # type: ignore[arg-type]
        return _join_tensors([rows if part is call.weight else torch.ones_like(rows[..., :1]) for part in shared], 2)

    return [
        Factors(
            _join_tensors([get_inputs(calls[index], shared) for index in uses], 1),
            *(_join_tensors([trace[index].gradient for index in uses], 1) for trace in (calls, backward_calls)),
        )
        for uses, shared in parameters_by_uses.items()
    ]


def _join_tensors(parts: list[Any], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
