# @package _global_
# python -m backflow.run experiment=open_choices
# Each arm changes one setting that the paper does not specify. To add an arm: +arms.batchnorm.model.batchnorm=true.
defaults:
  - override /regime: resonant_strong
  - override /break: [none, reset]

aggregate: true
arms:
  base_batch:
    stage:
      batch_size: 256
  batch_statistics:
    batchnorm: batch
  one_draw_a_batch:
    augment:
      per_example: false
  one_draw_a_phase:
    augment:
      per_step: false
  shared_crop:
    augment:
      shared_crop: true
  epoch_schedule:
    stage:
      schedule: epoch
  no_normalisation:
    normalise: false
  independent_dropout:
    when:
      study: false
    shared_dropout: false
  random_head:
    when:
      model: vit_b16
    model:
      random_head: true
