# @package _global_
# python -m backflow.run experiment=curriculum
defaults:
  - override /break: [none, reset]
  - override /metric: tv

regime:  # as in curriculum training, each stage samples its examples independently of the previous stage
  overlap: 0.0
  same_classes: false
repeats: 16
aggregate: true
curriculum:
  stages: [none, weak, color, blur]
  steps: 200  # in each stage
  random_orders: 4
