"""Time planning and submitting the paper's grid to SLURM, ten times that grid, and `status`.

eval "$(.ci/local-slurm up)"; python -m benchmarks.sweeps

The jobs are held, and are cancelled at the end. The data are tiny, so decoding real images is not in the times.
"""

import getpass
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from backflow.monitoring import slurm_client
from backflow.monitoring.sweep_status import read_requests
from backflow.store.shards import DIAGNOSTICS, SHARDS, GroupWriter

SUBMIT_SECONDS, STATUS_SECONDS = 30, 3  # the limits for 100 jobs


def write_toy_data(root: Path) -> None:
    """Write random images under the names, and with the class counts, of the paper's data sets."""
    for name, classes in (("cifar100", 100), ("imagenette", 10)):
        pixels = np.random.default_rng(classes).integers(0, 256, (700, 32, 32, 3), dtype=np.uint8)
        labels = np.arange(700) % classes
        np.savez(root / name, train_x=pixels[:600], train_y=labels[:600], test_x=pixels[600:], test_y=labels[600:])


def time_command(module: str, *arguments: str, expected: str) -> float:
    start = time.perf_counter()
    stdout = subprocess.check_output([sys.executable, "-m", module, *arguments], text=True)
    seconds = time.perf_counter() - start
    if expected not in stdout:
        sys.exit(f"{module} did not print {expected!r}:\n{stdout}")
    return seconds


def fill_shards(out: Path) -> None:
    """Write as many synthetic rows as the finished jobs would."""
    for job in (request.job for request in read_requests(out)[0]):
        axes = {"seed": job.common.seeds, "repeat": range(job.common.repeats), "metric": job.metric_hashes}
        rows = pd.MultiIndex.from_product(axes.values(), names=list(axes)).to_frame(index=False)
        delta = np.random.default_rng(0).normal(0, 0.02, len(rows))
        rows = rows.assign(
            run="", d1=0.2, d2=0.2 + delta, delta=delta, tv_delta=delta, status="ok", lr_scale=1.0
        ).assign(update_ratio=1.0)
        rows = rows.assign(start_hash="x", base_accuracy=0.5, base_quality="ok", device="cpu", threads=1)
        for group in job.groups.values():
            writer = GroupWriter(out, group, job.common.model_dump(mode="json"))
            writer.write(SHARDS, rows)
            writer.write(DIAGNOSTICS, rows.drop_duplicates("seed").assign(diagnostic="x", label="", k=1, value=0.0))


def cancel_jobs(out: Path) -> None:
    if arrays := {slurm_id.partition("_")[0] for slurm_id in slurm_client.query_queue(getpass.getuser(), out)}:
        slurm_client.run_command("scancel", *arrays)


def main() -> int:
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory).resolve()
        write_toy_data(root)
        grid = ["-m", "experiment=paper", "break=none,reset", f"data_root={root}", "hydra/launcher=slurm"]
        grid += ["hydra.launcher.mem_gb=1", "+hydra.launcher.additional_parameters.hold=true"]
        rates = "regime.lr=" + ",".join(str(step / 100) for step in range(1, 11))
        small, large = root / "100", root / "1000"
        try:
            small_seconds = time_command("backflow.run", *grid, f"out={small}", expected="Submitted 100 jobs")
            queued = time_command("backflow.status", f"out={small}", expected="Groups: 100 queued")
            fill_shards(small)
            done = time_command("backflow.status", f"out={small}", expected="Groups: 100 done")
            large_seconds = time_command("backflow.run", *grid, rates, f"out={large}", expected="Submitted 1000 jobs")
        finally:
            cancel_jobs(small)
            cancel_jobs(large)
    results = [
        ("plan and submit 100 jobs", small_seconds, SUBMIT_SECONDS),
        ("plan and submit 1,000 jobs", large_seconds, 10 * min(small_seconds, SUBMIT_SECONDS)),
        ("status of 100 queued groups", queued, STATUS_SECONDS),
        ("status of 100 full shards", done, STATUS_SECONDS),
    ]
    for name, seconds, limit in results:
        print(f"{name:28} {seconds:6.1f} s   limit {limit:.0f} s   {'ok' if seconds < limit else 'MISSED'}")
    return any(seconds >= limit for _, seconds, limit in results)


if __name__ == "__main__":
    sys.exit(main())
