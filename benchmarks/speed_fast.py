"""The time that `experiment=fast` saves at equal interval width, on real data. See docs/speed.md.

python -m benchmarks.speed_fast dataset=imagenette model=mobilenetv2 regime=resonant_strong out=DIR

It runs the fast job unless it is done. Each total is then a timed repeat and base step multiplied by their counts,
because the plain loop would take hours.
"""

import sys

import numpy as np

from backflow.stats.sample_size import Variances, optimise_sample_size
from backflow.store.shards import SHARDS
from benchmarks.speed import time_interleaved
from benchmarks.speed_workers import BackflowWorker, CommandWorker, ReferenceWorker, WorkerProcess, plan_job

PAPER_SEEDS, PAPER_REPEATS = 5, 128
FULL_PROBE = ("seeds=[0]", "repeats=4", "precision=null")  # to estimate the variance that subsampling adds


def read_deltas(job):
    """TV's Δ under each break, by seed and repeat."""
    for group in job.groups.values():
        rows = SHARDS.read_rows(job.out, group.id).query("metric == 'tv' and status == 'ok'")
        yield rows[rows.seed.isin(job.common.seeds) & (rows.repeat < job.common.repeats)].set_index(
            ["seed", "run_repeats"]
        )


def estimate_variances(fast, full):
    """For each break, with a part of the probe and with all of it."""
    for sampled, exact in zip(read_deltas(fast), read_deltas(full), strict=True):
        variances = Variances.from_pilot(sampled.delta, sampled.index.get_level_values("seed"))
        sampling_variance = (sampled.delta - exact.delta).pow(2).mean()
        yield variances, variances._replace(within=max(0, variances.within - sampling_variance))


def measure_unit_seconds(fast, full):
    """(backflow, plain loop) seconds for a repeat and for a base checkpoint."""
    with WorkerProcess(BackflowWorker, fast) as backflow, WorkerProcess(ReferenceWorker, full) as baseline:
        for worker in (backflow, baseline):
            worker.time_method("warm_up")
        repeat, _ = time_interleaved((backflow, baseline), "run_repeats", lambda index: index, budget=25)
        for worker in (backflow, baseline):
            worker.time_method("start_pretraining")
            worker.time_method("run_pretraining_steps", 2)
        steps, _ = time_interleaved((backflow, baseline), "run_pretraining_steps", lambda _: 4, budget=5)
    return repeat, steps / 4 * fast.common.stage.epochs * (fast.data.train_size // fast.common.stage.batch_size)


def main(overrides):
    overrides = [*overrides, "diagnostics=false"]
    arguments = [[*overrides, "experiment=fast"], [*overrides, *FULL_PROBE]]
    with WorkerProcess(CommandWorker) as command:
        for job_arguments in arguments:
            command.time_method("run", [*job_arguments, "break=[none,reset]"])
    precision_job, full = map(plan_job, arguments)
    fast, pilot = precision_job.get_main_job(), precision_job.common.pilot
    seeds, repeats = len(fast.common.seeds), fast.common.repeats
    fast_variances, full_variances = zip(*estimate_variances(fast, full), strict=True)
    width = max(variances.half_width(seeds, repeats) for variances in fast_variances)
    repeat, base = measure_unit_seconds(fast, full)
    seconds = (seeds + pilot.seeds) * base[0] + (seeds * repeats + pilot.seeds * pilot.repeats) * repeat[0]
    print(f"fast: {seeds} seeds × {repeats} repeats and the pilot, half-width {width:.4f}, {seconds:.0f} s")

    def get_max_half_width(seed_count, repeat_count):
        return max(variances.half_width(seed_count, repeat_count) for variances in full_variances)

    required_seeds = next(
        seed_count for seed_count in range(PAPER_SEEDS, 1000) if get_max_half_width(seed_count, PAPER_REPEATS) <= width
    )
    designs = {
        "the paper's design": (PAPER_SEEDS, PAPER_REPEATS),
        "the paper's repeats, and seeds for that width": (required_seeds, PAPER_REPEATS),
        "the best design, without the cost of a pilot": optimise_sample_size(
            full_variances, width, 1000, PAPER_REPEATS, base[1] / repeat[1]
        )[:2],
    }
    for name, (seed_count, repeat_count) in designs.items():
        baseline = seed_count * np.dot([1, repeat_count], [base[1], repeat[1]])
        design = f"{seed_count} × {repeat_count}, {get_max_half_width(seed_count, repeat_count):.4f}"
        print(f"plain, {name}: {design}, {baseline:.0f} s, {baseline / seconds:.1f}×")
    print(f"One repeat: {repeat[0]:.1f} s against {repeat[1]:.1f} s, {repeat[1] / repeat[0]:.1f}×")


if __name__ == "__main__":
    main(sys.argv[1:])
