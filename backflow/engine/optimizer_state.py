"""Applying a break to all optimizer state: per parameter, in groups, in attributes and in wrapped optimizers."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from backflow.engine.object_graph import TENSOR, GraphWalker, is_opaque
from backflow.engine.optimizer_reset import build_initial_state, find_assignments, list_state_attributes
from backflow.engine.snapshots import Snapshot, StateManager
from backflow.engine.tensor_state import is_dense, is_writable
from backflow.errors import BackflowError
from backflow.protocol.breaks import RULES, Break, mean, reset, swap
from backflow.protocol.state import (
    OptStates,
    clone_tensors,
    find_optimizers,
    get_defaults,
    list_parameters,
    list_tensors,
)

# A wrapper may refer to these, but they are not part of its state.
EXTERNAL_TYPES = (nn.Module, Optimizer, LRScheduler, torch.GradScaler)


class OptimizerStateEditor:
    """Presents the state as breaks expect it: for each optimizer a dict by parameter, then one of its shared state."""

    def __init__(self, optimizers: Sequence[Optimizer], manager: StateManager) -> None:
        self._optimizers, self._manager = find_optimizers(optimizers), manager
        self._stepped_keys: set[str] = set()  # of parameter groups
        self._is_checked = False

    @contextmanager
    def observe_steps(self) -> Iterator[None]:
        """Record the group keys that `optimizer.step` changes, as opposed to those that a scheduler changes."""
        before: dict[int, list[dict[str, Any]]] = {}

        def copy_groups(optimizer: Optimizer, *_: object) -> None:
            before[id(optimizer)] = [dict(group) for group in optimizer.param_groups]

        def compare_groups(optimizer: Optimizer, *_: object) -> None:
            for old, new in zip(before.get(id(optimizer), ()), optimizer.param_groups, strict=False):
                self._stepped_keys.update(key for key in new if key not in old or _is_different(old[key], new[key]))

        with register_optimizer_step_pre_hook(copy_groups) as handle, register_optimizer_step_post_hook(compare_groups):
            # First, so that a change that other hooks make and undo, as in a retry, is not attributed to the step.
            handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # type: ignore[union-attr]
            yield

    def load_with_break(self, own: Snapshot, other: Snapshot, state_break: Break) -> None:
        """Load `own`, with the optimizer state that `state_break` gives."""
        other_states = None if state_break.rule is reset else self.read_states(other)
        self._manager.load_snapshot(own)
        own_states = self._collect_states()
        memo = self._list_references(own_states)
        if not self._is_checked:
            self._check_coverage(own_states, memo)
            self._is_checked = True
        initial_states: OptStates = [{} for _ in own_states]
        if state_break.rule not in (mean, swap):
            initial_states = self._build_initial_states(own_states, memo)
        other_states = other_states or [{} for _ in own_states]
        count = len(own_states) if state_break.rule in RULES.values() else self._count_parameter_dicts(own_states)
        results = state_break(own_states[:count], other_states[:count], initial_states[:count])
        with torch.no_grad():
            for index, entries in enumerate(results):
                for key, result in entries.items():
                    self._write_entry(index, key, own_states[index].get(key, {}), result, memo)
                    state = self._optimizers[index].state if index < len(self._optimizers) else None
                    if state is not None and not result and key not in initial_states[index]:
                        state.pop(key, None)  # some optimizers test `parameter in self.state`

    def read_states(self, snapshot: Snapshot) -> OptStates:
        """The state in `snapshot`, sharing its tensors. Afterwards a snapshot has to be loaded."""
        self._manager.load_snapshot(snapshot, with_tensors=False)
        nodes = self._manager.baseline | (snapshot.training or {}) | snapshot.prediction
        values = {key: node.content.value for key, node in nodes.items() if node.accessor is TENSOR}
        states = self._collect_states()
        shared = (value for entries in states[len(self._optimizers) :] for value in entries["attributes"].values())
        constants = {id(value): value for value in shared if not self._has_changed(value)}  # such as a configuration
        return copy.deepcopy(states, values | constants | self._list_references(states))  # type: ignore[arg-type]

    def list_state_keys(self, optimizer: Optimizer) -> set[Any]:
        """The keys of the optimizer's parameter groups that hold state instead of hyperparameters."""
        holders = self._list_holders(optimizer)
        return {key for index in range(len(optimizer.param_groups)) for key in holders["group", index][1]}

    def _make_walker(self) -> GraphWalker:
        """A walker that stays inside the state. Its `known` objects belong to the optimizers but are not state."""
        known: list[Any] = list_parameters(self._optimizers)
        for optimizer in self._optimizers:
            known += [
                optimizer,
                optimizer.state,
                get_defaults(optimizer),
                optimizer.param_groups,
                *optimizer.param_groups,
            ]
        return GraphWalker(False, {id(value): value for value in known}, EXTERNAL_TYPES)

    def _has_changed(self, value: Any) -> bool:
        if isinstance(value, int | float | str | None):
            return False
        return self._manager.has_changed(self._make_walker().find_nodes([("", value)], read_values=False))

    def _list_holders(self, optimizer: Optimizer) -> dict[Hashable, tuple[dict[Any, Any], list[Any]]]:
        """The dicts that hold the optimizer's shared state, each with the keys that belong to that state."""
        assignments = find_assignments(optimizer)
        holders: dict[Hashable, Any] = {"attributes": (vars(optimizer), list_state_attributes(optimizer))}
        holders["state"] = optimizer.state, [key for key, value in optimizer.state.items() if not _is_entry(key, value)]
        names = {name for entry in optimizer.state.values() if isinstance(entry, dict) for name in entry}
        # A hyperparameter is state only if a step was seen to change it.
        keys = self._stepped_keys | (
            (assignments.group_keys | (assignments.other_keys - names)) - assignments.arguments
        )
        for index, group in enumerate(optimizer.param_groups):
            holders["group", index] = group, [key for key in group if key in keys and key != "params"]
        for index, parameter in enumerate(list_parameters([optimizer]) if assignments.attributes else ()):
            holders["parameter", index] = vars(parameter), list(assignments.attributes.intersection(vars(parameter)))
        return holders

    def _collect_states(self) -> OptStates:
        per_parameter, shared, seen = [], [], set()
        for optimizer in self._optimizers:  # a wrapper may share its state and groups with the wrapped optimizer
            is_new = id(optimizer.state) not in seen
            per_parameter.append({key: x for key, x in optimizer.state.items() if is_new and _is_entry(key, x)})
            holders = self._list_holders(optimizer)
            shared.append(
                {
                    key: {name: holder[name] for name in names if (id(holder), name) not in seen}
                    for key, (holder, names) in holders.items()
                }
            )
            seen |= {id(optimizer.state), *((id(holder), name) for holder, names in holders.values() for name in names)}
        return [*per_parameter, *shared]

    def _check_coverage(self, states: OptStates, references: dict[int, Any]) -> None:
        """Refuse if an optimizer's code refers to changing arrays outside `states`, which a break would miss."""
        walker = self._make_walker()
        walker.find_nodes([("", states)], read_values=False)
        walker = GraphWalker(True, walker.visited.keys() | references.keys(), EXTERNAL_TYPES)
        for optimizer in self._optimizers:
            methods = [value for value in vars(optimizer).values() if inspect.isroutine(value)]
            attributes = [vars(parameter) for parameter in list_parameters([optimizer])]
            roots = [(type(optimizer).__name__, [type(optimizer), *methods]), ("parameter", attributes)]
            for key, node in walker.find_nodes(roots, read_values=False).items():
                is_array = isinstance(node.target, Tensor | np.ndarray) and not isinstance(node.target, nn.Parameter)
                if is_array and node.target.ndim and self._manager.has_changed([key]):
                    raise BackflowError(
                        f"{type(optimizer).__name__} may keep state in `{node.path}`, outside the optimizer object, "
                        "where a break cannot act on it. Move it into an attribute, or use only the break `none`."
                    )

    def _count_parameter_dicts(self, states: OptStates) -> int:
        """A user's rule receives per-parameter state only, so there must be no other that matters."""
        for entries in states[len(self._optimizers) :]:
            for name, value in (item for entry in entries.values() for item in entry.items()):
                if any(tensor.numel() > 1 for tensor in list_tensors(value)) and self._has_changed(value):
                    raise BackflowError(
                        f"A break function receives the state of one parameter, but the optimizer keeps `{name}` "
                        f"elsewhere. Use one of the built-in breaks: {', '.join(RULES)}."
                    )
        return len(self._optimizers)

    def _list_references(self, states: OptStates) -> dict[int, Any]:
        """A deepcopy memo of the objects that `states` refer to, but that are not part of them."""
        addresses = {x.untyped_storage().data_ptr() for x in list_parameters(self._optimizers) if is_dense(x)}
        walker = self._make_walker()
        walker.find_nodes([("", states)], read_values=False)
        references = dict(cast(dict[int, Any], walker.known))
        for value in walker.visited.values():
            if isinstance(value, Tensor) and is_dense(value):  # such as `parameter.data`
                is_reference = value.untyped_storage().data_ptr() in addresses
            else:
                is_reference = isinstance(value, EXTERNAL_TYPES) or is_opaque(value)
            if is_reference:
                references[id(value)] = value
        return references

    def _build_initial_states(self, own_states: OptStates, memo: dict[int, Any]) -> OptStates:
        per_parameter, shared = [], []
        for optimizer, own in zip(self._optimizers, own_states[len(self._optimizers) :], strict=True):
            group_keys = {name for key, entry in own.items() if key[0] == "group" for name in entry}
            before = self._manager.get_baseline_items(vars(optimizer))
            changed = {
                k for k, x in own["attributes"].items() if _is_different(before.get(k), x) or self._has_changed(x)
            }
            initial = build_initial_state(optimizer, group_keys, changed, memo)
            per_parameter.append({key: entry for key, entry in initial.state.items() if _is_entry(key, entry)})
            entries: dict[Any, Any] = {"attributes": initial.attributes}
            entries["state"] = {key: entry for key, entry in initial.state.items() if not _is_entry(key, entry)}
            for index, group in enumerate(initial.groups):
                entries["group", index] = {key: group[key] for key in own["group", index] if key in group}
            for index, attributes in enumerate(initial.parameter_attributes):
                entries["parameter", index] = attributes
            shared.append(entries)
            memo |= clone_tensors([tensor for tensor in list_tensors([initial.state, entries]) if not tensor.is_leaf])
        return [*per_parameter, *shared]

    def _write_entry(
        self, index: int, key: Any, own: dict[str, Any], result: dict[str, Any], memo: dict[int, Any]
    ) -> None:
        if not own and not result:
            return
        optimizer = self._optimizers[index % len(self._optimizers)]
        holder = (
            optimizer.state.setdefault(key, {})
            if index < len(self._optimizers)
            else self._list_holders(optimizer)[key][0]
        )
        for name in own.keys() - result.keys():
            holder.pop(name, None)
        for name, value in result.items():
            holder[name] = _assign_value(holder.get(name), value, lambda item: copy.deepcopy(item, memo), memo)


def _is_entry(key: Any, value: Any) -> bool:
    return isinstance(key, Tensor) and isinstance(value, dict)


def _is_different(old: Any, new: Any) -> bool:
    return old is not new and not (isinstance(old, int | float) and isinstance(new, int | float) and old == new)


def _assign_value(current: Any, value: Any, copy_value: Callable[[Any], Any], references: dict[int, Any]) -> Any:
    """`current` updated in place to equal `value`, which preserves views and aliases, or else a copy of `value`."""
    if current is value:
        return current
    if type(current) is not type(value) or id(current) in references or id(value) in references:
        return copy_value(value)
    if isinstance(current, Tensor):
        is_compatible = (current.shape, current.dtype, current.device) == (value.shape, value.dtype, value.device)
        is_mutable = is_dense(current) and is_writable(current) and not current.is_inference()
        return current.copy_(value) if is_compatible and is_mutable and is_dense(value) else value.detach().clone()
    if isinstance(current, dict | list | deque) and len(current) == len(value):
        keys = list(value) if isinstance(current, dict) else range(len(value))
        if not isinstance(current, dict) or all(key in current for key in keys):
            for key in keys:
                current[key] = _assign_value(current[key], value[key], copy_value, references)
            return current
    return copy_value(value)
