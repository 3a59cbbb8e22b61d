"""The check, during the first step, that training treats the predicted outputs as the logits of one class."""

import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from backflow.engine.trainer import Batch, Loss
from backflow.errors import BackflowError
from backflow.library import loss_graph
from backflow.library.batch_copy import CachedBatch
from backflow.library.logits import LogitExtractor
from backflow.library.model_adapter import OUTPUTS_ADVICE, get_target

OutputKey = tuple[nn.Module, Any]  # a module, and the key or index of a tensor in its output
ModuleOutputs = dict[OutputKey, list[GradientEdge]]  # one edge per call

MAX_SOURCES = 12  # module outputs from which the logits may be computed
MAX_SAVED_TENSORS = 24  # by the prediction, whose earlier activations are not needed
BACKWARD_FUNCTIONS = {
    Tensor.backward: "gradient",
    torch.autograd.backward: "grad_tensors",
    torch.autograd.grad: "grad_outputs",
}


class ClassificationCheck:
    """A softmax of regression outputs or embeddings would give plausible but meaningless distances."""

    def __init__(self) -> None:
        self._is_pending, self._class_count = False, 0
        # The last module outputs of a prediction, latest first, with their class axis if they are the logits.
        self._class_axes: dict[OutputKey, int | None] = {}

    def trace_prediction(self, model: nn.Module, extractor: LogitExtractor, inputs: CachedBatch) -> None:
        """Find where the logits come from, and enable the check."""
        try:
            with _record_module_outputs() as outputs, _discard_early_activations():
                logits, _ = extractor.predict_unmasked(model, inputs)
        except RuntimeError:  # `predict` may use operations that autograd rejects
            with torch.no_grad():
                logits, _ = extractor.predict_unmasked(model, inputs)
        self._class_count = logits.shape[-1]
        # Log-probabilities equal the log of their softmax, whatever the loss.
        self._is_pending = not (logits.detach().logsumexp(-1).abs() < 0.02).all()
        with suppress(RuntimeError):  # at the first discarded activation, or if the logits have no graph
            root = get_gradient_edge(logits)
            cotangent = loss_graph.make_zero_sum_cotangent(root, -1)
            for key in list(filter(outputs.get, reversed(outputs)))[:MAX_SOURCES]:
                for gradient in loss_graph.backpropagate([root], [cotangent], outputs[key])[-1:]:
                    self._class_axes[key] = self._find_class_axis(gradient)

    def wrap_loss(self, loss: Loss) -> Loss:
        def compute_checked_loss(model: nn.Module, batch: Batch) -> Tensor:
            if not self._is_pending:
                return loss(model, batch)
            with _record_module_outputs() as outputs:
                value = loss(model, batch)
            self._apply_verdicts([self._judge_loss([value], None, outputs)], batch)
            return value

        return compute_checked_loss

    def wrap_step(self, step: Callable[[Batch], object]) -> Callable[[Batch], object]:
        def run_checked_step(batch: Batch) -> object:
            if not self._is_pending:
                return step(batch)
            with _record_module_outputs() as outputs:
                observer = _BackwardObserver(lambda roots, cotangents: self._judge_loss(roots, cotangents, outputs))
                with observer:
                    step(batch)
            # A zeroth-order update has no graph to inspect.
            self._apply_verdicts(observer.verdicts or ([observer.uses_softmax] if outputs else []), batch)
            return None

        return run_checked_step

    def _find_class_axis(self, gradient: Tensor) -> int | None:
        axes = (axis for axis in range(-1, -gradient.ndim, -1) if gradient.shape[axis] >= self._class_count)
        return next((axis for axis in axes if loss_graph.is_shift_invariant(gradient, axis)), None)

    def _judge_loss(self, roots: Sequence[Tensor], cotangents: Any, outputs: ModuleOutputs) -> bool | None:
        with suppress(RuntimeError):  # a reentrant checkpoint, for example, does not support autograd.grad
            for key, axis in self._class_axes.items():
                if outputs.get(key) and (graph := loss_graph.LossGraph(roots, cotangents, outputs[key])).sources:
                    return graph.has_softmax_over(self._class_count) if axis is None else graph.trains_logits(axis)
        return loss_graph.LossGraph(roots, cotangents, []).has_softmax_over(self._class_count)

    def _apply_verdicts(self, verdicts: Sequence[bool | None], batch: Batch) -> None:
        """One classification loss among a step's backward passes suffices. Without a verdict, the next step decides."""
        if False in verdicts and True not in verdicts:
            raise BackflowError(
                f"The loss is not a cross-entropy of the outputs over their {self._class_count} classes, so their "
                f"softmax is not the model's prediction. If the classes are on another axis, pass class_axis=. "
                f"{OUTPUTS_ADVICE}"
            )
        if _is_multi_hot(get_target(batch), self._class_count):
            raise BackflowError(f"The targets are multi-hot, so the task is not single-label. {OUTPUTS_ADVICE}")
        self._is_pending = True not in verdicts


def _is_multi_hot(target: Any, class_count: int) -> bool:
    """Integer targets of this shape may be the classes of several positions, so only floats are tested."""
    if not isinstance(target, Tensor) or not target.is_floating_point() or target.shape[1:] != (class_count,):
        return False
    return class_count > 2 and bool(((target == 0) | (target == 1)).all() and (target.sum(-1) > 1).any())


class _BackwardObserver(TorchFunctionMode):
    """Calls `judge_loss(roots, cotangents)` before each backward pass, which frees the graph."""

    def __init__(self, judge_loss: Callable[[Sequence[Tensor], Any], bool | None]) -> None:
        super().__init__()
        self.judge_loss, self.verdicts, self.uses_softmax = judge_loss, list[bool | None](), False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self.uses_softmax |= name in ("cross_entropy", "log_softmax", "softmax", "logsumexp")
        if func in BACKWARD_FUNCTIONS and True not in self.verdicts:
            roots = [args[0]] if isinstance(args[0], Tensor) else args[0]
            if all(isinstance(root, Tensor) for root in roots):
                self.verdicts.append(self.judge_loss(roots, kwargs.get(BACKWARD_FUNCTIONS[func])))
        return func(*args, **kwargs)


@contextmanager
def _record_module_outputs() -> Iterator[ModuleOutputs]:
    """Yield the outputs of every module that runs, in order. A global hook is not part of any snapshot."""
    outputs: ModuleOutputs = defaultdict(list)

    def record_output(module: nn.Module, _: Any, output: Any) -> None:
        items = output if isinstance(output, tuple | list) else [output]
        for key, value in output.items() if isinstance(output, Mapping) else enumerate(items):
            if isinstance(value, Tensor):
                outputs[module, key] += [get_gradient_edge(value)] if value.grad_fn else []

    with warnings.catch_warnings(), nn.modules.module.register_module_forward_hook(record_output):
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        yield outputs


@contextmanager
def _discard_early_activations() -> Iterator[None]:
    """A probe batch may be too large to store all its activations. Differentiating further back raises."""
    recent: deque[list[Tensor]] = deque()

    def pack_tensor(tensor: Tensor) -> list[Tensor]:
        recent.append([tensor.detach()])
        if len(recent) > MAX_SAVED_TENSORS:
            recent.popleft().clear()
        return recent[-1]

    def unpack_tensor(holder: list[Tensor]) -> Tensor:
        if not holder:
            raise RuntimeError("The activation was discarded.")
        return holder[0]

    with saved_tensors_hooks(pack_tensor, unpack_tensor):
        yield
