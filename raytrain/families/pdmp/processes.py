"""The forward processes, simulated exactly on the CPU. Each leaves the standard normal law of x unchanged.

Positions and velocities have shape (points, dim), times (points,). Every round draws full-size tensors and
nothing is drawn after the last, so a row's path does not depend on the other rows.
"""

import torch
from torch import Generator, Tensor


def event_time(a: Tensor, b: Tensor | float, exponential: Tensor) -> Tensor:
    """When an event of rate max(0, a + b s) first fires, given a unit exponential draw."""
    return ((a.relu().square() + 2 * b * exponential).sqrt() - a) / b


def reflect(x: Tensor, v: Tensor) -> Tensor:
    """v - 2 (v.x) x / |x|^2, and v itself at the origin."""
    direction = torch.nn.functional.normalize(x, dim=1)
    return v - 2 * dot(v, direction) * direction


def rotate(x: Tensor, v: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Hamiltonian motion in the potential |x|^2 / 2."""
    cos, sin = angle.cos(), angle.sin()
    return x * cos + v * sin, v * cos - x * sin


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def random_signs(shape: torch.Size, rng: Generator) -> Tensor:
    return torch.randint(2, shape, generator=rng) * 2.0 - 1


def zigzag(x: Tensor, t: Tensor, refresh_rate: float, rng: Generator) -> tuple[Tensor, Tensor]:
    """Each coordinate moves at unit speed and turns at rate max(0, v x) + refresh_rate."""
    v = random_signs(x.shape, rng)
    remaining = t[:, None].expand_as(x)
    while remaining.any():
        for_turn, for_refresh = _exponential((2, *x.shape), rng)
        # fmin ignores NaN, so that the loop ends whatever x holds.
        step = event_time(v * x, 1, for_turn).fmin(for_refresh / refresh_rate).minimum(remaining)
        x = x.addcmul(v, step)
        remaining = remaining - step
        v = torch.where(remaining > 0, -v, v)
    return x, v


def rhmc(x: Tensor, t: Tensor, refresh_rate: float, rng: Generator) -> tuple[Tensor, Tensor]:
    """Randomised Hamiltonian Monte Carlo: rotations, with v redrawn at `refresh_rate`."""
    v = torch.randn(x.shape, generator=rng)
    remaining = t[:, None]
    while remaining.any():
        step = (_exponential(remaining.shape, rng) / refresh_rate).minimum(remaining)
        x, v = rotate(x, v, step)
        remaining = remaining - step
        v = torch.where(remaining > 0, torch.randn(x.shape, generator=rng), v)
    return x, v


def bps(x: Tensor, t: Tensor, refresh_rate: float, rng: Generator) -> tuple[Tensor, Tensor]:
    """The bouncy particle sampler: straight lines, reflections at rate max(0, v.x), and redraws of v."""
    v = torch.randn(x.shape, generator=rng)
    remaining = t[:, None]
    while remaining.any():
        for_bounce, for_refresh = _exponential((2, *remaining.shape), rng)
        bounce, refresh = event_time(dot(v, x), dot(v, v), for_bounce), for_refresh / refresh_rate
        step = bounce.fmin(refresh).minimum(remaining)
        x = x.addcmul(v, step)
        remaining = remaining - step
        jumped = torch.where(bounce < refresh, reflect(x, v), torch.randn(x.shape, generator=rng))
        v = torch.where(remaining > 0, jumped, v)
    return x, v


def _exponential(shape: tuple[int, ...], rng: Generator) -> Tensor:
    return torch.rand(shape, generator=rng).neg_().log1p_().neg_()


FORWARD = {"zigzag": zigzag, "rhmc": rhmc, "bps": bps}
