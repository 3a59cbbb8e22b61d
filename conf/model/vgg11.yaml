_target_: backflow.vision.backbones.vgg11
batchnorm: true
