"""How far generated points are from real ones. Both have the shape (points, dim)."""

import math

import numpy as np
from scipy.spatial import KDTree
from scipy.special import digamma, gammaln
from scipy.stats import wasserstein_distance
from torch import Tensor

# With fewer neighbours, the noise of the estimate hides a slight blur.
_NEIGHBOURS = 32
# A distance has this floor, since a generated point may equal a real one.
_LEAST_DISTANCE = 1e-6
_DIRECTIONS = 16
_CLUSTERS, _POINTS_PER_CLUSTER, _ROUNDS = 100, 20, 5
_SLOPES, _BETA = 201, 8
NAMES = ("cross_entropy", "sliced_wasserstein", "precision", "recall")


def distances(generated: Tensor, real: Tensor) -> dict[str, float]:
    if not generated.isfinite().all():
        return dict.fromkeys(NAMES, math.nan)
    sets = generated.cpu().double().numpy(), real.cpu().double().numpy()
    values = cross_entropy(*sets), sliced_wasserstein(*sets), *precision_and_recall(*sets)
    return dict(zip(NAMES, values, strict=True))


def cross_entropy(generated: np.ndarray, real: np.ndarray) -> float:
    """The real points' mean negative log density, estimated from their nearest generated neighbours.

    It is the mean of Kozachenko and Leonenko's estimates for the first few neighbours.
    """
    (count, dim), ranks = generated.shape, np.arange(1, min(_NEIGHBOURS, len(generated)) + 1)
    radii = KDTree(generated).query(real, ranks)[0].clip(min=_LEAST_DISTANCE)
    log_unit_ball = dim / 2 * math.log(math.pi) - gammaln(dim / 2 + 1)
    return float(dim * np.log(radii).mean() + log_unit_ball + digamma(count + 1) - digamma(ranks).mean())


def sliced_wasserstein(generated: np.ndarray, real: np.ndarray) -> float:
    """The mean distance along fixed directions."""
    directions = np.random.RandomState(0).standard_normal((_DIRECTIONS, real.shape[1]))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return float(np.mean([wasserstein_distance(generated @ each, real @ each) for each in directions]))


def precision_and_recall(generated: np.ndarray, real: np.ndarray) -> tuple[float, float]:
    """The best F scores at 1/8 and at 8, from both sets' shares of k-means clusters (Sajjadi et al. 2018)."""
    size = min(len(generated), len(real))
    pooled = np.concatenate([generated[:size], real[:size]])
    count = min(_CLUSTERS, max(len(pooled) // _POINTS_PER_CLUSTER, 2))
    centres = pooled[np.random.RandomState(0).permutation(len(pooled))[:count]]
    for _ in range(_ROUNDS):
        members = np.eye(len(centres))[KDTree(centres).query(pooled)[1]]
        members = members[:, members.any(axis=0)]
        centres = members.T @ pooled / members.sum(axis=0)[:, None]
    tree = KDTree(centres)
    model, data = (np.bincount(tree.query(s)[1], minlength=len(centres)) / len(s) for s in (generated, real))
    slopes = np.tan(np.linspace(0, np.pi / 2, _SLOPES + 2)[1:-1])
    precision = np.minimum(slopes[:, None] * data, model).sum(axis=1)
    recall = precision / slopes

    def best_f(beta: float) -> float:
        return float(np.max((1 + beta**2) * precision * recall / (beta**2 * precision + recall + 1e-12)))

    return best_f(1 / _BETA), best_f(_BETA)
