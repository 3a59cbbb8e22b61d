k: 6
lr: 0.03
momentum: 0.99
aug_a: color
aug_a_prime: blur
aug_b: blur
overlap: 0.0
same_classes: false
