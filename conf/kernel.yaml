defaults:
  - common
  - _self_
  - setting: base
  - data: synthetic

seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]  # each draws the examples, the weights and the feedback
examples: 128  # N; null is every row of digits or of a file
lr: 1.0e-3  # of full-batch steps on the loss Σr²/(2N)
