"""DDP hooks that combine the workers' gradients in other ways than a plain mean."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from raytrain.config.schema import ScalingConfig
from raytrain.training.buffers import at_least_float32

_WIRE_TYPES: dict[str | None, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}
# A hook gets the settings and the process group, where None is the default group.
_State = tuple[ScalingConfig, Any]


def mean_hook(state: _State, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    scaling, group = state
    buffer, size = bucket.buffer(), dist.get_world_size()
    before = scaling.predivide or size
    wire = buffer.div_(before).to(_WIRE_TYPES.get(scaling.compression, buffer.dtype))
    reduced = dist.all_reduce(wire, group=group, async_op=True).get_future()
    # A callback also runs after a failed exchange; only `value` raises.
    return reduced.then(lambda done: buffer.copy_(done.value()[0]).mul_(before / size))


def adasum_hook(state: _State, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    scaling, group = state
    buffer = bucket.buffer()
    wire = buffer.to(_WIRE_TYPES.get(scaling.compression, buffer.dtype))
    gathered = [torch.empty_like(wire) for _ in range(dist.get_world_size())]
    sizes = [gradient.numel() for gradient in bucket.gradients()]

    def combine(done: torch.futures.Future) -> Tensor:
        done.value()
        per_tensor = zip(*(at_least_float32(flat).split(sizes) for flat in gathered), strict=True)
        return buffer.copy_(torch.cat([adasum(list(gradients)) for gradients in per_tensor]))

    return dist.all_gather(gathered, wire, group, async_op=True).get_future().then(combine)


def adasum(gradients: list[Tensor]) -> Tensor:
    """Maleki et al. 2021, pairwise: the sum of orthogonal gradients, the mean of equal ones."""
    if len(gradients) == 1:
        return gradients[0]
    half = len(gradients) // 2
    a, b = adasum(gradients[:half]), adasum(gradients[half:])
    overlap, tiny = a.dot(b), torch.finfo(a.dtype).tiny
    return (1 - overlap / (2 * a.dot(a) + tiny)) * a + (1 - overlap / (2 * b.dot(b) + tiny)) * b
