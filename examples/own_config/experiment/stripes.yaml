# @package _global_
# python -m backflow.run --config-dir examples/own_config experiment=stripes
defaults:
  - override /dataset: stripes
  - override /model: tiny_net
  - override /regime: longer
  - override /break: [none, halve, reset]
  - override /metric: [tv, largest_gap]

out: outputs/stripes
seeds: [0, 1, 2]
repeats: 8
batch_size: 32
probe:
  size: 256
diagnostics: false
