_target_: backflow.vision.backbones.mlp
