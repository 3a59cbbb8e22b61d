import math
import random
from decimal import Decimal

import pytest
import torch

from backflow.protocol.sampling import sample_rows


@pytest.mark.parametrize("seed", range(40))
def test_overlap_and_class_histograms(seed):
    rng = random.Random(seed)
    batch_size, classes, overlap = rng.randint(1, 100), rng.randint(2, 30), rng.choice([0, 0.29, 0.5, 0.75, 1])
    examples = rng.randint(2 * batch_size, 6 * batch_size)
    labels = torch.tensor(rng.choices(range(classes), weights=range(1, classes + 1), k=examples))
    shared = math.floor(Decimal(str(overlap)) * batch_size)
    for matched in (None, labels):
        a, b = sample_rows(seed, examples, batch_size, overlap, matched)
        assert len(set(a.tolist())) == len(set(b.tolist())) == len(a) == len(b) == batch_size
        assert len(set(a.tolist()) & set(b.tolist())) == shared

    def count_classes(rows):
        return labels[rows].bincount(minlength=classes)

    # B has fewer examples of a class than A only if that class is exhausted.
    unused_counts = count_classes(torch.arange(examples)) - count_classes(torch.cat([a, b]).unique())
    assert not unused_counts[count_classes(b) < count_classes(a)].any()


def test_rows_are_uniform_in_a_and_b():
    draws = [sample_rows(key, 20, 5, 0.4, None) for key in range(2000)]
    for rows in zip(*draws, strict=True):
        assert (torch.cat(rows).bincount() / 2000).tolist() == pytest.approx([0.25] * 20, abs=0.04)


def test_regimes_share_rows_of_a():
    labels = torch.arange(100) % 4
    assert torch.equal(sample_rows(3, 100, 10, 0, None)[0], sample_rows(3, 100, 10, 0.75, labels)[0])
