_target_: backflow.protocol.optimizers.muon
weight_decay: 1.0e-2
lr_factor: 0.03  # times regime.lr
beta2: 0.999
