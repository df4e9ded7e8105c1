"""How much each swept key matters: an analysis of variance of the trials' ranks."""

from collections.abc import Iterable

import numpy as np

from raytrain.reporting.comparisons import Comparison
from raytrain.reporting.scales import Scale
from raytrain.reporting.statistics import MIN_SPARE_TRIALS, curve_terms, ranks
from raytrain.state.trial import Objective

_MIN_TRIALS, _QUARTIC_TRIALS = 12, 24


def trials_needed(comparison: Comparison, scales: dict[str, Scale]) -> int:
    """Enough to fit every curve, and to tell the noise from what is left."""
    terms = sum(curve.shape[1] for curve in _curves(comparison, scales, degree=2).values())
    return max(_MIN_TRIALS, 1 + terms + MIN_SPARE_TRIALS)


def importances(objective: Objective, comparison: Comparison, scales: dict[str, Scale]) -> dict[str, float]:
    """The share of the variance that only this key explains, largest first. Nothing if all trials tie."""
    rank = ranks([objective.cost(point.objective) for point in comparison.points])
    if len(set(rank)) == 1:
        return {}
    has_room = len(rank) >= max(_QUARTIC_TRIALS, trials_needed(comparison, scales) + 2 * len(scales))
    curves = _curves(comparison, scales, degree=4 if has_room else 2)
    noise = _unexplained(curves.values(), rank)
    effects = {
        key: max(_unexplained((curves[other] for other in curves if other != key), rank) - noise, 0.0)
        for key in curves
    }
    total = max(noise + sum(effects.values()), 1e-12)
    return {key: effects[key] / total for key in sorted(effects, key=lambda key: -effects[key])}


def _curves(comparison: Comparison, scales: dict[str, Scale], degree: int) -> dict[str, np.ndarray]:
    curves = {}
    for key, scale in scales.items():
        values = [point.values[key] for point in comparison.points]
        # That a key is inactive is the effect of the key that its condition names.
        active = [n for n, value in enumerate(values) if value is not None or not scale.axis.only_if]
        terms = curve_terms(scale, [values[n] for n in active], degree)
        curves[key] = np.zeros((len(values), terms.shape[1]))
        curves[key][active] = terms - terms.mean(axis=0)
    return curves


def _unexplained(curves: Iterable[np.ndarray], rank: np.ndarray) -> float:
    """The variance that a least-squares fit leaves, corrected for the number of its terms."""
    terms = np.column_stack([np.ones(len(rank)), *curves])
    slopes, _, independent, _ = np.linalg.lstsq(terms, rank, rcond=None)
    return float(np.sum((rank - terms @ slopes) ** 2) / (len(rank) - independent))
