k: 1
lr: 0.005
momentum: 0.0
aug_a: none
aug_a_prime: none
aug_b: none
overlap: 0.0
same_classes: false
