"""From feature maps to points and back. Points are (y, x), on grids that run from -1 to 1 inclusive."""

import torch
from torch import Tensor

# exp(-20) is 2e-9. Far smaller values become subnormal floats, on which CPUs are many times slower.
_LOWEST_EXPONENT = -20.0


def soft_argmax(maps: Tensor, temperature: Tensor | float = 1.0) -> Tensor:
    """The expected position under each map's softmax: (B, K, H, W) to (B, K, 2)."""
    # In float32 under autocast too: bfloat16 cannot tell neighbouring pixels of a large map apart.
    weights = (maps.float().flatten(2) / temperature).softmax(-1).unflatten(2, maps.shape[2:])
    y = (weights.sum(3) * _grid(maps.shape[2], maps)).sum(2)
    x = (weights.sum(2) * _grid(maps.shape[3], maps)).sum(2)
    return torch.stack([y, x], -1)


def gaussian_maps(points: Tensor, height: int, width: int, std: Tensor | float) -> Tensor:
    """exp(-distance^2 / std^2), with no factor 2, around each point: (B, K, 2) to (B, K, H, W)."""

    def profile(centres: Tensor, size: int) -> Tensor:
        exponent = -((_grid(size, points) - centres[..., None]) / std).square()
        return exponent.clamp(min=_LOWEST_EXPONENT).exp()

    return profile(points[..., 0], height)[..., :, None] * profile(points[..., 1], width)[..., None, :]


def _grid(size: int, like: Tensor) -> Tensor:
    return torch.linspace(-1, 1, size, device=like.device)
