# @package _global_
# python -m backflow.run -m 'experiment=[paper,fast]'
probe:
  part: 256
precision: 0.01
# The pilot chooses how many of these seeds are used.
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29]
