"""Image data sets, augmentations, backbones and base training."""
