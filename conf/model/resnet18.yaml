_target_: backflow.vision.backbones.resnet18
