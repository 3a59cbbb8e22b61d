"""Send SIGKILL at random times to jobs that run concurrently, and check the files after each.

python -m benchmarks.kills --kills 50

Two of the three jobs write the same shards, and two need the same base checkpoint. The first fifth of the signals
arrive during planning and base training. The others are sent once their job is measuring and saving repeats.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

import backflow
from backflow import run
from backflow.monitoring.sweep_status import read_sweep_status
from backflow.protocol.divergences import tv
from backflow.store.arrays import read_arrays
from backflow.store.shards import SHARDS

SAVE_EVERY = 0.25
TOY = ["dataset=digits", "model=mlp", "+model.width=16", "stage.epochs=3", "break=none", "metric=tv", "threads=1"]
TOY += ["batch_size=16", "probe.size=32", "diagnostics=false", "stopping.half_width=null", f"save_every={SAVE_EVERY}"]
TOY += ["metrics.tv._target_=benchmarks.kills.logged_tv"]
JOBS = [("standard", 0), ("standard", 1), ("orthogonal", 0)]
PRELOAD = ["backflow.run", "backflow.launchers.dispatch", "backflow.jobs.planning", "backflow.jobs.witness_runner"]
PRELOAD += ["backflow.vision.task", "backflow.vision.task_spec", "backflow.monitoring.results"]
PRELOAD += ["backflow.vision.backbones", "torch._dynamo"]  # so that a restart is fast


def logged_tv(p: Tensor, q: Tensor) -> Tensor:
    """Return TV, and log the time of each call on the probe: for D1, and for D2 at the end of a repeat."""
    if len(p) == 32:
        with Path(os.environ["KILLS_CALL_LOG"]).open("a") as call_log:
            call_log.write(f"{time.time()}\n")
    return tv(p, q)


def run_job(arguments: list[str], call_log: Path) -> None:
    os.environ["KILLS_CALL_LOG"] = str(call_log)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(run.main(arguments))


@dataclass
class RestartableJob:
    """One job, which is started again after each kill."""

    out: Path
    regime: str
    seed: int
    stored_count: int = 0  # the number of stored repeats when the process started
    process: Any = field(init=False)

    @property
    def call_log(self) -> Path:
        return self.out.with_name(f"{self.out.name}-{self.regime}-{self.seed}")

    def start(self, repeats: int) -> None:
        self.call_log.write_text("")
        overrides = [f"regime={self.regime}", f"seeds=[{self.seed}]", f"repeats={repeats}", f"out={self.out}"]
        context = multiprocessing.get_context("forkserver")
        self.process = context.Process(target=run_job, args=(TOY + overrides, self.call_log))
        self.process.start()

    def kill(self) -> tuple[str, float, float]:
        """Return the job's phase, the age of the oldest finished repeat that is lost, and the bound on that age."""
        require(self.process.is_alive(), "a job exited before it was killed")
        kill_time = time.time()
        self.process.kill()
        self.process.join()
        rows = read_checked_rows(self.out)
        stored = int(((rows.regime == self.regime) & (rows.seed == self.seed)).sum())
        end_times = [float(line) for line in self.call_log.read_text().splitlines()[1::2]]
        require(0 <= stored - self.stored_count <= len(end_times), "the stored repeat count is out of range")
        lost, self.stored_count = end_times[stored - self.stored_count :], stored
        if not end_times:
            trained = len(list(self.out.glob("checkpoints/[!.]*"))) == len({seed for _, seed in JOBS})
            return "starting" if trained else "before the bases were trained", 0, 0
        # A job saves between repeats, so the bound adds the longest repeat, including its saving.
        longest = max(later - earlier for earlier, later in zip(end_times, [*end_times[1:], kill_time], strict=True))
        return "measuring or saving", kill_time - lost[0] if lost else 0, SAVE_EVERY + longest


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {message}")


def read_checked_rows(out: Path) -> pd.DataFrame:
    """Read every visible file and return the shards' rows. A corrupt file raises."""
    for path in (*out.glob("checkpoints/[!.]*"), *out.glob("data/[!.]*")):
        read_arrays(path)
    status = read_sweep_status(out)
    is_corrupt = status.problems or status.rows.cause.str.contains("corrupt").any()
    require(not is_corrupt, "a record or a shard is corrupt")
    if not any(out.glob("shards/[!.]*")):
        return SHARDS.make_empty_frame()
    rows = pd.concat(SHARDS.read_file(path)[0].to_pandas() for path in out.glob("shards/[!.]*"))
    require(not rows.duplicated(list(SHARDS.key)).any(), "a row is duplicated")
    return rows


def run_to_completion(jobs: list[RestartableJob], repeats: int) -> pd.DataFrame:
    for job in jobs:
        job.start(repeats)
    for job in jobs:
        job.process.join()
        require(job.process.exitcode == 0, "a job failed")
    return backflow.load(jobs[0].out)


def run_stress_test(directory: Path, kills: int, rng: random.Random) -> None:
    jobs, phase_counts, oldest = [RestartableJob(directory / "killed", *key) for key in JOBS], Counter[str](), 0.0
    try:
        for job in jobs:
            job.start(repeats=10**6)
        for kill in range(kills):
            job = rng.choice(jobs)
            while kill >= kills // 5 and job.process.is_alive() and not job.call_log.read_text():
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 1))
            phase, age, bound = job.kill()
            require(age <= bound, f"a repeat that had been finished for {age:.2f} s was lost")
            phase_counts[phase], oldest = phase_counts[phase] + 1, max(oldest, age)
            job.start(repeats=10**6)
    finally:
        for job in jobs:
            job.process.kill()
            job.process.join()
    repeats = int(read_checked_rows(directory / "killed").repeat.max()) + 2
    rows = run_to_completion(jobs, repeats)
    expected = run_to_completion([RestartableJob(directory / "uninterrupted", *key) for key in JOBS], repeats)
    require(len(rows) == len(JOBS) * repeats and rows.equals(expected), "the rows differ from an uninterrupted run's")
    print(f"{kills} kills: " + ", ".join(f"{count} {phase}" for phase, count in phase_counts.items()))
    print(f"no corrupt file and no duplicate row; all {len(rows)} rows equal an uninterrupted run's")
    print(f"oldest finished repeat that was lost: {oldest:.2f} s, with save_every={SAVE_EVERY}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(PRELOAD)
    with tempfile.TemporaryDirectory() as directory:
        run_stress_test(Path(directory), options.kills, random.Random(options.seed))


if __name__ == "__main__":
    main()
