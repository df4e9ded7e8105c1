"""The loss terms and the tracking errors."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

FITS = ("original", "translate", "scale_translate", "affine")
# This cache is not in the family's file, where a pack would take it for state that trials share.
_UNTRAINED: WeakKeyDictionary[Any, dict[str, dict[str, float]]] = WeakKeyDictionary()


def untrained_scores(split: Any) -> dict[str, dict[str, float]]:
    """The untrained scores that are known for this split, by the model's settings."""
    return _UNTRAINED.setdefault(split, {})


def reconstruction_loss(images: Tensor, targets: Tensor) -> Tensor:
    return (images - targets).square().mean()


def velocity_loss(points: Tensor) -> Tensor:
    """The mean of (p2 - 2 p1 + p0)^2 for points (B, 3 frames, K, 2)."""
    return points.diff(n=2, dim=1).square().mean()


def constant_errors(sites: Tensor) -> Tensor:
    """The fitted error of a keypoint that never moves, which is each site's variance: (N, S, 2) to (S,)."""
    return torch.stack([_visible(site, site).double().var(0, correction=0).sum() for site in sites.unbind(1)])


def _visible(values: Tensor, site: Tensor) -> Tensor:
    """The rows in which a site (N, 2) is not hidden, which NaN marks."""
    return values[site.isfinite().all(1)]


def pair_errors(points: Tensor, sites: Tensor, fit: str) -> Tensor:
    """The mean squared distance (S, K) between sites (N, S, 2) and keypoints (N, K, 2) after a fit.

    Each pair gets its own least-squares map from keypoint to site: the identity (`original`), an offset
    (`translate`), a slope and an offset per axis (`scale_translate`), or a matrix and an offset (`affine`).
    """
    if sites.isnan().any():
        pairs = ((_visible(points, site), _visible(site, site)[:, None]) for site in sites.unbind(1))
        return torch.cat([pair_errors(*pair, fit) for pair in pairs])
    points, sites = points.double(), sites.double()
    if not points.isfinite().all():
        # Diverged weights get a score that cannot win, where the solver would raise.
        return sites.new_full((sites.shape[1], points.shape[1]), torch.nan)
    if fit != "original":
        points, sites = points - points.mean(0), sites - sites.mean(0)
    if fit in ("original", "translate"):
        return torch.stack([(points - site[:, None]).square().sum(-1).mean(0) for site in sites.unbind(1)])
    spread = torch.einsum("nki,nkj->kij", points, points) / len(points)
    shared = torch.einsum("nki,nsj->skij", points, sites) / len(points)
    if fit == "scale_translate":
        spread, shared = spread * torch.eye(2), shared * torch.eye(2)
    # The pseudo-inverse gives a slope of 0 along any direction in which a keypoint stands still.
    slopes = torch.linalg.pinv(spread, rtol=1e-12, hermitian=True) @ shared
    return (constant_errors(sites)[:, None] - (slopes * shared).sum((2, 3))).clamp(min=0)


def tracking_metrics(points: Tensor, sites: Tensor) -> dict[str, float]:
    """Each site takes its best keypoint. Every error as a mean over sites; two of them per site as well."""
    errors = {fit: pair_errors(points, sites, fit).amin(1) for fit in FITS}
    errors["constant"] = constant_errors(sites)
    metrics = {f"{name}_error": float(per_site.mean()) for name, per_site in errors.items()}
    for name in ("affine", "constant"):
        metrics |= {f"{name}_error_site{site}": error for site, error in enumerate(errors[name].tolist())}
    return metrics
