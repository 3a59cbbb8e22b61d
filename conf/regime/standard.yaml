k: 3
lr: 0.02
momentum: 0.9
aug_a: weak
aug_a_prime: color
aug_b: weak
overlap: 0.5
same_classes: true
