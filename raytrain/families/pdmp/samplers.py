"""The time-reversed processes, by splitting. Each takes standard normal x at times[0] to times[-1]."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .losses import normal_log_density, ratio_of
from .processes import dot, random_signs, reflect, rotate

# All points share one time t, of shape (1,).
Ratios = Callable[[Tensor, Tensor], Tensor]  # (x, t) -> (points, 2, dim)
# A trace is given the points after each step.
Trace = Callable[[Tensor], object]


def untraced(x: Tensor) -> None:
    pass


class VelocityLaw(NamedTuple):
    """q(v | x, t). The draws may come from another model than the density."""

    log_density: Callable[[Tensor, Tensor, Tensor], Tensor]  # (v, x, t) -> (points,)
    sample: Callable[[Tensor, Tensor, Generator], Tensor]  # (x, t, rng) -> v


def time_grid(horizon: float, steps: int) -> Tensor:
    """t_i = T (1 - i / N)^2: short steps near the data."""
    return horizon * torch.linspace(1, 0, steps + 1).square()


def zigzag(
    x: Tensor, times: Tensor, refresh_rate: float, rng: Generator, ratios: Ratios, trace: Trace = untraced
) -> Tensor:
    v = random_signs(x.shape, rng).to(x)
    for start, _, half in _intervals(times):
        x = x - v * half
        rate = ratio_of(ratios(x, start - half), v) * ((-v * x).relu() + refresh_rate)
        v = torch.where(_fires(rate, 2 * half, rng), -v, v)
        # A NaN rate never fires, and would pass for a model that goes straight.
        x = (x - v * half).where(~rate.isnan(), torch.nan)
        trace(x)
    return x


def rhmc(
    x: Tensor, times: Tensor, refresh_rate: float, rng: Generator, q: VelocityLaw, trace: Trace = untraced
) -> Tensor:
    v = torch.randn(x.shape, generator=rng).to(x)
    for start, _, half in _intervals(times):
        x, v = rotate(x, v, -half)
        v = _refresh(x, v, start - half, refresh_rate * 2 * half, rng, q)
        x, v = rotate(x, v, -half)
        trace(x)
    return x


def bps(
    x: Tensor, times: Tensor, refresh_rate: float, rng: Generator, q: VelocityLaw, trace: Trace = untraced
) -> Tensor:
    v = torch.randn(x.shape, generator=rng).to(x)
    for start, end, half in _intervals(times):
        v = _refresh(x, v, start, refresh_rate * half, rng, q)
        x = x - v * half
        reflected = reflect(x, v)
        ratio = (q.log_density(reflected, x, start - half) - q.log_density(v, x, start - half)).exp()
        v = torch.where(_fires((-dot(v, x)).relu() * ratio[:, None], 2 * half, rng), reflected, v)
        x = x - v * half
        v = _refresh(x, v, end, refresh_rate * half, rng, q)
        trace(x)
    return x


def _intervals(times: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each step's start, its end and half its length."""
    return [(start, end, (start - end) / 2) for start, end in pairwise(times[:, None])]


def _refresh(x: Tensor, v: Tensor, t: Tensor, exposure: Tensor, rng: Generator, q: VelocityLaw) -> Tensor:
    """Redraw v with probability 1 - exp(-exposure nu(v) / q(v | x, t))."""
    ratio = (normal_log_density(v) - q.log_density(v, x, t)).exp()
    chosen = _fires(ratio, exposure, rng)
    v = v.where(~ratio.isnan()[:, None], torch.nan)
    if chosen.any():
        v[chosen] = q.sample(x[chosen], t, rng)
    return v


def _fires(rate: Tensor, duration: Tensor, rng: Generator) -> Tensor:
    return torch.rand(rate.shape, generator=rng).to(rate) < -torch.expm1(-rate * duration)
