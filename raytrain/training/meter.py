"""Where a run's time and memory go."""

import gc
import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from raytrain.model.devices import memory_bytes
from raytrain.state.trial import TIMERS

_GARBAGE_SHARE = 1 / 16
# The last garbage collection left this many bytes reserved on each GPU.
_in_use: Counter[torch.device] = Counter()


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
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def free_memory(device: torch.device) -> None:
    """Give back what earlier models and steps have left on a GPU, if that may be much.

    Freeing takes half a second, in which every trial of a pack stands still.
    """
    if device.type != "cpu":
        gpu = torch.get_device_module(device)
        if gpu.memory_reserved(device) - _in_use[device] > _GARBAGE_SHARE * memory_bytes(device):
            gc.collect()
            gpu.empty_cache()
            _in_use[device] = gpu.memory_reserved(device)
