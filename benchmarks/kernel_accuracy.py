"""The kernel predictors' errors on seeds, settings and data that were not used to select `curvature`.

python -m benchmarks.kernel_accuracy --out outputs/held_out   # resumes after an interruption

`curvature` was selected on the seven settings with seeds 0 to 11. The lists below were fixed before their first run.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.preprocessing import scale

from backflow.report.formatting import format_interval, format_number
from backflow.stats.kernel import ALL_SETTINGS, add_labels, select_overall, summarise_errors
from backflow.store.kernel import GAPS

GRID_SEEDS = range(1000, 1100)
CASE_SEEDS = range(2000, 2020)
# Each is a change to d=2, w=64, T=50, s=20, N=128, lr=1e-3 on synthetic data.
HELD_OUT_CASES = (
    "setting.depth=5 setting.width=48",
    "setting.width=16",
    "setting.width=256",
    "setting.horizon=100",
    "setting.horizon=200",
    "setting.window=4 setting.horizon=20",
    "examples=32",
    "examples=512",
    "lr=0.005",
    "data=digits",
    "data=digits lr=0.005 setting.depth=3",
    "data=npz data.path=diabetes.npz",
    "data=npz data.path=cancer.npz",
)
LIMITS = {"mae_ratio": 1 / 2, "bias_ratio": 1 / 3}  # `curvature` relative to `linear`, on the seven settings


def run_kernel_command(directory: Path, out: str, seeds: range, *overrides: str):
    seeds_override = f"seeds=[{','.join(map(str, seeds))}]"
    command = [sys.executable, "-m", "backflow.kernel", f"out={out}", seeds_override, *overrides]
    subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return summarise_errors(add_labels(GAPS.read_all(directory / out).rows))


def print_errors(title: str, rows) -> None:
    print(f"\n{title}: empirical gap {format_number(rows['empirical'].iloc[0])}")
    for row in rows.to_dict("records"):
        estimates = (
            f"{name} {format_number(row[name])} "
            f"{format_interval(row[f'{name}_low'], row[f'{name}_high'], signed=False)}"
            for name in ("bias", "mae", "bias_ratio", "mae_ratio")
        )
        print(f"  {row['predictor']:10}", *(f"{text:42}" for text in estimates))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("outputs/held_out"))
    directory = parser.parse_args().out
    directory.mkdir(parents=True, exist_ok=True)
    x, y = load_diabetes(return_X_y=True)
    np.savez(directory / "diabetes.npz", x=scale(x), y=scale(y))
    x, y = load_breast_cancer(return_X_y=True)
    np.savez(directory / "cancer.npz", x=scale(x), y=y)

    grid = run_kernel_command(directory, "grid", GRID_SEEDS, "-m", "setting=glob(*)")
    print_errors(f"The seven settings, {len(GRID_SEEDS)} seeds", select_overall(grid))
    compared = ["linear", "path", "curvature"]
    for setting, rows in grid[(grid["setting"] != ALL_SETTINGS) & grid["predictor"].isin(compared)].groupby("setting"):
        print_errors(setting, rows)
    for index, case in enumerate(HELD_OUT_CASES):
        rows = run_kernel_command(directory, f"case{index}", CASE_SEEDS, *case.split())
        print_errors(f"{case}, {len(CASE_SEEDS)} seeds", rows[rows["predictor"].isin([*compared, "measured"])])

    curvature = select_overall(grid).set_index("predictor").loc["curvature"]
    exceeded = [name for name, limit in LIMITS.items() if not abs(curvature[name]) <= limit]
    print(f"\nLimits exceeded: {', '.join(exceeded)}" if exceeded else "\nBoth limits hold.")
    return bool(exceeded)


if __name__ == "__main__":
    sys.exit(main())
