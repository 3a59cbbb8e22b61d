"""Measure back-flow: one job, or with -m one for each combination. Each writes a shard for each of its breaks.

examples:
  python -m backflow.run experiment=demo
  python -m backflow.run dataset=imagenette model=mobilenetv2 regime=resonant_strong 'seeds=[0]' repeats=16
  python -m backflow.run -m model=resnet18,vit_b16 'regime=glob(*)'
  python -m backflow.run -m experiment=paper hydra/launcher=slurm
"""

from collections.abc import Sequence

from backflow.cli import run_and_exit
from backflow.config.composition import Composer

PATH_KEYS = ("out", "data_root", "dataset.path", "stage.checkpoint")


def main(arguments: Sequence[str]) -> int:
    composer = Composer("backflow.run", "config", PATH_KEYS, __doc__, arguments)
    # Imported after parsing, so that --help is fast.
    from backflow.jobs.planning import plan_jobs
    from backflow.launchers.dispatch import launch_sweep

    return launch_sweep(composer, plan_jobs)


if __name__ == "__main__":
    run_and_exit(main)
