"""Every random draw follows from the seed and a counter, so a checkpoint needs no generator state."""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np


def derive(seed: int, purpose: str, counter: int = 0) -> int:
    """A 32-bit seed, the most that torch's CPU generator uses. Different counters never collide."""
    return (zlib.crc32(f"{seed}/{purpose}".encode()) + counter * 0x9E3779B1) % 2**32


def seed_globals(value: int, device: Any = None) -> None:
    """Seed what dropout, initialisers, schedulers and users' functions draw from."""
    random.seed(value)
    # From one seed, NumPy and torch make the same bits, and two coin flips would always agree.
    np.random.seed(value ^ 0x5BD1E995)
    # The search has no need of torch, and does not load it.
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(value)
        if device is not None and device.type != "cpu":
            torch.get_device_module(device).manual_seed(value)


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leave the caller's generators as they were."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
