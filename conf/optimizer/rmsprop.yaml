_target_: backflow.protocol.optimizers.rmsprop
weight_decay: 1.0e-4
lr_factor: 0.03  # times regime.lr and 1 - regime.momentum
alpha: 0.99
