#!/bin/sh
# Submits the paper's 100 groups and their report. Arguments are overrides, as in
#   launch/paper.sh out=/scratch/me/paper hydra.launcher.partition=gpu
exec python -m backflow.run -m experiment=paper hydra/launcher=slurm out=outputs/paper aggregate=true "$@"
