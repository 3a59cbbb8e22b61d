"""How far TF32 moves mean Δ, on the same base checkpoints and draws. See docs/gpu.md.

python -m benchmarks.tf32_effect dataset=imagenette regime=resonant_strong 'seeds=[0,1,2]' repeats=8 out=DIR
"""

import gc
from contextlib import closing

import pandas as pd
from scipy import stats

from backflow.protocol.engine import Reading, RepeatRequest
from benchmarks.speed_gpu import parse_arguments
from benchmarks.speed_workers import BREAKS, BackflowWorker, override_config, plan_job


def measure_deltas(job, device):
    for seed in job.common.seeds:
        for precision in ("tf32", "float32"):  # so the shared base is trained with TF32
            with closing(BackflowWorker(override_config(job, tf32=precision == "tf32"), device, seed)) as worker:
                requests = [RepeatRequest(repeat, BREAKS) for repeat in range(job.common.repeats)]
                for repeat, distances in enumerate(worker.engine.measure_repeats(requests)):
                    for name in BREAKS:
                        d1, d2 = (distances[Reading(name, quantity)]["tv"] for quantity in ("d1", "d2"))
                        yield {"break": name, "seed": seed, "repeat": repeat, "precision": precision, "delta": d2 - d1}
            del worker
            gc.collect()


def summarise_pairs(pairs):
    """`half_width` is that of the report's interval over seeds, and `shift_half_width` that of the paired shift."""
    seed_means, shifts = pairs["float32"].groupby("seed").mean(), pairs["tf32"] - pairs["float32"]
    half_width, shift_half_width = (stats.t.ppf(0.975, len(x) - 1) * x.sem() for x in (seed_means, shifts))
    summary = {"delta": seed_means.mean(), "half_width": half_width, "shift": shifts.mean()}
    return pd.Series(summary | {"shift_half_width": shift_half_width, "ratio": abs(shifts.mean()) / half_width})


def main():
    models, device, overrides = parse_arguments(__doc__)
    for model in models:
        rows = pd.DataFrame(measure_deltas(plan_job([*overrides, f"model={model}", "tf32=true"]), device))
        pairs = rows.pivot_table("delta", ["break", "seed", "repeat"], "precision")
        summary = pairs.groupby("break").apply(summarise_pairs)
        print(summary.rename_axis(model).to_string(float_format="{:.3g}".format), flush=True)


if __name__ == "__main__":
    main()
