"""`measure`: the measurement on a user's model and optimizer during training. See docs/library.md."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from rich.progress import track as track_progress
from torch import nn
from torch.optim import Optimizer

from backflow.engine.device import use_deterministic_kernels
from backflow.engine.eager import EagerEngine
from backflow.engine.replay_check import ReplayCheckedEngine
from backflow.engine.state_guard import UserCode, preserve_training_state
from backflow.engine.trainer import Batch, GradientStep, Loss
from backflow.engine.witness import BatchSampler, DrawFunction, Witness
from backflow.errors import BackflowError
from backflow.library import step_adapter
from backflow.library.dataset_sampler import DatasetSampler
from backflow.library.logits import LogitExtractor, Predict
from backflow.library.model_adapter import compute_loss, predict_logits, predict_outputs
from backflow.library.options import MeasureOptions, Names, resolve_breaks, resolve_metrics, to_list
from backflow.library.probe_builder import Extractor, build_probe
from backflow.library.provenance import Provenance
from backflow.library.result import Result
from backflow.library.task_check import ClassificationCheck
from backflow.library.validation import check_supported
from backflow.library.values import ValueExtractor
from backflow.protocol.breaks import BreakRule
from backflow.protocol.divergences import Divergence
from backflow.protocol.horizon import Horizon
from backflow.protocol.repeats import run_repeats
from backflow.protocol.stopping import Stopping, StoredRepeats


def measure(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    draw: DrawFunction,
    probe: Any,
    *,
    repeats: int = 32,
    breaks: Names | Mapping[str, str | BreakRule] = ("none", "reset", "mean"),
    metrics: Names | Mapping[str, str | Divergence] | None = None,
    outputs: Literal["logits", "values"] | None = None,
    class_axis: int | None = None,
    loss: Loss | None = None,
    predict: Predict | None = None,
    clip: float | None = None,
    batchnorm: Literal["running", "batch"] = "batch",
    step: Callable[[Batch], object] | None = None,
    scheduler: Any = None,
    track: Any = None,
    warmup: int = 0,
    horizon: int = 0,
    lag: int = 4,
    fresh: BatchSampler | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Result:
    """Measure Δ = D2 − D1 from the current training state, and restore that state, also after an exception.

    Args:
        optimizer: One optimizer, or a list of them for the same model.
        draw: `draw(generator)` returns `(a, a_prime, b)`, three lists of batches, one batch per step. See `draw_from`.
        probe: The inputs on which predictions are compared: a tensor or a dict of tensors, or a list of batches.
        breaks: The operations on the optimizer's state before B: `none`, `reset`, `mean`, `swap`, or one of them on a
            part of the state, such as `mean_first_moment`.
        metrics: Names, or a dict of functions. The default is `tv`, `js` and `hellinger`, or `rmse` for values.
        outputs: `"values"` compares the raw outputs, and needs `loss` or `step`. `"logits"` compares their softmax.
            So does the default, after checking that the targets and the loss are those of single-label classification.
        class_axis: The axis of the classes in the logits, such as 1 for segmentation. The default is the last.
        loss: `loss(model, batch)`. The default is the model's own loss if it returns one, else cross-entropy.
        predict: `predict(model, inputs)` returns the outputs, or `(outputs, mask)`.
        clip: The maximum global norm of the gradient.
        batchnorm: The statistics that BatchNorm uses in the steps. The running ones are never updated.
        step: `step(batch)` performs one complete update, and replaces `loss` and `clip`.
        scheduler: A scheduler or a list of them, stepped after each step. With `step`, that function must step it.
        track: Other state that an update changes: modules, dicts, generators, objects with a `state_dict`.
        warmup: The number of steps before the branches split.
        horizon: The number of steps after B, over which the persistence and memory curves are measured.
        lag: The number of steps between the memory curve's break and its measurement.
        fresh: `fresh(generator)` returns a batch for `warmup` and `horizon`. The default is that of `draw_from`, else
            the first B batch of another draw.
    """
    arguments: dict[str, Any] = {"repeats": repeats, "clip": clip, "batchnorm": batchnorm, "seed": seed}
    arguments |= {"outputs": outputs, "class_axis": class_axis}
    options = MeasureOptions.from_dict(arguments | {"warmup": warmup, "horizon": horizon, "lag": lag})
    state_breaks, divergences = resolve_breaks(breaks), resolve_metrics(metrics, outputs)
    check_supported(model, to_list(optimizer))
    optimizers, schedulers = step_adapter.select_outermost(to_list(optimizer)), to_list(scheduler)
    step_adapter.check_schedulers(schedulers, optimizers, auto_step=step is None)
    _check_functions(draw=draw, loss=loss, predict=predict, step=step, fresh=fresh)
    device = next(model.parameters()).device
    extractor, task_check = _build_extractor(predict, options, device), ClassificationCheck()
    if outputs == "values" and loss is None and step is None:
        raise BackflowError('outputs="values" has no default loss. Pass loss= or step=.')

    update: Callable[[Batch], object]
    if step is None:
        default_loss = partial(compute_loss, class_axis=options.class_axis, checks_targets=outputs is None)
        checked_loss = task_check.wrap_loss(step_adapter.wrap_loss(loss or default_loss, device))
        step_adapter.check_unscaled(optimizers)
        update = GradientStep(model, optimizers, checked_loss, clip, schedulers=schedulers)
    elif loss is not None or clip is not None:
        raise BackflowError("step= performs the whole update, so loss= and clip= would be ignored. Move them into it.")
    else:
        update = task_check.wrap_step(step_adapter.UserStep(step, optimizers, device))
    tracked = step_adapter.list_tracked([*schedulers, *to_list(track)], model, optimizers)
    tracked += step_adapter.list_uncleared_gradients(model, optimizers) if step else []
    user_code = UserCode(predict, [("step", step), ("loss", loss)], tracked)
    provenance = Provenance(model, optimizers, draw, options, state_breaks, divergences)

    with (
        use_deterministic_kernels(),
        step_adapter.forbid_other_optimizers(optimizers),
        preserve_training_state(model, optimizers, update, batchnorm, user_code) as trainer,
    ):
        checked_probe, depends_on_input = build_probe(probe, extractor, trainer)
        if outputs is None and isinstance(extractor, LogitExtractor):
            task_check.trace_prediction(model, extractor, checked_probe.batches[0])
        witness = Witness(
            trainer,
            trainer.start,
            draw=trainer.manager.wrap_sampler(draw),
            fresh=trainer.manager.wrap_sampler(fresh or _get_default_sampler(draw)),
            probe=checked_probe,
            breaks=state_breaks,
            metrics=divergences,
            seed=options.seed,
            horizon=Horizon(options.horizon, options.lag),
        )
        stopping, stored = Stopping.from_dict({"half_width": None}), dict.fromkeys(state_breaks, StoredRepeats())
        measured: dict[str, Any] = {"draw": draw, "fresh": fresh, "loss": loss, "step": step, "predict": predict}
        measured |= {"scheduler": schedulers or None, "probe": [batch.batch for batch in checked_probe.batches]}
        trainer.load_state(trainer.start)
        with provenance.record_measured(model, optimizers, trainer.editor, measured, state_breaks, divergences):
            witness = witness.warm_up(options.warmup)
            engine = ReplayCheckedEngine(EagerEngine(witness, optimizers), witness)
            iterator = run_repeats(engine, options.seed, options.repeats, stopping, stored)
            by_repeat = track_progress(iterator, "repeats", options.repeats, transient=True) if progress else iterator
            results = [result for repeat_results in by_repeat for result in repeat_results]
        engine.check_replay()
        trainer.manager.check_constants()
    return Result(results, provenance, degenerate=not depends_on_input, noise_floor=engine.noise_floor)


def _build_extractor(predict: Predict | None, options: MeasureOptions, device: torch.device) -> Extractor:
    if options.outputs != "values":
        default_predict = predict_logits if options.class_axis is None else predict_outputs
        return LogitExtractor(predict or default_predict, device, options.class_axis)
    if options.class_axis is not None:
        raise BackflowError(f'class_axis={options.class_axis}: outputs="values" has no classes.')
    return ValueExtractor(predict or predict_outputs, device)


def _check_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if (function is not None or name == "draw") and not callable(function):
            raise BackflowError(f"{name} must be a function; got {type(function).__name__}.")
    if isinstance(loss := functions["loss"], nn.modules.loss._Loss):
        example = "lambda model, batch: criterion(model(batch[0]), batch[1])"
        raise BackflowError(f"loss must take (model, batch), as in {example}; got {type(loss).__name__}.")


def _get_default_sampler(draw: DrawFunction) -> BatchSampler:
    return draw.sample_batch if isinstance(draw, DatasetSampler) else lambda generator: draw(generator)[2][0]
