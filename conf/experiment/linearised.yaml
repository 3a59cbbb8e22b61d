# @package _global_
# python -m backflow.run experiment=linearised
defaults:
  - override /regime: resonant_strong
  - override /break: none
  - override /metric: tv

repeats: 16
aggregate: true
linearised:
  scales: [1.0, 0.1, 0.01]  # of the branches' difference before B
