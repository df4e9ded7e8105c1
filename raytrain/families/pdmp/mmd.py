"""Maximum mean discrepancy between two sets of points, each of shape (points, dim)."""

import torch
from torch import Tensor

# A chunk of this size fits the CPU's cache.
_PAIRS_PER_CHUNK = 1 << 17


def mean_squared_distance(points: Tensor) -> float:
    """The mean over all pairs of different rows."""
    return 2 * float(points.var(0).sum())


def mmd(x: Tensor, y: Tensor, bandwidth: float) -> float:
    """The biased squared MMD under the kernel sum_{j=-2..2} exp(-|x - y|^2 / (bandwidth 2^j))."""
    return _mean_kernel(x, x, bandwidth) + _mean_kernel(y, y, bandwidth) - 2 * _mean_kernel(x, y, bandwidth)


def _mean_kernel(x: Tensor, y: Tensor, bandwidth: float) -> float:
    total = x.new_zeros((), dtype=torch.float64)
    y_norms = y.square().sum(1)
    for rows in x.split(max(1, _PAIRS_PER_CHUNK // len(y))):
        distances = (rows.square().sum(1, keepdim=True) + y_norms).addmm_(rows, y.T, alpha=-2)
        kernel = distances.div_(-4 * bandwidth).exp_()
        # Halving a Gaussian kernel's bandwidth squares it.
        total += kernel.sum()
        for _ in range(4):
            total += kernel.square_().sum()
    return float(total) / (len(x) * len(y))
