"""`draw_from`: the paper's batches from a map-style Dataset."""

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import backflow

ROWS = torch.arange(200.0)
DATASET = TensorDataset(ROWS[:, None].clone(), ROWS.long() % 7)


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def get_row_indices(batch):
    return set(batch[0].flatten().floor().tolist())


def add_jitter(x):
    return x.add_(torch.rand(()) / 2)  # in place, like some real transforms


@pytest.mark.parametrize(("overlap", "shared_count"), [(0, 0), (0.35, 7), (1, 20)])
@pytest.mark.parametrize("same_classes", [False, True])
def test_batches_have_requested_overlap_and_classes(overlap, shared_count, same_classes):
    draw = backflow.draw_from(DATASET, batch_size=20, k=2, overlap=overlap, same_classes=same_classes)
    a, a_prime, b = draw(make_generator())
    assert [len(phase) for phase in (a, a_prime, b)] == [2, 2, 2]
    assert len(get_row_indices(a[0])) == len(get_row_indices(b[0])) == 20
    assert get_row_indices(a[0]) == get_row_indices(a[1]) == get_row_indices(a_prime[0])
    assert len(get_row_indices(a[0]) & get_row_indices(b[1])) == shared_count
    assert (sorted(a[0][1].tolist()) == sorted(b[0][1].tolist())) == (same_classes or overlap == 1)


def test_transforms_depend_only_on_generator_and_preserve_dataset():
    draw = backflow.draw_from(DATASET, add_jitter, add_jitter, lambda x: -x, batch_size=20)
    rng_state = torch.get_rng_state()
    a, a_prime, b = draw(make_generator())
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert len(torch.cat([x for x, _ in a + a_prime]).double().frac().unique()) > 110
    assert (b[0][0] <= 0).all()
    assert (draw.sample_batch(make_generator())[0] <= 0).all()
    torch.rand(3)
    torch.testing.assert_close(draw(make_generator()), (a, a_prime, b), rtol=0, atol=0)
    assert get_row_indices(draw(make_generator(1))[0][0]) != get_row_indices(a[0])
    assert torch.equal(DATASET.tensors[0].flatten(), ROWS)


def test_same_classes_accepts_string_labels_in_dict_subset():
    examples = Subset([{"x": row, "label": "abc"[row % 3]} for row in range(200)], range(50, 150))
    a, _, b = backflow.draw_from(examples, batch_size=10, overlap=0, same_classes=True)(make_generator())
    assert sorted(a[0]["label"]) == sorted(b[0]["label"])


@pytest.mark.parametrize(
    ("message", "dataset", "options"),
    [
        ("overlap=1.5", DATASET, {"overlap": 1.5}),
        ("k=0", DATASET, {"k": 0}),
        ("batch_size of at most 133", DATASET, {"batch_size": 150}),
        ("a length and indexing", iter(DATASET), {}),
        ("a must be a function", DATASET, {"a": 64}),
        ("Pass labels=", ROWS, {"same_classes": True}),
        ("Pass labels=", TensorDataset(ROWS, torch.zeros(200, 3)), {"same_classes": True}),
    ],
)
def test_invalid_argument_is_reported(message, dataset, options):
    with pytest.raises(backflow.BackflowError, match=message):
        backflow.draw_from(dataset, **options)
