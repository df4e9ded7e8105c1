"""Every random draw follows from the seed and a counter, so a checkpoint needs no generator state."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(seed: int, purpose: str, counter: int = 0) -> int:
    """A 32-bit seed, the most that torch's CPU generator uses. Different counters never collide."""
    return (zlib.crc32(f"{seed}/{purpose}".encode()) + counter * 0x9E3779B1) % 2**32


def generator(seed: int, purpose: str, counter: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, purpose, counter))


def seed_globals(value: int, device: torch.device | None = None) -> None:
    """Seed what dropout, initialisers and users' augmentations draw from."""
    torch.default_generator.manual_seed(value)
    random.seed(value)
    # From one seed, NumPy and torch make the same bits, and two coin flips would always agree.
    np.random.seed(value ^ 0x5BD1E995)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(value)


def globals_state() -> tuple:
    """Changes with every draw from a global generator on the CPU."""
    _, words, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), bytes(words), position  # type: ignore[arg-type]


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leave the caller's generators as they were."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
