"""Snapshots of everything that training can change, which can be loaded in place any number of times."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backflow.engine.iterator_guard import IteratorGuard
from backflow.engine.object_graph import TENSOR, GraphWalker, Node, list_children
from backflow.errors import BackflowError

Nodes = dict[Hashable, Node]
Roots = Mapping[str, Any]  # by the name that error messages use

# Up to these sizes, state that only the user's functions refer to is compared in every snapshot.
MAX_POLLED_NODES = 5000
MAX_POLLED_BYTES = 2**24


class Snapshot(NamedTuple):
    """The nodes that differ from the manager's baseline, and those created since."""

    prediction: Nodes
    training: Nodes | None  # None if the snapshot can only be used for predictions


class StateManager:
    """Records the state that is reachable from the roots as a baseline, and captures and loads differences from it.

    `prediction_roots` determine the predictions, and `training_roots` the following steps. `function_roots` may also
    refer to large constant data, which `suspend_constants` excludes from later snapshots.
    """

    def __init__(
        self, prediction_roots: Roots, training_roots: Roots, function_roots: Roots, follows_globals: bool
    ) -> None:
        self.walker = GraphWalker(follows_globals)
        self._prediction = self.walker.find_nodes(reversed(list(prediction_roots.items())))
        self._training = self.walker.find_nodes(reversed(list(training_roots.items())))
        self.walker.max_references = MAX_POLLED_NODES
        self._external = self.walker.find_nodes(reversed(list(function_roots.items())))
        self.walker.max_references = math.inf
        self._suspended = self.walker.find_nodes(self.walker.deferred)  # such as the records of a data set
        self.baseline = self._prediction | self._training | self._external | self._suspended
        self._training |= self._external
        self.iterators = IteratorGuard()
        self._sampler_items: dict[Hashable, set[Any] | None] = {}  # by node: keys of a dict, or None for all of it
        self._changed: set[Hashable] = set()
        self.tensors = [
            x.target for x in self.baseline.values() if x.accessor is TENSOR and not x.target.is_inference()
        ]
        leaves = (x for x in self.tensors if x.is_leaf and (x.is_floating_point() or x.is_complex()))
        self._gradients = [(x, x.grad) for x in leaves if (id(x), "grad") not in self.baseline]

    def clear_gradients(self) -> None:
        for tensor, _ in self._gradients:
            tensor.grad = None

    def capture_snapshot(self, for_training: bool = True) -> Snapshot:
        walker = GraphWalker(self.walker.follows_globals, known=self.walker.visited)
        prediction = self._capture_nodes(self._prediction, walker)
        return Snapshot(prediction, self._capture_nodes(self._training, walker) if for_training else None)

    def _is_modified(self, key: Hashable, node: Node) -> bool:
        """A tensor that has changed once is assumed to have changed again, which saves the comparison."""
        is_assumed = node.accessor is TENSOR and key in self._changed
        return is_assumed or not node.accessor.has_content(node.target, node.content)

    def _capture_nodes(self, baseline: Nodes, walker: GraphWalker) -> Nodes:
        modified = ((key, node) for key, node in baseline.items() if self._is_modified(key, node))
        changed = {key: node._replace(content=node.accessor.read(node.target)) for key, node in modified}
        self._changed.update(changed)
        return changed | walker.find_nodes(child for node in changed.values() for child in list_children(node))

    def load_snapshot(self, snapshot: Snapshot, for_training: bool = True, with_tensors: bool = True) -> None:
        nodes = self._prediction | snapshot.prediction
        if for_training:
            assert snapshot.training is not None
            nodes = self._training | snapshot.training | nodes
            self.clear_gradients()
        for key, node in nodes.items():
            names = self._sampler_items.get(key, ())
            if names is not None and (with_tensors or node.accessor is not TENSOR) and self._is_modified(key, node):
                kept = {name: node.target[name] for name in names if name in node.target}
                node.accessor.write(node.target, node.content)
                for name, value in kept.items():
                    node.target[name] = value
        torch.clear_autocast_cache()

    def get_baseline_items(self, target: dict[Any, Any]) -> dict[Any, Any]:
        return _list_items(self.baseline[id(target)].content)

    def get_value(self, snapshot: Snapshot, tensor: Tensor) -> Tensor:
        """The value in `snapshot` of a tensor of the model. It must not be modified."""
        return (snapshot.prediction.get(id(tensor)) or self.baseline[id(tensor)]).content.value

    def has_changed(self, keys: Iterable[Hashable]) -> bool:
        """Whether any of these nodes is new, or has differed from the baseline in any snapshot so far."""
        return any(key in self._changed or key not in self.baseline for key in keys)

    def wrap_sampler(self, sampler: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`sampler`, with the state that it changes left out of snapshots, or else each repeat would draw the same."""
        walker = GraphWalker(self.walker.follows_globals, known=self._suspended)
        reachable = walker.find_nodes([("", sampler)], read_values=False)
        shared = {key: node for key, node in reachable.items() if key in self.baseline and node.accessor is not TENSOR}

        def sample(generator: Any) -> Any:
            contents = {key: node.accessor.read(node.target) for key, node in shared.items()}
            with self.iterators.disable():
                batches = sampler(generator)
            for key, content in contents.items():
                target, accessor, *_ = shared[key]
                if not accessor.has_content(target, content):
                    self._sampler_items[key] = (
                        None if type(target) is not dict else self._list_changed_keys(key, target, content)
                    )
            return batches

        return sample

    def _list_changed_keys(self, key: Hashable, target: dict[Any, Any], content: list[Any]) -> set[Any]:
        before = _list_items(content)
        changed = {name for name, value in target.items() if name not in before or before[name] is not value}
        return changed | (self._sampler_items.get(key) or set())

    def suspend_constants(self) -> None:
        """Stop comparing the function roots' state that has not changed so far, if there is much of it."""
        constant = {key: node for key, node in self._external.items() if key not in self._changed}
        if len(constant) > MAX_POLLED_NODES or sum(map(_count_bytes, constant.values())) > MAX_POLLED_BYTES:
            self._suspended |= constant
            self._training = {key: node for key, node in self._training.items() if key not in constant}

    def check_constants(self) -> None:
        for key, (target, accessor, content, path) in self._suspended.items():
            if key not in self._sampler_items and not accessor.has_content(target, content):
                raise BackflowError(
                    f"`{path}` was taken for constant data, but a step changed it, so the branches shared it. "
                    "Pass the object that holds it in track=."
                )

    def restore_baseline(self) -> None:
        """Restore every node, even if another one fails or the restoration is interrupted."""
        try:
            failures = self._write_baseline()
        except BaseException:
            self._write_baseline()
            raise
        if failures:
            raise BackflowError(f"All state was restored except {', '.join(failures)}.")

    def _write_baseline(self) -> list[str]:
        failures = []
        self.clear_gradients()
        for target, accessor, content, path in self.baseline.values():
            try:
                if not accessor.has_content(target, content):
                    accessor.write(target, content)
            except Exception as error:
                failures.append(f"`{path}` ({type(error).__name__}: {error})")
        for tensor, gradient in self._gradients:
            with suppress(RuntimeError):  # only if the tensor itself is among the failures
                tensor.grad = gradient
        torch.clear_autocast_cache()
        return failures


def _list_items(content: list[Any]) -> dict[Any, Any]:
    half = len(content) // 2
    return dict(zip(content[:half], content[half:], strict=True))


def _count_bytes(node: Node) -> int:
    if type(node.content) is list:
        return 128 * len(node.content)  # comparing a reference takes about as long as comparing this many bytes
    return 0 if getattr(node.target, "is_sparse", False) else getattr(node.target, "nbytes", 0)


def name_roots(name: str, items: Iterable[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": item for index, item in enumerate(items)}
