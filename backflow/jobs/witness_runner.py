"""The runners of witness jobs: for each seed, the missing repeats and diagnostics, saved as they finish."""

import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from backflow.engine import diagnostics
from backflow.jobs.job import RunContext, check_unchanged
from backflow.jobs.precision_job import PrecisionTargetJob
from backflow.jobs.pretrain_runner import BaseState, run_seeds
from backflow.jobs.progress import track_progress
from backflow.jobs.runtime import Runtime
from backflow.jobs.witness_job import WitnessJob
from backflow.logs import get_logger
from backflow.protocol.repeats import RepeatResult, run_repeats
from backflow.store.shards import CURVES, DIAGNOSTICS, GroupWriter, read_start_hashes
from backflow.store.sweeps import is_locked
from backflow.store.tables import ParquetTable

logger = get_logger(__name__)


def run_witness_job(job: WitnessJob, context: RunContext) -> None:
    for name, target in job.common.breaks.items():
        check_unchanged(f"break={name}", job.break_settings[name], target.get_identity())
    for name, metric in job.common.metrics.items():
        check_unchanged(f"metric={name}", job.metric_hashes[name], metric.hash_identity())
    runtime, start_hashes = Runtime(job, context), read_start_hashes(job.out, next(iter(job.groups.values())).setup)
    run_seeds(job, runtime, start_hashes, partial(_measure_seed, job, runtime))


def run_precision_job(job: PrecisionTargetJob, context: RunContext) -> None:
    if not job.pilot.is_done():
        job.pilot.run(context)
    size, target = job.choose_sample_size(), job.common.precision or 0
    logger.info("For precision=%g, the pilot sets seeds=%d and repeats=%d.", target, size.seeds, size.repeats)
    if not size.half_width <= target:  # NaN if the pilot has no usable rows
        logger.warning("These are the upper limits, and they may not reach the target: list more seeds.")
    # These bases were not submitted as separate jobs, because their number was unknown before the pilot.
    for base_job in job.get_prerequisites():
        if not is_locked(base_job.checkpoint.get_lock()):  # skip a base that another job is training
            base_job.run(context)
    job.get_current_job().run(context._replace(runs_prerequisites=True))


def _measure_seed(job: WitnessJob, runtime: Runtime, base: BaseState) -> None:
    config, seed, writer = job.common, base.seed, _BufferedWriter(job, base.columns)
    by_break = {name: by_seed[seed] for name, by_seed in job.read_progress().items()}
    stored_repeats = {name: progress.repeats for name, progress in by_break.items()}
    total = max(progress.expected_count for progress in by_break.values())
    done_count = total - max(progress.missing_count for progress in by_break.values())
    with runtime.open_engine(base.model, base.optimizers, seed) as engine:
        with track_progress(f"seed {seed}, repeats", total, done_count) as advance:
            try:
                for results in run_repeats(engine, seed, config.repeats, config.stopping, stored_repeats):
                    writer.add_results(results)
                    advance()
            finally:
                writer.flush()
        if break_names := [name for name, progress in by_break.items() if progress.needs_diagnostics]:
            sampler = runtime.task.build_sampler(max(config.regime.k, diagnostics.MAX_DEPTH))
            probe = runtime.task.build_probe(min(config.probe.size, diagnostics.PROBE_SIZE))
            tracker = track_progress(f"seed {seed}, diagnostics", diagnostics.MAX_DEPTH + 1)
            with engine.activate_witness() as witness, tracker as advance:
                witness = replace(witness, draw=sampler, probe=probe)
                rows_by_break = diagnostics.run_diagnostics(witness, config.regime.k, break_names, advance)
            for name, rows in rows_by_break.items():
                writer.write_rows(name, DIAGNOSTICS, rows)


class _BufferedWriter:
    """Flushes finished repeats if one more repeat would leave them unsaved for longer than `save_every` seconds."""

    def __init__(self, job: WitnessJob, columns: dict[str, object]) -> None:
        config = job.common.model_dump(mode="json")
        self.writers = {
            name: GroupWriter(job.out, group, config, job.families.get(group.id, ""))
            for name, group in job.groups.items()
        }
        self.table, self.columns, self.interval = job.table, columns, job.common.save_every
        self.pending = defaultdict[str, list[RepeatResult]](list)
        self.saved_at = self.added_at = time.monotonic()

    def add_results(self, results: list[RepeatResult]) -> None:
        for result in results:
            self.pending[result.break_name].append(result)
        now = time.monotonic()
        if (now - self.saved_at) + (now - self.added_at) >= self.interval:
            self.flush()
        self.added_at = time.monotonic()

    def flush(self) -> None:
        for name, results in self.pending.items():
            self.write_rows(name, CURVES, [point for result in results for point in result.points])
            self.write_rows(name, self.table, [row for result in results for row in result.rows])
        self.pending.clear()
        self.saved_at = time.monotonic()

    def write_rows(self, break_name: str, table: ParquetTable, rows: list[dict[str, Any]]) -> None:
        if rows:
            self.writers[break_name].write(table, pd.DataFrame(rows).assign(**self.columns))
