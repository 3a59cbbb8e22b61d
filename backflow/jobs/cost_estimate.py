"""The estimators of a dry run: a job's seconds and peak bytes, from a few timed steps of its model on this machine."""

import itertools
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from backflow.engine.diagnostics import MAX_DEPTH, PROBE_SIZE
from backflow.jobs.cost_model import STEP_COST, UnitCosts
from backflow.jobs.job import RunContext
from backflow.jobs.precision_job import PilotJob
from backflow.jobs.pretrain_job import SetupJob
from backflow.jobs.runtime import Runtime, build_optimizers
from backflow.jobs.witness_job import WitnessJob
from backflow.logs import get_logger
from backflow.protocol.horizon import Horizon
from backflow.store.filesystem import hash_json

logger = get_logger(__name__)
TIMED_PROBE_SIZE = 500
COST_KEYS = {"model", "optimizer", "batch_size", "batchnorm", "dtype", "amp", "tf32", "channels_last", "tuned"}
_cost_cache: dict[str, tuple[UnitCosts, float]] = {}


def estimate_base(job: SetupJob, context: RunContext) -> tuple[float, float]:
    costs, peak_bytes = _get_costs(job, context)
    return costs.estimate_pretraining(job) + job.data.test_size * costs.prediction, peak_bytes


def estimate_witness_job(job: WitnessJob, context: RunContext) -> tuple[float, float]:
    if isinstance(job := job.get_current_job(), PilotJob):
        logger.info("%s: the estimate covers only its pilot, which determines the remaining work.", job.label)
    config, (costs, peak_bytes) = job.common, _get_costs(job, context)
    k, horizon, seconds = config.regime.k, Horizon(config.horizon, config.lag), 0.0
    for by_break in zip(*(by_seed.values() for by_seed in job.read_progress().values()), strict=True):
        missing_counts = sorted((progress.missing_count for progress in by_break), reverse=True)
        # The repeats that are missing for one break, those missing for two, and so on.
        for break_count, (larger, smaller) in enumerate(itertools.pairwise([*missing_counts, 0]), 1):
            seconds += (larger - smaller) * costs.estimate_repeat(k, job.repeat_probe_size, break_count, horizon)
        if break_count := sum(progress.needs_diagnostics for progress in by_break):
            seconds += estimate_diagnostics(costs, k, job.settings["probe.size"], break_count)
        if not all(progress.complete for progress in by_break):
            seconds += config.warmup * (costs.step + costs.batch)
    return seconds, peak_bytes


def estimate_diagnostics(costs: UnitCosts, k: int, probe_size: int, break_count: int) -> float:
    step_count = 2 * MAX_DEPTH + break_count * MAX_DEPTH * (MAX_DEPTH + 1) + 2 * (1 + break_count) * k
    prediction_count = 2 * (break_count * (MAX_DEPTH + 1) + 1) * min(probe_size, PROBE_SIZE)
    return step_count * costs.step + prediction_count * costs.prediction


def _get_costs(job: SetupJob, context: RunContext) -> tuple[UnitCosts, float]:
    key = hash_json([job.common.model_dump(include=COST_KEYS), job.common.stage.batch_size, context])
    if key not in _cost_cache:
        config = job.common.model_copy(update={"warmup": 0, "horizon": 0})
        runtime = Runtime(job.model_copy(update={"common": config}), context)
        costs = _measure_costs(runtime, min(TIMED_PROBE_SIZE, job.settings["probe.size"]))
        host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        is_cuda = runtime.device.type == "cuda"
        _cost_cache[key] = costs, torch.cuda.max_memory_reserved(runtime.device) if is_cuda else host_bytes
    return _cost_cache[key]


def _measure_costs(runtime: Runtime, probe_size: int) -> UnitCosts:
    def time_call(function: Callable[[], object]) -> float:
        """Return the minimum of several runs, because the first includes initialisation."""
        durations: list[float] = []
        while len(durations) < 2 or (len(durations) < 10 and sum(durations) < 1):
            start_time = time.perf_counter()
            function()
            if runtime.device.type == "cuda":
                torch.cuda.synchronize(runtime.device)
            durations.append(time.perf_counter() - start_time)
        return min(durations)

    run_base_step, base_batch_size = runtime.task.build_pretrain_step(runtime.build_model(seed=0))
    base_forward = time_call(run_base_step) / (STEP_COST * base_batch_size)
    del run_base_step  # its model must not add to the peak memory of a repeat
    model = runtime.build_model(0, runtime.dtype)
    with runtime.open_witness(model, build_optimizers(runtime.config, model), seed=0) as witness:
        witness, probe = replace(witness, draw=runtime.task.build_sampler(1)), runtime.task.build_probe(probe_size)
        trainer, steps, metrics = witness.trainer, list(witness.sample_phases(0)[0]), tuple(witness.metrics.values())
        batch = time_call(lambda: [list(phase) for phase in witness.sample_phases(0)]) / 3
        # Allocate as many states as a repeat does, so that the peak memory is that of a repeat.
        pair = trainer.advance(witness.start, steps), trainer.advance(witness.start, steps)
        end = trainer.advance(pair[0], steps, keep_states=False)
        step = time_call(lambda: trainer.advance(pair[1], steps * 2, keep_states=False)) / 2
        prediction = time_call(lambda: probe.compute_distances(trainer, end, end, metrics)) / (2 * probe_size)
    return UnitCosts(step, batch, prediction, base_forward)
