# @package _global_
# python -m backflow.run experiment=demo
defaults:
  - override /dataset: digits
  - override /model: mlp

repeats: 12
batch_size: 64
probe:
  size: 500
aggregate: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      regime: standard,resonant_strong,resonant_mid,orthogonal,negative
