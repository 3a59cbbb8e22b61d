"""Keyed random draws: each is seeded from its seed, repeat and purpose, so none depends on execution order."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed for this sequence of keys, indices and purposes."""
    text = "/".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1


def make_generator(*parts: int | str) -> torch.Generator:
    """A new generator for one purpose. It is on the CPU, so that every device gets the same draws."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def seed_global_rngs(seed: int) -> None:
    """Seed the generators that dropout and users' transforms draw from."""
    # Not torch.manual_seed: that also queues a seed for a GPU that is not yet in use, which cannot be undone.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=devices, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
