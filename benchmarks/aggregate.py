"""Time `python -m backflow.aggregate` on a synthetic grid of the paper's size, and on multiples of it.

python -m benchmarks.aggregate --scales 1 10
python -m benchmarks.aggregate --coverage   # how often each kind of interval covers the true mean
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.synthetic_shards import make_grid, measure_coverage

LIMIT_SECONDS, LIMIT_BYTES = 30, 10**9  # for each multiple of the paper's grid


def write_grid(out: Path, scale: int) -> int:
    datasets = ["cifar100", "imagenette", *(f"data{index}" for index in range(2 * scale - 2))]
    return len([group.write(out, diagnostics=True) for group in make_grid(datasets)])


def time_aggregate(out: Path) -> tuple[float, int, bool]:
    """Return the run time in seconds and peak resident bytes of a new process, and whether it imported torch."""
    with tempfile.TemporaryFile("w+") as stderr:
        command = [sys.executable, "-X", "importtime", "-m", "backflow.aggregate", f"out={out}"]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        stderr.seek(0)
        lines = stderr.read().splitlines()
    if status:
        sys.exit("\n".join(line for line in lines if not line.startswith("import time:")))
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak_bytes, any(line.rpartition("|")[2].strip() == "torch" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--coverage", action="store_true")
    arguments = parser.parse_args()
    if arguments.coverage:
        for repeats in (16, 128):
            coverages = [f"{kind} {coverage:.1%}" for kind, coverage in measure_coverage(repeats).items()]
            print(f"5 seeds × {repeats} repeats:", *coverages)
        return 0
    passed = True
    for scale in arguments.scales:
        with tempfile.TemporaryDirectory() as directory:
            group_count = write_grid(Path(directory), scale)
            seconds, peak_bytes, imported_torch = time_aggregate(Path(directory))
            page_bytes = (Path(directory) / "report.html").stat().st_size
        usage = f"{seconds:.1f} s, {peak_bytes / 1e9:.2f} GB, page {page_bytes / 1e6:.1f} MB"
        print(f"{group_count} groups: {usage}, torch imported: {imported_torch}")
        passed &= seconds < scale * LIMIT_SECONDS and peak_bytes < scale * LIMIT_BYTES and not imported_torch
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
