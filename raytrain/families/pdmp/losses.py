"""Loss terms. All the terms of one process are smallest at the same, true, ratio or density."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

# The limit keeps w^2 within float32, since an infinite term spoils the sum even at weight 0.
_MAX_LOG_RATIO = 30.0


def ratio_of(ratios: Tensor, v: Tensor) -> Tensor:
    """From (points, 2, dim), the row that serves each velocity: 0 for -1, 1 for +1."""
    return torch.where(v > 0, ratios[:, 1], ratios[:, 0])


def zigzag_terms(ratios: Tensor, v: Tensor) -> dict[str, Tensor]:
    """r estimates p(-v | x) / p(v | x) and r' its inverse. G(r) = 1 / (1 + r)."""
    r, r_flipped = ratio_of(ratios, v), ratio_of(ratios, -v)
    g, g_flipped = 1 / (1 + r), 1 / (1 + r_flipped)
    return {
        "hyvarinen": (g.square() + g_flipped.square() - 2 * g).mean(),
        "kl": (r - r_flipped.log()).mean(),
    }


def normal_log_density(v: Tensor) -> Tensor:
    return -0.5 * (v.square() + math.log(2 * math.pi)).sum(-1)


def density_terms(v: Tensor, log_q: Tensor, fresh: Tensor, log_q_fresh: Tensor) -> dict[str, Tensor]:
    """With w = nu / q, at the process's velocity `v` and at a `fresh` draw from the standard normal nu."""
    log_w, log_w_fresh = normal_log_density(v) - log_q, normal_log_density(fresh) - log_q_fresh
    w, w_fresh = log_w.clamp(max=_MAX_LOG_RATIO).exp(), log_w_fresh.clamp(max=_MAX_LOG_RATIO).exp()
    return {
        "ml": -log_q.mean(),
        "square": (w.square() - 2 * w_fresh).mean(),
        "kl": (w - log_w_fresh).mean(),
        "logistic": (softplus(log_w) + softplus(-log_w_fresh)).mean(),
    }
