"""The plain diffusion model to compare with: DDPM on a cosine schedule. Times run from 0 to the horizon."""

import math
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from .samplers import Trace

_OFFSET = 0.008
# At the horizon no signal would be left, and the sampler divides by it.
_LAST_ANGLE = 0.99 * math.pi / 2


def scales(t: Tensor, horizon: float) -> tuple[Tensor, Tensor]:
    """The scales of the signal and of the noise, each (points, 1)."""
    angle = (t[:, None] / horizon + _OFFSET) / (1 + _OFFSET) * _LAST_ANGLE
    return angle.cos(), angle.sin()


def noised(x: Tensor, t: Tensor, horizon: float, rng: Generator) -> tuple[Tensor, Tensor]:
    """The points at time t, and their noise."""
    noise, (signal_scale, noise_scale) = torch.randn(x.shape, generator=rng), scales(t, horizon)
    return signal_scale * x + noise_scale * noise, noise


def sample(
    x: Tensor,
    times: Tensor,
    rng: Generator,
    predict_noise: Callable[[Tensor, Tensor], Tensor],
    limit: Tensor,
    trace: Trace,
) -> Tensor:
    """Ancestral sampling. Each estimate of the clean points is held within `limit`."""
    signals, noises = scales(times, float(times[0]))
    for now in range(len(times) - 1):
        clean = ((x - noises[now] * predict_noise(x, times[now, None])) / signals[now]).clamp(-limit, limit)
        noise = (x - signals[now] * clean) / noises[now]
        # This share of the next step's noise is carried over.
        kept = signals[now] * noises[now + 1] / (signals[now + 1] * noises[now])
        fresh = torch.randn(x.shape, generator=rng).to(x)
        x = signals[now + 1] * clean + noises[now + 1] * (kept * noise + (1 - kept**2).sqrt() * fresh)
        trace(x)
    return clean
