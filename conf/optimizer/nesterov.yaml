_target_: backflow.protocol.optimizers.sgd
weight_decay: 1.0e-4
nesterov: true
