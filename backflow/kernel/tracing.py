"""Recording a model's linear calls and their output gradients, from which the kernel is factorised."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from backflow.engine.autograd_graph import list_graph_nodes
from backflow.kernel.factors import sum_weighted
from backflow.kernel.jacobians import ModelRunner, compute_gradients, sample_coefficients


@dataclass
class LinearCall:
    """One call of `torch.nn.functional.linear`."""

    weight: Tensor
    bias: Tensor | None
    inputs: Tensor
    result: Tensor
    gradient: Tensor | None = None  # N × T × C × fan-out, if each output row belongs to one example


class _Recorder(TorchFunctionMode):
    """Records linear calls and detaches their parameters, so that only other uses of those remain in the graph."""

    def __init__(self, feedback: Sequence[Tensor]) -> None:
        super().__init__()
        self.feedback, self.calls = feedback, list[LinearCall]()
        self.no_grad_parameters: set[Tensor] = set()  # used while gradients were disabled
        self.computes_gradients = self.has_checkpoint = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.is_grad_enabled():
            self.no_grad_parameters.update(item for item in args if isinstance(item, nn.Parameter))
            return func(*args, **kwargs or {})
        self.computes_gradients |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        # A checkpoint would recompute its region without this mode, so the region saves its tensors instead.
        is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        self.has_checkpoint |= is_checkpointed
        with saved_tensors_hooks(Tensor.detach, Tensor.detach) if is_checkpointed else nullcontext():
            return (self._record_linear if func is linear and not is_transformed else func)(*args, **kwargs or {})

    def _record_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight_data, bias_data = (item.detach() if isinstance(item, nn.Parameter) else item for item in (weight, bias))
        assert weight_data is not None
        if self.feedback:  # the weight's value, with the feedback's gradient
            routed = linear(input, self.feedback[len(self.calls)])
            result = linear(input.detach(), weight_data, bias_data) + (routed - routed.detach())
        else:
            result = linear(input, weight_data, bias_data)
        self.calls.append(LinearCall(weight, bias, input.detach().clone(), result.requires_grad_()))
        return result.clone()  # the model may modify the output in place


def trace_linear_calls(
    runner: ModelRunner, x: Tensor, parameters: Sequence[Tensor], feedback: Sequence[Tensor] = ()
) -> tuple[list[LinearCall], set[Tensor]]:
    """Return the linear calls with their output gradients, and the parameters that need an explicit Jacobian."""
    recorder = _Recorder(feedback)
    outputs = runner.compute_outputs(x, recorder)
    example_count, output_count = outputs.shape
    if recorder.computes_gradients:  # those depend on the weights, which the recorder detached
        return [], set(parameters)
    if not (outputs.requires_grad and parameters):
        return [], set()
    nodes = list_graph_nodes([outputs.grad_fn])
    unfactorised = set(parameters) & {node.variable for node in nodes if hasattr(node, "variable")}
    hidden_parameters = recorder.no_grad_parameters.intersection(parameters) - unfactorised
    for node in nodes:
        if isinstance(node, BackwardCFunction) and (hidden_parameters or "Checkpoint" in type(node).__name__):
            raise RuntimeError(f"{type(node).__name__} may compute gradients of parameters that are not in the graph.")
        if recorder.has_checkpoint and _needs_recomputation(node):
            raise RuntimeError(f"{type(node).__name__} would recompute a checkpointed region.")
    # One backward pass per output, summed over the examples. A final pass with random weights detects whether the
    # examples interact, as in BatchNorm during training.
    coefficients = sample_coefficients(outputs)
    one_hot = torch.eye(output_count).to(outputs)[:, None].expand(-1, example_count, -1)
    calls = [call for call in recorder.calls if call.result.numel()]  # an expert may receive no rows
    results = [call.result for call in calls]
    gradients = compute_gradients(outputs, results, torch.cat([one_hot, coefficients[None]])) if results else []
    for call, grads in zip(calls, gradients, strict=True):
        call.gradient = _split_by_example(grads, coefficients) if call.weight.ndim == 2 else None
        used = set(parameters).intersection([call.weight, call.bias])
        if call.gradient is None or any(parameter._backward_hooks for parameter in used):
            unfactorised |= used
    return calls, unfactorised


def _needs_recomputation(node: Any) -> bool:
    """Return whether `node` saved a tensor through other hooks than the recorder's, as a custom function does."""
    fields = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [item for field in fields for item in (field if isinstance(field, tuple) else [field])]
    return any(item is not None and item.unpack_hook not in (None, Tensor.detach) for item in saved)


def _split_by_example(grads: Tensor, coefficients: Tensor) -> Tensor | None:
    example_count, fan_out = len(coefficients), grads.shape[-1]
    if grads[0].numel() % (example_count * fan_out):
        return None
    grads = grads.reshape(len(grads), example_count, -1, fan_out)
    gradient = grads[:-1].permute(1, 2, 0, 3).contiguous()
    error = sum_weighted(gradient, coefficients) - grads[-1]
    return None if error.norm() > torch.finfo(gradient.dtype).eps ** (2 / 3) * grads[-1].norm() else gradient
