"""The cosine noise schedule and its two samplers. Times count from 0; -1 is the clean chunk."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

_COSINE_OFFSET = 0.008
_MAX_BETA = 0.999
_MIN_STD = 1e-3
_MAX_DRAW = 10

Denoiser = Callable[[Tensor, int], Tensor]


@lru_cache(maxsize=8)
def _on_device(values: tuple[float, ...], device: torch.device) -> Tensor:
    """A step that copies a table to the GPU cannot be captured."""
    return torch.tensor(values, device=device)


class Process:
    """DDPM on action chunks in [-1, 1]. Its samplers start from standard normal `x`."""

    def __init__(self, steps: int, predicts_noise: bool = True) -> None:
        self.steps, self.predicts_noise = steps, predicts_noise
        f = np.cos((np.linspace(0, 1, steps + 1) + _COSINE_OFFSET) / (1 + _COSINE_OFFSET) * np.pi / 2) ** 2
        betas = np.minimum(1 - f[1:] / f[:-1], _MAX_BETA)
        self.betas: list[float] = betas.tolist()
        # The last entry is the clean chunk's, at time -1.
        self.abar: list[float] = [*np.cumprod(1 - betas).tolist(), 1.0]

    def add_noise(self, chunks: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        """x_t = sqrt(abar_t) a + sqrt(1 - abar_t) z, for (B, chunk, action) and (B,)."""
        abar = _on_device(tuple(self.abar), chunks.device)[times].view(-1, 1, 1)
        return abar.sqrt() * chunks + (1 - abar).sqrt() * noise

    def clean_estimate(self, noisy: Tensor, t: int, output: Tensor) -> Tensor:
        if self.predicts_noise:
            output = noisy.sub(output, alpha=math.sqrt(1 - self.abar[t])) / math.sqrt(self.abar[t])
        return output.clamp(-1, 1)

    def posterior(self, noisy: Tensor, t: int, clean: Tensor) -> tuple[Tensor, float]:
        """The mean and variance of x_{t-1}, given x_t and the clean chunk."""
        beta, now, before = self.betas[t], self.abar[t], self.abar[t - 1]
        of_clean = beta * math.sqrt(before) / (1 - now)
        of_noisy = (1 - before) * math.sqrt(1 - beta) / (1 - now)
        return (of_clean * clean).add(noisy, alpha=of_noisy), beta * (1 - before) / (1 - now)

    def ancestral(self, network: Denoiser, x: Tensor, rng: torch.Generator) -> Tensor:
        draws = torch.randn(self.steps, *x.shape, generator=rng).clamp(-_MAX_DRAW, _MAX_DRAW).to(x.device)
        for t in reversed(range(self.steps)):
            x, variance = self.posterior(x, t, self.clean_estimate(x, t, network(x, t)))
            if t > 0:
                x = x.add(draws[t], alpha=max(math.sqrt(variance), _MIN_STD))
        return x

    def ddim(self, network: Denoiser, x: Tensor, steps: int) -> Tensor:
        """Deterministic: x_s = sqrt(abar_s) x0 + sqrt(1 - abar_s) e, with e taken from the clipped x0."""
        for t, s in pairwise([*reversed(range(0, self.steps, self.steps // steps)), -1]):
            clean = self.clean_estimate(x, t, network(x, t))
            kept = math.sqrt((1 - self.abar[s]) / (1 - self.abar[t]))
            x = (kept * x).add(clean, alpha=math.sqrt(self.abar[s]) - kept * math.sqrt(self.abar[t]))
        return x
