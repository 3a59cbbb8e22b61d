_target_: backflow.protocol.optimizers.adamw
weight_decay: 1.0e-2
lr_factor: 0.03  # times regime.lr
beta2: 0.999
