"""Independent random streams, each named by a seed and a purpose."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


def derive_seed(*labels: int | str) -> int:
    """Returns a 32-bit seed that depends only on `labels`, such as a run's seed and a purpose."""
    return int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:4], "little")


def generator(*labels: int | str) -> torch.Generator:
    """Returns a generator seeded by `labels`. It is on the CPU, so every device gets the same draws."""
    return torch.Generator().manual_seed(derive_seed(*labels))


@contextmanager
def seed_global_rng(*labels: int | str) -> Iterator[None]:
    """Seeds torch's global generators from `labels`, as dropout needs, and restores their state on exit."""
    seed = derive_seed(*labels)
    # torch.manual_seed would queue work for every kind of device, at a millisecond a call. Until CUDA is in
    # use, it has no generators.
    generators = [torch.default_generator, *torch.cuda.default_generators]
    with ExitStack() as exit_stack:
        for rng in generators:
            exit_stack.callback(rng.set_state, rng.get_state())
            rng.manual_seed(seed)
        if torch.backends.mps.is_available():
            exit_stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield
