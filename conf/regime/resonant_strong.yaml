k: 6
lr: 0.03
momentum: 0.99
aug_a: color
aug_a_prime: blur
aug_b: weak
overlap: 1.0
same_classes: true
