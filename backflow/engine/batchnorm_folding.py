"""BatchNorm on its running statistics is an affine map, which can be folded into the preceding convolution."""

import copy
from collections import Counter
from functools import partial

import torch
from torch import Tensor, fx, nn


def fold_batchnorm(model: nn.Module) -> None:
    """Gradients still reach each parameter of both layers, and a BatchNorm in training mode is not folded."""
    modules = dict(model.named_modules())
    for convolution_name, norm_name in find_foldable_pairs(model):
        modules[convolution_name].forward = partial(_run_folded, modules[convolution_name], modules[norm_name])
        modules[norm_name].forward = _return_input


def _return_input(x: Tensor) -> Tensor:
    return x


def _run_folded(convolution: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    weight, bias, mean, variance = convolution.weight, convolution.bias, norm.running_mean, norm.running_var
    is_faster = x[:, 0].numel() >= weight[0].numel()  # there are no more weights to scale than outputs
    if norm.training or mean is None or variance is None or not is_faster or torch.is_autocast_enabled(x.device.type):
        return nn.BatchNorm2d.forward(norm, nn.Conv2d.forward(convolution, x))
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift = norm.bias.addcmul(-mean if bias is None else bias - mean, scale)
    return convolution._conv_forward(x, weight * scale.view(-1, 1, 1, 1), shift)


def find_foldable_pairs(model: nn.Module) -> set[tuple[str, str]]:
    """The names of each convolution and BatchNorm that feed only each other, in training and in evaluation."""
    if not any(type(module) is nn.BatchNorm2d for module in model.modules()):
        return set()
    try:
        # Tracing only finds the pairs; the model's own code runs. Tracing may modify the model, so it uses a copy.
        traced = copy.deepcopy(model)
        return _trace_pairs(traced.train()) & _trace_pairs(traced.eval())
    except Exception:  # a model that cannot be traced is not folded
        return set()


def _trace_pairs(model: nn.Module) -> set[tuple[str, str]]:
    nodes = fx.Tracer().trace(model).nodes
    called = {node: model.get_submodule(node.target) for node in nodes if node.op == "call_module"}
    # A layer inside a torch.nn module is called without a separate node.
    call_counts = Counter(inner for module in called.values() for inner in module.modules())
    unmodified = {
        node: module
        for node, module in called.items()
        if call_counts[module] == 1
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
    }
    return {
        (node.target, user.target)
        for node, convolution in unmodified.items()
        for user in node.users
        if type(convolution) is nn.Conv2d and len(node.users) == 1 and not user.kwargs
        if type(norm := unmodified.get(user)) is nn.BatchNorm2d and norm.weight is not None and norm.bias is not None
    }
