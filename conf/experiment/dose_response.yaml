# @package _global_
# python -m backflow.run experiment=dose_response
defaults:
  - override /regime: resonant_strong
  - override /break: [none, mean]

repeats: 32
diagnostics: false
aggregate: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      regime.momentum: 0,0.5,0.9,0.99
      regime.overlap: 0,0.5,1
      regime.k: 1,3,6
