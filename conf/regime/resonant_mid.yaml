k: 6
lr: 0.03
momentum: 0.95
aug_a: color
aug_a_prime: blur
aug_b: weak
overlap: 0.75
same_classes: true
