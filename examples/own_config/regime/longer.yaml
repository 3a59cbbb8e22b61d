defaults:
  - standard
  - _self_

k: 4
momentum: 0.95
