"""The statistics behind advice and importance. They use ranks, so a few terrible trials decide nothing."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from raytrain.reporting.equal_training import Comparison
from raytrain.reporting.scales import Scale
from raytrain.state.objective import Objective

# A fit needs this many more trials than it has terms. With many trials, its curves have a higher degree.
_SPARE_TRIALS, _MANY_TRIALS = 5, 24
_IMPORTANCE_TRIALS = 12
# A key has no effect if the F test's p-value is above the first, and the 95% interval for the most that
# the key moves a trial stays below the second, as a share of the ranking.
_NO_EFFECT_CHANCE, _NO_EFFECT_SHARE = 0.1, 0.1


def ranks(values: Sequence[float]) -> np.ndarray:
    """From 0 for the lowest to 1 for the highest. Equal values share a rank."""
    return (stats.rankdata(values) - 1) / max(len(values) - 1, 1)


def correlation(places: Sequence[float], costs: Sequence[float]) -> tuple[float, float]:
    """Spearman's, and its one-sided p-value for costs that fall as places rise."""
    if len(set(places)) < 2 or len(set(costs)) < 2:
        return 0.0, 0.5
    return tuple(stats.spearmanr(places, costs, alternative="less"))


def descends_to_the_end(places: Sequence[float], costs: Sequence[float], chance: float) -> bool:
    """Whether costs fall as places rise, and do not turn up again in the last quarter."""
    if correlation(places, costs)[1] > chance:
        return False
    ordered, quarter = ranks(costs)[np.argsort(places, kind="stable")[::-1]], max(len(costs) // 4, 2)
    # Where many trials share the last place, they all count as the end.
    quarter = max(quarter, list(places).count(max(places)))
    return bool(ordered[:quarter].mean() < ordered[quarter : 2 * quarter].mean())


def has_no_effect(key: str, scales: dict[str, Scale], rows: list[dict[str, Any]], costs: list[float]) -> bool:
    """From a least-squares fit of the rank to a curve for each key. False if the trials cannot tell."""
    own = _curve_terms(scales[key], [row[key] for row in rows], degree=2)
    best, degree = rows[int(np.argmin(costs))], 3 if len(rows) >= _MANY_TRIALS else 2
    others = [
        _curve_terms(scales[other], [row[other] for row in rows], degree, corner=best[other])
        for other in sorted(scales.keys() - {key})
    ]
    rest = np.column_stack([np.ones(len(rows)), *others])
    spare = len(rows) - np.linalg.matrix_rank(rest) - own.shape[1]
    if not own.size or spare < _SPARE_TRIALS:
        return False
    # What the other keys explain is taken out of both sides (Frisch-Waugh).
    both = np.column_stack([own, ranks(costs)])
    both -= rest @ np.linalg.lstsq(rest, both, rcond=None)[0]
    unexplained, rank = both[:, :-1], both[:, -1]
    if np.linalg.matrix_rank(unexplained, tol=1e-8) < own.shape[1]:
        return False
    inverse = np.linalg.inv(unexplained.T @ unexplained)
    slopes = inverse @ unexplained.T @ rank
    fitted = unexplained @ slopes
    variance = max(np.sum((rank - fitted) ** 2) / spare, 1e-12)
    chance = stats.f.sf(np.sum(fitted**2) / own.shape[1] / variance, own.shape[1], spare)
    levels = np.unique(own.round(1), axis=0)
    gaps = np.array([a - b for a, b in itertools.combinations_with_replacement(levels, 2)])
    errors = np.sqrt(variance * np.einsum("ij,jk,ik->i", gaps, inverse, gaps).clip(0))
    at_most = np.max(np.abs(gaps @ slopes) + stats.t.ppf(0.975, spare) * errors)
    return bool(chance > _NO_EFFECT_CHANCE and at_most < _NO_EFFECT_SHARE)


def trials_needed(comparison: Comparison, scales: dict[str, Scale]) -> int:
    """Enough to fit every curve, and to tell the noise from what is left."""
    terms = sum(curve.shape[1] for curve in _curves(comparison, scales, degree=2).values())
    return max(_IMPORTANCE_TRIALS, 1 + terms + _SPARE_TRIALS)


def importances(objective: Objective, comparison: Comparison, scales: dict[str, Scale]) -> dict[str, float]:
    """The share of the variance in rank that each key alone explains, largest first. Empty if all tie."""
    rank = ranks([objective.cost(point.objective) for point in comparison.points])
    if len(set(rank)) == 1:
        return {}
    has_room = len(rank) >= max(_MANY_TRIALS, trials_needed(comparison, scales) + 2 * len(scales))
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
        terms = _curve_terms(scale, [values[n] for n in active], degree)
        curves[key] = np.zeros((len(values), terms.shape[1]))
        curves[key][active] = terms - terms.mean(axis=0)
    return curves


def _unexplained(curves: Iterable[np.ndarray], rank: np.ndarray) -> float:
    """The variance that a least-squares fit leaves, corrected for the number of its terms."""
    terms = np.column_stack([np.ones(len(rank)), *curves])
    slopes, _, independent, _ = np.linalg.lstsq(terms, rank, rcond=None)
    return float(np.sum((rank - terms @ slopes) ** 2) / (len(rank) - independent))


def _curve_terms(scale: Scale, values: list[Any], degree: int, corner: Any = None) -> np.ndarray:
    """(trials, terms): powers of a number's place, and an indicator for each other value but one."""
    places = np.array([scale.place(value) for value in values])
    is_numeric = (places >= 0) & bool(scale.numbers)
    powers = range(1, min(degree, len(set(places[is_numeric])) - 1) + 1)
    slots = sorted(set(places[~is_numeric]))[0 if is_numeric.any() else 1 :]
    terms = [is_numeric * (2 * places - 1) ** power for power in powers] + [places == slot for slot in slots]
    if scale.holds(corner):
        # Ranks fall to the best value and rise from it in a V, which no polynomial follows.
        terms.append(is_numeric * abs(places - scale.place(corner)))
    return np.array(terms, float).reshape(len(terms), len(values)).T
