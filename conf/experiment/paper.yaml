# @package _global_
# python -m backflow.run -m experiment=paper hydra/launcher=slurm
defaults:
  - override /break: [none, reset]

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset: cifar100,imagenette
      model: smallcnn,resnet18,vgg11,mobilenetv2,vit_b16
      regime: standard,resonant_strong,resonant_mid,orthogonal,negative
