"""A copy of the model and optimizers whose tensors keep their addresses, so that graphs can be replayed on it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backflow.engine.graphs import CaptureError, GraphCache
from backflow.engine.trainer import GradientStep, Step, compute_weight_distance
from backflow.protocol.breaks import NO_BREAK, Break
from backflow.protocol.rng import seed_global_rngs
from backflow.protocol.state import OptStates

ALIGNMENT_BYTES = 512  # that of PyTorch's CUDA allocator; cuDNN and cuBLAS select kernels by alignment


class FlatSnapshot(NamedTuple):
    model: Tensor
    optimizers: Tensor | None


def allocate_flat(tensors: Sequence[Tensor], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """One buffer of bytes, and for each of `tensors` a copy inside it with the same shape, dtype and layout."""
    sizes = [-(-tensor.nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES for tensor in tensors]
    flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
    views = []
    for chunk, tensor in zip(flat.split(sizes), tensors, strict=True):
        strides = torch.empty_like(tensor, device="meta").stride()
        views.append(chunk.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor.detach()))
    return flat, views


class Replica:
    """A `Trainer` whose snapshots are two flat buffers, and whose steps, breaks and predictions are graphs.

    An empty optimizer state is represented by zeros. That is exact for the built-in optimizers, and
    `StaticEngine.verify` rejects any other for which it is not.
    """

    def __init__(self, update: GradientStep, start_states: OptStates, step: Step) -> None:
        """`update` holds a copy of the model and new optimizers. `start_states` is keyed by the copy's parameters."""
        self.model, self.update, self._optimizers = update.model, update, update.optimizers
        self.graphs = GraphCache(self.model, self._optimizers)
        self._modes = [(vars(module), module.training) for module in self.model.modules()]
        self._initial_states = [{key: copy.deepcopy(x) for key, x in each.state.items()} for each in self._optimizers]
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            if "capturable" in group:
                group["capturable"] = self.graphs.device.type == "cuda"
        with self.graphs.activate():
            self._model_buffer = self._flatten_tensors([*self.model.parameters(), *self.model.buffers()])
            start_model = self._model_buffer.clone()
            self._run_steps([step])  # creates the optimizer state
            self._flatten_optimizers()
            self._write_states(start_states)
            self.start = FlatSnapshot(start_model, self._optimizer_buffer.clone())
            self._run_steps([step])  # captures the step, so that an unsupported one fails here

    def _flatten_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        if any(tensor.device != self.graphs.device or tensor.layout != torch.strided for tensor in tensors):
            raise CaptureError(f"the model or optimizer holds a tensor that is sparse or not on {self.graphs.device}")
        flat, views = allocate_flat(tensors, self.graphs.device)
        for tensor, view in zip(tensors, views, strict=True):
            tensor.data = view
        return flat

    def _flatten_optimizers(self) -> None:
        self._live_states: OptStates = [dict(optimizer.state) for optimizer in self._optimizers]
        self._entries = {
            (index, parameter, name): value
            for index, states in enumerate(self._live_states)
            for parameter, state in states.items()
            for name, value in state.items()
            if value is not None
        }
        for (_, _, name), value in self._entries.items():
            if not isinstance(value, Tensor):
                raise CaptureError(f"the optimizer state `{name}` has type {type(value).__name__}, not Tensor")
        self._optimizer_buffer = self._flatten_tensors(list(self._entries.values()))
        # A break reads the other branch's state from here.
        self._other_buffer, views = allocate_flat(list(self._entries.values()), self.graphs.device)
        self._other_states: OptStates = [{key: dict(state) for key, state in x.items()} for x in self._live_states]
        for (index, parameter, name), view in zip(self._entries, views, strict=True):
            self._other_states[index][parameter][name] = view

    def advance(
        self,
        state: FlatSnapshot,
        steps: Sequence[Step],
        state_break: Break = NO_BREAK,
        other: FlatSnapshot | None = None,
        keep_states: bool = True,
    ) -> FlatSnapshot:
        self.load_state(state)
        if state_break != NO_BREAK and self._entries:
            self._other_buffer.copy_((other or state).optimizers)  # type: ignore[arg-type]
            self.call_function(self._apply_break, state_break)
        self._run_steps(steps)
        return FlatSnapshot(self._model_buffer.clone(), self._optimizer_buffer.clone() if keep_states else None)

    def load_model(self, state: FlatSnapshot) -> None:
        self._model_buffer.copy_(state.model)
        for attributes, training in self._modes:
            attributes["training"] = training

    def load_state(self, state: FlatSnapshot) -> None:
        assert state.optimizers is not None
        self.load_model(state)
        self._optimizer_buffer.copy_(state.optimizers)

    def compute_update_norm(self, before: FlatSnapshot, after: FlatSnapshot) -> Tensor:
        return self.call_function(self._compute_distance, before.model, after.model)

    def _compute_distance(self, *buffers: Tensor) -> Tensor:
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        first, second = (
            [flat.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset()) for x in weights]
            for flat in buffers
        )
        return compute_weight_distance(first, second)

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.graphs.call_function(function, *arguments)

    def _run_steps(self, steps: Sequence[Step]) -> None:
        for batch, seed in steps:
            seed_global_rngs(seed)
            self.call_function(self._update_weights, *batch)

    def _update_weights(self, *batch: Tensor) -> None:
        self.update(batch)

    def _apply_break(self, state_break: Break) -> None:
        self._write_states(state_break(self._live_states, self._other_states, self._initial_states))

    def _write_states(self, states: OptStates) -> None:
        sources = {target: states[i].get(key, {}).get(name) for (i, key, name), target in self._entries.items()}
        if missing := [target for target, source in sources.items() if source is None]:
            torch._foreach_zero_(missing)
        if changed := {target: x for target, x in sources.items() if x is not None and x is not target}:
            torch._foreach_copy_(list(changed), list(changed.values()))


BuildUpdate = Callable[[nn.Module], GradientStep]  # builds new optimizers for a copy of the model
