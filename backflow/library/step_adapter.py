"""One step of the user's training, and the checks on the optimizers, schedulers and tracked objects that it uses."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from backflow.engine.object_graph import AttributeReference, SerializedState, is_opaque
from backflow.engine.trainer import Batch, Loss
from backflow.errors import BackflowError
from backflow.library.batch_copy import copy_batch
from backflow.protocol.state import find_optimizers, list_parameters


def wrap_loss(loss: Loss, device: torch.device) -> Loss:
    def compute_on_copy(model: nn.Module, batch: Batch) -> Tensor:
        value = loss(model, copy_batch(batch, device))
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise BackflowError(f"loss must return a tensor of one value that requires grad; got {value!r:.200}.")
        return value

    return compute_on_copy


def _accepts_arguments(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


class UserStep:
    """The user's `step(batch)`. Each call starts without gradients, and must be one complete update."""

    def __init__(self, step: Callable[[Batch], object], optimizers: Sequence[Optimizer], device: torch.device) -> None:
        if not _accepts_arguments(step, None):
            raise BackflowError(f"step must take one argument, the batch; got {inspect.signature(step)}.")
        self.step, self.device = step, device
        self.parameters = list_parameters(optimizers)

    def __call__(self, batch: Batch) -> None:
        stepped = []
        with register_optimizer_step_pre_hook(lambda *_: stepped.append(True)):
            self.step(copy_batch(batch, self.device))
        gradients = [] if stepped else [x.grad.to_dense() for x in self.parameters if x.grad is not None]
        # A GradScaler legitimately skips the step after an overflow.
        if all(gradient.isfinite().all() for gradient in gradients) and any(map(torch.any, gradients)):
            raise BackflowError(
                "step returned without stepping the optimizer. Each call must be one complete update. To accumulate "
                "gradients, put all micro-batches in one batch."
            )
        for parameter in self.parameters:
            parameter.grad = None


def select_outermost(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """A wrapper steps the optimizer inside it, so listing both must not step that one twice."""
    wrapped = {id(inner) for optimizer in optimizers for inner in find_optimizers([optimizer])[1:]}
    return [optimizer for optimizer in optimizers if id(optimizer) not in wrapped] or list(optimizers[:1])


@contextmanager
def forbid_other_optimizers(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Raise before an optimizer that was not passed can step, because the breaks would not act on its state."""
    allowed, thread = set(map(id, find_optimizers(optimizers))), threading.get_ident()
    states = {id(optimizer.state) for optimizer in optimizers}  # a wrapper may share its optimizer's state

    def check_optimizer(optimizer: Optimizer, *_: object) -> None:
        if id(optimizer) in allowed or id(optimizer.state) in states or threading.get_ident() != thread:
            return
        raise BackflowError(f"The update steps a {type(optimizer).__name__} that is missing from optimizer=[...].")

    with register_optimizer_step_pre_hook(check_optimizer):
        yield


def check_schedulers(schedulers: Sequence[Any], optimizers: Sequence[Optimizer], auto_step: bool) -> None:
    states = {id(optimizer.state) for optimizer in find_optimizers(optimizers)}
    for scheduler in schedulers:
        name, state = type(scheduler).__name__, getattr(getattr(scheduler, "optimizer", None), "state", None)
        if not hasattr(scheduler, "step") or id(state) not in states:
            raise BackflowError(f"scheduler: this {name} is not attached to any optimizer in optimizer=.")
        if auto_step and not _accepts_arguments(scheduler.step):
            raise BackflowError(
                f"scheduler: {name} needs a metric or another argument to step. Omit it, or step it in step=."
            )


def check_unscaled(optimizers: Sequence[Optimizer]) -> None:
    """The default step does not scale the loss, so a wrapper that unscales the gradients would shrink them."""
    for optimizer in optimizers:
        if any(isinstance(value, torch.GradScaler) and value.is_enabled() for value in vars(optimizer).values()):
            raise BackflowError(f"This {type(optimizer).__name__} holds a GradScaler. Pass your update as step=.")


def list_uncleared_gradients(model: nn.Module, optimizers: Sequence[Optimizer]) -> list[AttributeReference]:
    """Gradients of parameters outside the optimizers may accumulate, and then affect a step that clips them."""
    optimized = set(list_parameters(optimizers))
    return [AttributeReference(x, "grad") for x in model.parameters() if x.requires_grad and x not in optimized]


def list_tracked(items: Sequence[Any], model: nn.Module, optimizers: Sequence[Optimizer]) -> list[Any]:
    """The roots for the snapshot. `state_dict` is used in addition, as it may expose what attributes do not."""
    roots = []
    for item in items:
        if isinstance(item, Optimizer):
            raise BackflowError(f"track: got {type(item).__name__}. Pass it in optimizer=[...], so that breaks apply.")
        is_serializable = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
        if is_serializable and not isinstance(item, nn.Module | LRScheduler | torch.GradScaler):
            groups = (group for optimizer in optimizers for group in optimizer.param_groups)
            roots.append(SerializedState(item, [*model.modules(), *model.parameters(), *optimizers, *groups, *items]))
        elif is_opaque(item):
            raise BackflowError(
                f"track: cannot restore a value of type {type(item).__name__}. Expected a container, a tensor, a "
                "random generator, or an object with attributes or with state_dict() and load_state_dict()."
            )
    return [*roots, *items]
