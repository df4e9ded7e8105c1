"""Moving fields between physical units and the network's range, and the obstacle mask."""

import torch
from torch import Tensor, nn


def field_statistics(fields: Tensor) -> Tensor:
    """Fields (B, channels, H, W) to their minima, maxima, means and mean squares, (4, B, channels)."""
    values = fields.flatten(2).double()
    return torch.stack([values.amin(2), values.amax(2), values.mean(2), values.square().mean(2)])


class Scaling(nn.Module):
    """(x - centre) / spread, per channel. It returns new tensors, so raw fields stay raw."""

    centre: Tensor
    spread: Tensor

    def __init__(self, centre: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre.float().view(-1, 1, 1))
        # A constant channel, such as v in a straight channel, has no spread.
        self.register_buffer("spread", torch.where(spread > 0, spread, 1).float().view(-1, 1, 1))

    @classmethod
    def min_max(cls, low: Tensor, high: Tensor) -> "Scaling":
        return cls((high + low) / 2, (high - low) / 2)

    @classmethod
    def fitted(cls, statistics: list[Tensor], standardize: bool) -> "Scaling":
        """To mean 0 and standard deviation 1, or else to [-1, 1], given each batch's `field_statistics`."""
        low, high, means, squares = torch.cat(statistics, dim=1)
        if not standardize:
            return cls.min_max(low.amin(0), high.amax(0))
        mean = means.mean(0)
        return cls(mean, (squares.mean(0) - mean.square()).clamp(min=0).sqrt())

    def forward(self, fields: Tensor) -> Tensor:
        return (fields - self.centre) / self.spread

    def undo(self, scaled: Tensor) -> Tensor:
        return scaled * self.spread + self.centre


def outside_obstacles(flow: Tensor, raw_sdf: Tensor) -> Tensor:
    return torch.where(raw_sdf > 0, flow, 0)
