# @package _global_
# python -m backflow.run experiment=tomography
defaults:
  - override /regime: resonant_strong
  - override /break: none
  - override /metric: tv

repeats: 16
aggregate: true
tomography:
  first: [none, weak, color, blur]
  second: [none, weak, color, blur]
arms:
  no_momentum:
    regime:
      momentum: 0.0
