"""The statistics behind advice and importance. They use ranks, so a few terrible trials decide nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from raytrain.reporting.equal_training import Comparison
from raytrain.reporting.scales import Scale
from raytrain.state.objective import Objective

# A fit needs this many residual degrees of freedom.
_MIN_DEGREES_OF_FREEDOM = 5
# From this many trials on, the fitted polynomials have a higher degree.
_MANY_TRIALS = 24
_IMPORTANCE_TRIALS = 12


def ranks(values: Sequence[float]) -> np.ndarray:
    """Ranks run from 0 for the lowest value to 1 for the highest, and equal values share one."""
    return (stats.rankdata(values) - 1) / max(len(values) - 1, 1)


def correlation(positions: Sequence[float], costs: Sequence[float]) -> tuple[float, float]:
    """Spearman's correlation, and its one-sided p-value for costs that fall as positions rise."""
    if len(set(positions)) < 2 or len(set(costs)) < 2:
        return 0.0, 0.5
    return tuple(stats.spearmanr(positions, costs, alternative="less"))


def enrichment_p_value(inside: Sequence[bool], outside: Sequence[bool]) -> float:
    """Fisher's exact test that bad outcomes, which are True, are more frequent inside than outside."""
    table = [[sum(group), len(group) - sum(group)] for group in (inside, outside)]
    return stats.fisher_exact(table, alternative="greater").pvalue


def descends_to_the_end(positions: Sequence[float], costs: Sequence[float], p_value: float) -> bool:
    """Whether costs fall as positions rise, and do not turn up again in the last quarter."""
    if correlation(positions, costs)[1] > p_value:
        return False
    ordered, quarter = ranks(costs)[np.argsort(positions, kind="stable")[::-1]], max(len(costs) // 4, 2)
    # Where many trials share the last place, they all count as the end.
    quarter = max(quarter, list(positions).count(max(positions)))
    return bool(ordered[:quarter].mean() < ordered[quarter : 2 * quarter].mean())


def trials_needed(comparison: Comparison, scales: dict[str, Scale]) -> int:
    """The number of trials that can fit every key's curve and still estimate the noise."""
    terms = sum(curve.shape[1] for curve in _curves(comparison, scales, degree=2).values())
    return max(_IMPORTANCE_TRIALS, 1 + terms + _MIN_DEGREES_OF_FREEDOM)


def importances(objective: Objective, comparison: Comparison, scales: dict[str, Scale]) -> dict[str, float]:
    """The share of the variance in rank that each key alone explains, largest first. A tie gives none."""
    rank = ranks([objective.cost(point.objective) for point in comparison.points])
    if len(set(rank)) == 1:
        return {}
    has_room = len(rank) >= max(_MANY_TRIALS, trials_needed(comparison, scales) + 2 * len(scales))
    curves = _curves(comparison, scales, degree=4 if has_room else 2)
    noise = _residual_variance(curves.values(), rank)
    effects = {
        key: max(_residual_variance((curves[other] for other in curves if other != key), rank) - noise, 0.0)
        for key in curves
    }
    total = max(noise + sum(effects.values()), 1e-12)
    return {key: effects[key] / total for key in sorted(effects, key=lambda key: -effects[key])}


def _curves(comparison: Comparison, scales: dict[str, Scale], degree: int) -> dict[str, np.ndarray]:
    curves = {}
    for key, scale in scales.items():
        values = [point.values[key] for point in comparison.points]
        # Trials in which the key is inactive are left out, since its condition's key explains those.
        active = [n for n, value in enumerate(values) if value is not None or not scale.axis.only_if]
        terms = _curve_terms(scale, [values[n] for n in active], degree)
        curves[key] = np.zeros((len(values), terms.shape[1]))
        curves[key][active] = terms - terms.mean(axis=0)
    return curves


def _residual_variance(curves: Iterable[np.ndarray], rank: np.ndarray) -> float:
    """The variance that a least-squares fit leaves, corrected for the number of its terms."""
    terms = np.column_stack([np.ones(len(rank)), *curves])
    slopes, _, independent, _ = np.linalg.lstsq(terms, rank, rcond=None)
    return float(np.sum((rank - terms @ slopes) ** 2) / (len(rank) - independent))


def _curve_terms(scale: Scale, values: list[Any], degree: int) -> np.ndarray:
    """The design matrix (trials, terms) has powers of a number's position, and dummies for other values."""
    positions = np.array([scale.position(value) for value in values])
    is_numeric = (positions >= 0) & bool(scale.numbers)
    powers = range(1, min(degree, len(set(positions[is_numeric])) - 1) + 1)
    slots = sorted(set(positions[~is_numeric]))[0 if is_numeric.any() else 1 :]
    terms = [is_numeric * (2 * positions - 1) ** power for power in powers] + [
        positions == slot for slot in slots
    ]
    return np.array(terms, float).reshape(len(terms), len(values)).T
