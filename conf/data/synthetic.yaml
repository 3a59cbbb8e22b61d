# Standard normal inputs and targets, sampled independently for each seed.
source: synthetic
inputs: 16
outputs: 4
