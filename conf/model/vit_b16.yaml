_target_: backflow.vision.backbones.vit_b16
