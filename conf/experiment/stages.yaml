# @package _global_
# python -m backflow.run experiment=stages
defaults:
  - override /regime: resonant_strong

aggregate: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      stage: init,early,late
