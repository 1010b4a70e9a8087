"""The global random generators. A user's environment may draw from them, as PyTorch does."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int) -> None:
    """Seed PyTorch's, NumPy's and Python's."""
    # For each kind of GPU that it has yet to wake, `torch.manual_seed` formats a traceback.
    generators = torch if torch.accelerator.is_available() else torch.default_generator
    generators.manual_seed(shortened(seed))
    np.random.seed(shortened(seed))
    random.seed(seed)


def shortened(seed: int) -> int:
    """`seed`, hashed if it has more than the 32 bits that many generators use."""
    return seed if seed < 2**32 else int(np.random.SeedSequence(seed).generate_state(1)[0])


def held_out(seed: int, stream: int = 0) -> int:
    """A seed that no training has, since theirs are under 2**32."""
    return (stream + 1) << 32 | seed


@contextmanager
def forked_rngs() -> Iterator[None]:
    """Put the generators back as they were found. It wakes no GPU."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    numpy, python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        np.random.set_state(numpy)
        random.setstate(python)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators for a while, then put them back as they were found."""
    with forked_rngs():
        seed_all(seed)
        yield
