# @package _global_
# python -m backflow.run experiment=no_momentum
defaults:
  - override /regime: resonant_strong

aggregate: true
arms:
  no_momentum:
    regime:
      momentum: 0.0
