"""Training each base checkpoint once across jobs, and running a function on each seed's base."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from backflow.errors import BackflowError
from backflow.jobs import external_checkpoint
from backflow.jobs.job import RunContext, check_unchanged
from backflow.jobs.pretrain_job import PretrainJob, SetupJob
from backflow.jobs.progress import track_progress
from backflow.jobs.runtime import Runtime, build_optimizers
from backflow.logs import get_logger
from backflow.protocol.state import hash_tensors
from backflow.store.filesystem import hash_file
from backflow.store.start_hashes import check_start_hashes, format_unit
from backflow.store.sweeps import is_locked, read_attempt

logger = get_logger(__name__)


class PretrainError(BackflowError):
    """Base training failed, as by diverging. It stops the job, because the other seeds would fail too."""


class BaseState(NamedTuple):
    model: nn.Module
    optimizers: list[Optimizer]
    seed: int
    columns: dict[str, Any]  # the values that all rows measured from this base share


def run_seeds(
    job: SetupJob,
    runtime: Runtime,
    start_hashes: Mapping[str, str],
    measure: Callable[[BaseState], None],
    torch_layers: bool = False,
) -> None:
    """Call `measure` on each unfinished seed's base. A seed's `BackflowError` is raised after the other seeds ran.

    `start_hashes` identifies the checkpoints of the stored rows, which each base must match.
    """
    messages, advice = [], "Restore the old checkpoint, use other seeds, or use another `out`."
    for base_job in map(job.get_pretrain_job, job.get_unfinished_seeds()):
        try:
            base = load_base(base_job, runtime, torch_layers)
            actual = {format_unit("", base.seed): base.columns["start_hash"]}
            check_start_hashes(start_hashes, actual, str(base_job.checkpoint.path), advice)
            measure(base)
            del base  # before the next seed allocates its model
        except PretrainError:
            raise
        except BackflowError as error:
            messages.append(str(error))
    if messages:
        raise BackflowError("\n".join(dict.fromkeys(messages)))


def load_base(job: PretrainJob, runtime: Runtime, torch_layers: bool = False) -> BaseState:
    if not runtime.context.runs_prerequisites and not job.is_done():
        attempt = read_attempt(job.out, job.id)
        cause = (attempt and attempt.cause) or "its job was cancelled or killed"
        raise BackflowError(f"The {job.label} is missing: {cause}")
    _ensure_checkpoint(job, runtime)
    arrays, metadata = job.checkpoint.read()
    weights = _to_tensors(arrays)
    if _hash_weights(weights) != metadata["hash"]:
        raise BackflowError(f"{job.checkpoint.path} is corrupt: its hash has changed. Delete it to train it again.")
    quality = _get_quality(job, runtime, weights, metadata)
    model = runtime.build_model(job.seed, runtime.dtype, torch_layers)
    model.load_state_dict(weights)
    optimizers = build_optimizers(job.common, model)
    if job.common.stage.checkpoint:
        checkpoint = _read_user_checkpoint(job)
        external_checkpoint.load_optimizer_state(checkpoint, optimizers)
        state = "its optimizer state" if checkpoint.optimizers else "a new optimizer, as it has no optimizer state"
        logger.info("seed %d starts from %s with %s", job.seed, checkpoint.path, state)
    columns = {"run": "", "seed": job.seed, "device": runtime.device.type, "threads": runtime.context.threads}
    columns |= {"start_hash": metadata["hash"], "base_accuracy": metadata["accuracy"]}
    return BaseState(model, optimizers, job.seed, columns | {"base_quality": quality})


def _get_quality(job: PretrainJob, runtime: Runtime, weights: dict[str, Tensor], metadata: dict[str, Any]) -> str:
    """Evaluate a checkpoint again if it was stored as `ok` before the quality `underfit` existed."""
    if metadata["quality"] != "ok" or metadata.get("is_loss_checked") or not job.common.stage.trains_weights:
        return metadata["quality"]
    model = runtime.build_model(job.seed)
    model.load_state_dict(weights)
    return runtime.task.evaluate_model(model)[1]


def run_job(job: PretrainJob, context: RunContext) -> None:
    _ensure_checkpoint(job, Runtime(job, context))


def _ensure_checkpoint(job: PretrainJob, runtime: Runtime) -> None:
    """Train the checkpoint, or wait for the job that is training it and resume its training if it is killed."""
    if job.is_done():
        return
    if is_locked(lock := job.checkpoint.get_lock()):
        logger.info("Waiting for another job to train the %s", job.label)
    with lock:
        if not job.is_done():
            _write_checkpoint(job, runtime)


def _write_checkpoint(job: PretrainJob, runtime: Runtime) -> None:
    model, pretrainer = runtime.build_model(job.seed), None
    if job.common.stage.checkpoint:
        external_checkpoint.load_weights(_read_user_checkpoint(job), model)
    else:
        pretrainer = runtime.task.build_pretrainer(model, job.seed)
    try:
        if pretrainer:
            _train_base(job, runtime, pretrainer)
        accuracy, quality = runtime.task.evaluate_model(model)
    except BackflowError as error:
        job.checkpoint.discard_partial()
        raise PretrainError(error) from error
    weights = model.state_dict()
    metadata = {"hash": _hash_weights(weights), "accuracy": accuracy, "quality": quality, "label": job.label}
    job.checkpoint.write(_to_arrays(weights), metadata | {"is_loss_checked": True})
    logger.info("%s: held-out accuracy %.1f%%%s", job.label, 100 * accuracy, f" ({quality})" * (quality != "ok"))


def _train_base(job: PretrainJob, runtime: Runtime, pretrainer: Any) -> None:
    epoch_count, step_count, first_epoch = job.common.stage.epochs, pretrainer.steps_per_epoch, 0
    if partial := job.checkpoint.read_partial():
        pretrainer.load_state_dict(_to_tensors(partial[0]))
        first_epoch = partial[1]["epochs"]
    is_static = epoch_count and runtime.engines.try_static("base training", pretrainer.verify_capture)
    progress = track_progress(f"{job.label}, steps", max(epoch_count, 1) * step_count, first_epoch * step_count)
    with progress as advance, pretrainer.capture_steps() if is_static else nullcontext():
        if not epoch_count:
            pretrainer.calibrate_batchnorm(advance)
        for epoch in range(first_epoch, epoch_count):
            pretrainer.run_epoch(epoch, advance)
            job.checkpoint.write_partial(_to_arrays(pretrainer.state_dict()), {"epochs": epoch + 1})


def _read_user_checkpoint(job: PretrainJob) -> external_checkpoint.ExternalCheckpoint:
    path = Path(str(job.common.stage.checkpoint))
    check_unchanged(f"stage.checkpoint={path}", job.settings["stage.checkpoint"], hash_file(path))
    return external_checkpoint.read_external_checkpoint(path)


def _hash_weights(weights: dict[str, Tensor]) -> str:
    return hash_tensors(weights[name] for name in sorted(weights))


def _to_arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


def _to_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
