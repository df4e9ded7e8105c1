"""The discrete variance-preserving process of DDPM (Ho et al. 2020) and its samplers (Song et al. 2021)."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

LEVELS = 1000
# Data without noise has this time.
CLEAN = -1


class Process:
    """x_t = sqrt(abar_t) x_0 + sqrt(1 - abar_t) z for t in 0..levels-1, under evenly spaced betas."""

    def __init__(self, levels: int = LEVELS, beta_min: float = 1e-4, beta_max: float = 0.02) -> None:
        self.levels = levels
        # The last entry is the one that the time CLEAN indexes.
        self.abar = np.append(np.cumprod(1 - np.linspace(beta_min, beta_max, levels)), 1.0)

    def scales(self) -> Tensor:
        """(levels + 1, 2): the factors of x_0 and of z, indexed by time."""
        return torch.tensor(np.sqrt([self.abar, 1 - self.abar]).T, dtype=torch.float32).contiguous()

    def sampling_times(self, steps: int) -> list[int]:
        """`steps` times spread from the noisiest down to 0, then CLEAN."""
        return [*np.linspace(self.levels - 1, 0, steps).round().astype(int).tolist(), CLEAN]

    def ddim_step(
        self, noisy: Tensor, predicted_noise: Tensor, time: int, next_time: int, eta: float, noise: Tensor
    ) -> Tensor:
        """Equation 12 of Song et al. A step to CLEAN gives the estimate of x_0, which is not clipped."""
        now, then = float(self.abar[time]), float(self.abar[next_time])
        clean = (noisy - math.sqrt(1 - now) * predicted_noise) / math.sqrt(now)
        variance = eta**2 * (1 - then) / (1 - now) * (1 - now / then)
        kept = math.sqrt(1 - then - variance)
        return math.sqrt(then) * clean + kept * predicted_noise + math.sqrt(variance) * noise

    def sample(
        self,
        predict_noise: Callable[[Tensor, Tensor], Tensor],
        draw_noise: Callable[[], Tensor],
        steps: int,
        eta: float,
    ) -> Tensor:
        """DDIM. With a step per level and eta 1, it is the ancestral sampler."""
        images = draw_noise()
        for time, next_time in pairwise(self.sampling_times(steps)):
            times = torch.full((len(images),), time, device=images.device)
            images = self.ddim_step(images, predict_noise(images, times), time, next_time, eta, draw_noise())
        return images
