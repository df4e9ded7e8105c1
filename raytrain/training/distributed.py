"""The workers of one trial, and what they do together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.config.schema import ScalingConfig
from raytrain.data.batch_loader import Shard
from raytrain.training.reduction import adasum_hook, mean_hook


class DistributedContext(Shard):
    """With more than one rank, torch's default process group must hold exactly these."""

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        return bool(self.sum(torch.tensor(float(flag), device=self.device)))

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                on_device = tensor.to(self.device).contiguous()
                dist.broadcast(on_device, 0)
                tensor.copy_(on_device)

    def wrap(self, family: nn.Module, scaling: ScalingConfig) -> nn.Module:
        """The whole family is the unit: a part called from outside the wrapper would go unreduced."""
        if self.size == 1:
            return family
        wrapped = DistributedDataParallel(family, find_unused_parameters=True)
        if scaling.reduction == "adasum":
            wrapped.register_comm_hook(scaling, adasum_hook)
        elif scaling.compression or scaling.predivide:
            wrapped.register_comm_hook(scaling, mean_hook)
        return wrapped


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Deadline:
    """Passes for all ranks after the same step."""

    def __init__(self, distributed: DistributedContext, seconds: float) -> None:
        self._distributed, self._end = distributed, time.monotonic() + seconds
        self._steps = self._next_vote = 0

    def has_passed(self) -> bool:
        """Call after each step."""
        self._steps += 1
        if self._distributed.size > 1 and self._steps < self._next_vote:
            return False
        # A vote waits for every device, so they grow rarer. That overruns the time by at most a quarter.
        self._next_vote = self._steps + self._steps // 4
        return self._distributed.any(time.monotonic() > self._end)
