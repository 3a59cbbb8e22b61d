# @package _global_
# python -m backflow.run experiment=placebo
defaults:
  - override /regime: resonant_strong

aggregate: true
arms:
  same_draws:
    regime:
      aug_a_prime: ${regime.aug_a}
    augment:
      shared_crop: true
      shared_look: true
  redrawn:
    regime:
      aug_a_prime: ${regime.aug_a}
