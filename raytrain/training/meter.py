"""Where a run's time and memory go."""

import gc
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raytrain.state.trial import TIMERS


class Meter:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(TIMERS, 0.0)
        self.items = 0

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def collect(self) -> tuple[dict[str, float], int]:
        """Seconds by timer and items trained on, since the last call."""
        collected = self.seconds, self.items
        self.seconds, self.items = dict.fromkeys(TIMERS, 0.0), 0
        return collected


def peak_memory_bytes(device: torch.device) -> int:
    """On a GPU, the most that tensors have held. On the CPU, the process's largest resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_memory(device: torch.device) -> None:
    """Give back what an earlier model has left on a GPU, and measure the peak anew."""
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
