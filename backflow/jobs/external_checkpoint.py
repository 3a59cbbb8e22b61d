"""A user-supplied checkpoint (`stage.checkpoint`). Reading it runs none of its code."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from backflow.errors import BackflowError
from backflow.jobs.checkpoint_unpickling import Placeholder, load_checkpoint_file

WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")
KEY_PREFIXES = ("module.", "_orig_mod.", "model.")  # added by DataParallel, torch.compile and Lightning
OPTIMIZER_TYPE_KEYS = ("betas", "alpha", "dampening", "ns_steps")  # their presence identifies an optimizer's class


class ExternalCheckpoint(NamedTuple):
    path: Path
    weights: dict[str, Tensor]
    optimizers: list[Mapping[str, Any]]

    def make_error(self, problem: str) -> BackflowError:
        return BackflowError(f"stage.checkpoint={self.path}: {problem}")


def read_external_checkpoint(path: Path) -> ExternalCheckpoint:
    """Read a model's `state_dict`, alone or in a dict with optimizers' `state_dict`s."""
    advice = 'Save it as torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, PATH).'
    try:
        content = load_checkpoint_file(path)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # unpickling a corrupt file can raise any exception type
        problem = "is corrupt, has a pickle_protocol above 2, or holds more than tensors and plain objects"
        raise BackflowError(f"stage.checkpoint={path} {problem}. {advice}") from error
    entries = _get_entries(content)
    candidates = [*(_get_entries(entries.get(key)) for key in WEIGHT_KEYS), entries]
    if not (weights := next(filter(_is_model_state, candidates), None)):
        has_object = any(isinstance(value, Placeholder) for value in (content, *map(entries.get, WEIGHT_KEYS)))
        cause = "Its model holds more than tensors, as a pickled module does. " if has_object else ""
        raise BackflowError(f"stage.checkpoint={path} holds no model's state_dict. {cause}{advice}")
    states = [item for item in map(_get_entries, _walk_values(content, set())) if _is_optimizer_state(item)]
    # A pickled optimizer has `defaults`. It is redundant beside a state_dict: some schedulers' states refer to it.
    optimizers = [state for state in states if "defaults" not in state or not isinstance(state["state"], Placeholder)]
    parameter_states = [state["state"] for state in optimizers or states]
    if any(isinstance(value, Placeholder) for value in _walk_values(parameter_states, set())):
        raise BackflowError(f"stage.checkpoint={path} holds its optimizer's state as pickled objects. {advice}")
    return ExternalCheckpoint(path, dict(weights), optimizers)


def _get_entries(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Placeholder):
        return value.entries
    return value if isinstance(value, Mapping) else {}


def _is_model_state(entries: Mapping[Any, Any]) -> bool:
    return bool(entries) and all(isinstance(value, Tensor) for value in entries.values())


def _is_optimizer_state(entries: Mapping[Any, Any]) -> bool:
    return {"state", "param_groups"} <= entries.keys()


def _walk_values(value: Any, visited_ids: set[int]) -> Iterator[Any]:
    """Yield the values at any depth: an overlooked state would silently be replaced by a new optimizer."""
    yield value
    if id(value) in visited_ids:  # config objects refer to their parents
        return
    visited_ids.add(id(value))
    if isinstance(value, argparse.Namespace):
        yield from _walk_values(vars(value), visited_ids)
    elif not _is_optimizer_state(entries := _get_entries(value)):
        for item in (*entries.values(), *(value if isinstance(value, list | tuple) else ())):
            yield from _walk_values(item, visited_ids)


def load_weights(checkpoint: ExternalCheckpoint, model: nn.Module) -> None:
    weights = checkpoint.weights
    for prefix in KEY_PREFIXES * len(KEY_PREFIXES):
        if weights.keys() != model.state_dict().keys():
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise checkpoint.make_error(f"its weights do not match the model. {str(error)[:400]}") from error
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise checkpoint.make_error("some of its weights are not finite.")


def load_optimizer_state(checkpoint: ExternalCheckpoint, optimizers: Sequence[Optimizer]) -> None:
    """Load the stored optimizer state, if any, and keep the job's hyperparameters."""
    if not checkpoint.optimizers:
        return
    if len(checkpoint.optimizers) != len(optimizers):
        raise checkpoint.make_error(f"it has {len(checkpoint.optimizers)} optimizers; expected {len(optimizers)}.")
    for stored, optimizer in zip(checkpoint.optimizers, optimizers, strict=True):
        groups = optimizer.state_dict()["param_groups"]
        # The state is matched to parameters by position, so different groups would misassign it.
        if [group["params"] for group in stored["param_groups"]] != [group["params"] for group in groups]:
            raise checkpoint.make_error("its param_groups differ from the job's. Use backflow.measure instead.")
        if any((key in stored["param_groups"][0]) != (key in groups[0]) for key in OPTIMIZER_TYPE_KEYS):
            raise checkpoint.make_error(f"its state is not {type(optimizer).__name__}'s. Set optimizer= to match.")
        optimizer.load_state_dict({"state": stored["state"], "param_groups": groups})
        for parameter, state in optimizer.state.items():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.ndim:
                    if value.shape != parameter.shape:
                        raise checkpoint.make_error(f"`{name}` has shape {value.shape}; expected {parameter.shape}.")
                    state[name] = torch.empty_like(parameter).copy_(value)  # fused steps need the same layout
            # A run without momentum stored no buffer.
            if any(group.get("momentum") for group in groups) and state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(parameter)
