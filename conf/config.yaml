defaults:
  - common
  - _self_
  - dataset: cifar100
  - model: smallcnn
  - regime: standard
  - break: [none, reset, mean]
  - stage: early
  - metric: [tv, js, hellinger]
  - optimizer: sgd
  - experiment: null

data_root: null  # where datasets are stored and downloaded; null is the user's cache directory
stage:  # for a stage file without these keys
  clip: null  # the gradient's largest global norm in base training; early and late set 1.0
  schedule: step  # or epoch: how often the cosine schedule of base training changes the learning rate
seeds: [0, 1, 2, 3, 4]  # one base checkpoint each
repeats: 128  # for each seed
batch_size: 256
probe:
  size: 2000  # held-out examples
  part: null  # how many of them each repeat samples; null for all
diagnostics: true
warmup: 0  # common steps before A
horizon: 0  # common steps after B, for the persistence and memory curves
lag: 4  # steps between the memory curve's break and its reading
stopping:
  half_width: 2.0e-4  # of TV's 95% interval; null never stops early
  after: 64
  every: 32
precision: null  # a target half-width for TV's interval; seeds and repeats are then upper limits
pilot:  # the run that estimates the variances for precision
  seeds: 5
  repeats: 4
augment:
  per_example: true  # false: one draw for the whole batch
  per_step: true  # false: all k steps see the same augmented batch
  shared_crop: false  # true: A and A′ have the same crops and flips
  shared_look: false  # true: they have the same colour factors and blur widths
normalise: true  # false: images stay in [0, 1]
shared_dropout: true  # false: each branch has its own dropout masks, so the negative control is not exactly 0
clip: 1.0  # the gradient's largest global norm; null for none
batchnorm: running  # or batch; the running statistics are never updated
dtype: float32  # or float64
amp: false  # bfloat16 autocast in the steps
tf32: false
deterministic: true
channels_last: true
tuned: true  # faster CPU implementations of the layers, which change only rounding
engine: auto  # eager, or static: CUDA graphs and concurrent repeats; auto is eager
replicas: null  # repeats in flight on the static engine; null chooses from the free GPU memory
save_every: 20  # seconds
