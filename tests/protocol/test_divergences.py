import numpy as np
import pytest
import torch
from scipy.spatial import distance

from backflow.protocol.divergences import DIVERGENCES

SCIPY = {
    "tv": lambda p, q: distance.cityblock(p, q) / 2,
    "js": lambda p, q: distance.jensenshannon(p, q) ** 2,
    "hellinger": lambda p, q: distance.euclidean(np.sqrt(p), np.sqrt(q)) / 2,
}


def make_distributions(seed, classes=7):
    """From nearly uniform to so concentrated that some probabilities are exactly 0."""
    logits = torch.randn(60, classes, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    probabilities = (logits * torch.logspace(-2, 3, 60)[:, None]).softmax(-1)
    return probabilities * (probabilities > 1e-300)  # SciPy overflows on subnormal numbers


@pytest.mark.parametrize("name", DIVERGENCES)
def test_matches_scipy(name):
    p, q = make_distributions(0), make_distributions(1)
    assert (p == 0).any()
    expected = [SCIPY[name](*pair) for pair in zip(p.numpy(), q.numpy(), strict=True)]
    assert DIVERGENCES[name](p, q).tolist() == pytest.approx(expected, abs=1e-13)


@pytest.mark.parametrize("name", DIVERGENCES)
def test_is_symmetric_zero_on_equal_inputs_and_pure(name):
    divergence, p, q = DIVERGENCES[name], make_distributions(0), make_distributions(1)
    assert torch.equal(divergence(p, q), divergence(q, p))
    assert not divergence(p, p).any()
    assert torch.equal(p, make_distributions(0))
    assert torch.equal(q, make_distributions(1))


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize("seed", range(5))
def test_data_processing_inequality(name, seed):
    """The inequality on which the witness is based."""
    divergence, p, q, channel = (
        DIVERGENCES[name],
        make_distributions(0),
        make_distributions(1),
        make_distributions(seed + 2)[20:27],
    )
    assert (divergence(p @ channel, q @ channel) <= divergence(p, q) + 1e-14).all()


@pytest.mark.parametrize("name", DIVERGENCES)
def test_nan_propagates(name):
    p = make_distributions(0)
    assert DIVERGENCES[name](torch.full_like(p, torch.nan), p).isnan().all()
