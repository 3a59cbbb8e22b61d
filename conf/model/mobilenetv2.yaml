_target_: backflow.vision.backbones.mobilenetv2
dropout: 0.2
