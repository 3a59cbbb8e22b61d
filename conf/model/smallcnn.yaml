_target_: backflow.vision.backbones.smallcnn
batchnorm: false
