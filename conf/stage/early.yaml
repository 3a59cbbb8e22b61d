epochs: 3
batch_size: 128
lr: 0.1
momentum: 0.9
weight_decay: 5.0e-4
clip: 1.0
schedule: step
checkpoint: null
