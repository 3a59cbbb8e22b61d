#!/bin/sh
# Submits two tiny jobs that need no download, to test a cluster's settings. Arguments are overrides.
exec python -m backflow.run -m dataset=digits model=mlp regime=resonant_strong,negative 'seeds=[0,1]' repeats=4 \
    batch_size=64 probe.size=200 hydra/launcher=slurm out=outputs/smoke aggregate=true "$@"
