"""Predict the loss gap between feedback alignment and backpropagation from early kernels, into <out>/kernel/.

examples:
  python -m backflow.kernel -m 'setting=glob(*)' aggregate=true
  python -m backflow.kernel setting.depth=3 setting.width=128 setting.horizon=80 setting.window=20 'seeds=[0,1,2]'
  python -m backflow.kernel data=digits
  python -m backflow.kernel data=npz data.path=mine.npz examples=null
"""

from collections.abc import Sequence

from backflow.cli import run_and_exit
from backflow.config.composition import Composer


def main(arguments: Sequence[str]) -> int:
    composer = Composer("backflow.kernel", "kernel", ("out", "data.path"), __doc__, arguments)
    from backflow.kernel.job import plan_kernel_jobs
    from backflow.launchers.dispatch import launch_sweep  # after parsing, so that --help is fast

    return launch_sweep(composer, plan_kernel_jobs)


if __name__ == "__main__":
    run_and_exit(main)
