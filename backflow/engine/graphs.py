"""Capturing functions of tensors in CUDA graphs. On a CPU everything runs except the capture itself."""

import gc
import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class CaptureError(Exception):
    """The model, optimizer, break or metric cannot run on the static engine."""


class GraphCache:
    """The graphs of one model, with their own stream, memory pool and random generator.

    For each signature, the first call runs eagerly, which initialises library handles and optimizer state. The second
    is captured. So every call executes exactly once, and no warm-up has to be undone.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.device = next(model.parameters()).device
        self._model, self._optimizers = model, optimizers
        self._inputs: dict[Hashable, list[Any]] = {}
        self._replays: dict[Hashable, Callable[[], Tensor | None]] = {}
        if self.device.type == "cuda":
            self._stream, self._generator = torch.cuda.Stream(self.device), torch.Generator(self.device)
            self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the stream current. Concurrent graphs would race on the default generator, so it is replaced too."""
        if self.device.type != "cuda":
            yield
            return
        default_generator = torch.cuda.default_generators[self.device.index]
        default_state = default_generator.graphsafe_get_state()
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        default_generator.graphsafe_set_state(self._generator)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            default_generator.graphsafe_set_state(default_state)

    def close(self) -> None:
        """Wait for the stream, then destroy its graphs together: they share its cuBLAS workspace."""
        if self.device.type == "cuda":
            self._stream.synchronize()
        self._replays.clear()
        self._inputs.clear()

    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function` returns a tensor or None. Its arguments are tensors or hashable constants."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        key = (function, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in arguments))
        if key not in self._inputs:
            self._inputs[key] = [torch.empty_like(x) if isinstance(x, Tensor) else x for x in arguments]
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
                return function(*arguments)
        inputs = self._inputs[key]
        if tensors:
            torch._foreach_copy_([x for x in inputs if isinstance(x, Tensor)], tensors)
        if key in self._replays:
            output = self._replays[key]()
        else:
            with self._forbid_host_state_changes():
                replay = self._capture(lambda: function(*inputs))
                output = replay()
            self._replays[key] = replay
        return None if output is None else output.clone()  # the next replay from this pool may overwrite it

    def _capture(self, function: Callable[[], Tensor | None]) -> Callable[[], Tensor | None]:
        if self.device.type != "cuda":
            return function
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream), _protect_capture():
            output = function()

        def replay_graph() -> Tensor | None:
            graph.replay()
            return output

        return replay_graph

    @contextmanager
    def _forbid_host_state_changes(self) -> Iterator[None]:
        """A replay runs no Python, so it would silently omit such changes."""
        before = self._list_host_state()
        yield
        after = self._list_host_state()
        for name in {**before, **after}:
            old, new = before.get(name), after.get(name)
            if old is not new and not (isinstance(old, int | float | bytes) and old == new):
                raise CaptureError(f"a step or prediction changes {name}, which a graph cannot replay")

    def _list_host_state(self) -> dict[str, Any]:
        _, numpy_key, numpy_position, *_ = np.random.get_state()
        state: dict[str, Any] = {
            "the state of Python's random generator": hash(random.getstate()),
            "the state of NumPy's random generator": hash((np.asarray(numpy_key).tobytes(), numpy_position)),
        }
        if self.device.type == "cuda":
            state["the state of PyTorch's CPU generator"] = torch.get_rng_state().numpy().tobytes()
        for path, module in self._model.named_modules(prefix="model"):
            for name, value in (vars(module) | module._buffers).items():
                state[f"{path}.{name}"] = value
                if type(value) in (list, dict):
                    items = value.items() if isinstance(value, dict) else enumerate(value)
                    state.update((f"{path}.{name}[{key!r}]", item) for key, item in items)
        for number, optimizer in enumerate(self._optimizers):
            for index, values in enumerate([vars(optimizer), *optimizer.param_groups, *optimizer.state.values()]):
                state.update((f"`{name}` of optimizer {number} (entry {index})", values[name]) for name in values)
        return state


@contextmanager
def _protect_capture() -> Iterator[None]:
    """A CUDA error during capture leaves the allocator unusable, so its two usual causes are intercepted.

    Host synchronisation raises before it reaches CUDA, and the garbage collector cannot destroy an older graph.
    """
    sync_mode, gc_enabled = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings(action="ignore"):  # the mode is marked as a prototype
        torch.cuda.set_sync_debug_mode("error")
    gc.disable()
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(sync_mode)
        if gc_enabled:
            gc.enable()
