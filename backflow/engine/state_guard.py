"""Running branches on a caller's model, and restoring its training state afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from backflow.engine.eager import EagerTrainer
from backflow.engine.optimizer_state import OptimizerStateEditor
from backflow.engine.snapshots import Roots, StateManager, name_roots
from backflow.engine.trainer import Batch
from backflow.protocol.rng import preserve_rng_state
from backflow.protocol.state import find_modal_optimizers


class UserCode(NamedTuple):
    """What a caller passed besides the model and optimizers. The globals that its functions use are state too."""

    predict: Any = None
    functions: Sequence[tuple[str, Any]] = ()  # that the update calls, by argument name
    tracked: Sequence[Any] = ()


@contextmanager
def preserve_training_state(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    update: Callable[[Batch], object],
    batchnorm: Literal["running", "batch"],
    user_code: UserCode | None = None,
) -> Iterator[EagerTrainer]:
    """Yield a trainer on `model` and `optimizers`. On exit, restore all reachable state and the global generators."""
    modal_optimizers, code = find_modal_optimizers(optimizers), user_code or UserCode()
    prediction_roots = {"model": model, **name_roots("optimizer", modal_optimizers), "predict": code.predict}
    training_roots = {**name_roots("optimizers", optimizers), **name_roots("track", code.tracked)}
    with protect_state(prediction_roots, training_roots, dict(code.functions), user_code is not None) as manager:
        if user_code:
            manager.iterators.replace_iterators(list(manager.baseline.values()), list(manager.walker.visited.values()))
        # A model in training mode keeps its submodules' modes. Otherwise `train()` is called, which may modify
        # weights, as LoRA's does.
        if not model.training:
            model.train()
        for optimizer in modal_optimizers:
            optimizer.train()
        _freeze_batchnorm(model, use_batch_statistics=batchnorm == "batch")
        editor = OptimizerStateEditor(optimizers, manager)
        yield EagerTrainer(model, optimizers, update, manager, editor, manager.capture_snapshot())


@contextmanager
def protect_state(
    prediction_roots: Roots, training_roots: Roots, function_roots: Roots, follows_globals: bool
) -> Iterator[StateManager]:
    """Inside the block gradients are enabled and cleared. On exit, whatever the roots refer to is restored."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        manager = StateManager(prediction_roots, training_roots, function_roots, follows_globals)
        # The values are restored, so a backward pass that the caller has yet to run stays valid.
        stack.enter_context(torch.autograd._unsafe_preserve_version_counter(tuple(manager.tensors)))
        stack.callback(manager.restore_baseline)
        stack.enter_context(preserve_rng_state())
        stack.enter_context(torch.enable_grad())
        # New shapes and modes would recompile a compiled model, and could change the kernels that the caller gets.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        manager.clear_gradients()
        yield manager


def _freeze_batchnorm(model: nn.Module, use_batch_statistics: bool) -> None:
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.training = module.training and use_batch_statistics
            module.track_running_stats = False
            if not use_batch_statistics:  # a user's step may call `model.train()`
                vars(module)["train"] = partial(_keep_mode, module)


def _keep_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return module
