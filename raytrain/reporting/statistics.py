"""The statistical tests behind the advice. They work on ranks, so a few terrible trials decide nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from raytrain.reporting.scales import Scale

MIN_SPARE_TRIALS, _CUBIC_TRIALS = 5, 24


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


@dataclass(frozen=True)
class Effect:
    # The p-value of the F test that the key has none.
    chance: float
    # The upper end of a 95% interval for the most that the key moves a trial, as a share of the ranking.
    at_most: float


def effect_of(
    key: str, scales: dict[str, Scale], rows: Sequence[dict[str, Any]], costs: Sequence[float]
) -> Effect | None:
    """From a least-squares fit of the rank to a curve for each key. None if the trials cannot tell."""
    own = curve_terms(scales[key], [row[key] for row in rows], degree=2)
    best, others = rows[int(np.argmin(costs))], []
    for other in sorted(scales.keys() - {key}):
        values = [row[other] for row in rows]
        others.append(
            curve_terms(scales[other], values, 2 + (len(rows) >= _CUBIC_TRIALS), corner=best[other])
        )
    rest = np.column_stack([np.ones(len(rows)), *others])
    spare = len(rows) - np.linalg.matrix_rank(rest) - own.shape[1]
    if not own.size or spare < MIN_SPARE_TRIALS:
        return None
    # What the other keys explain is taken out of both sides (Frisch-Waugh).
    both = np.column_stack([own, ranks(costs)])
    both -= rest @ np.linalg.lstsq(rest, both, rcond=None)[0]
    unexplained, rank = both[:, :-1], both[:, -1]
    if np.linalg.matrix_rank(unexplained, tol=1e-8) < own.shape[1]:
        return None
    inverse = np.linalg.inv(unexplained.T @ unexplained)
    slopes = inverse @ unexplained.T @ rank
    fitted = unexplained @ slopes
    variance = max(np.sum((rank - fitted) ** 2) / spare, 1e-12)
    chance = stats.f.sf(np.sum(fitted**2) / own.shape[1] / variance, own.shape[1], spare)
    levels = np.unique(own.round(1), axis=0)
    gaps = np.array([a - b for a, b in itertools.combinations_with_replacement(levels, 2)])
    errors = np.sqrt(variance * np.einsum("ij,jk,ik->i", gaps, inverse, gaps).clip(0))
    return Effect(float(chance), float(np.max(np.abs(gaps @ slopes) + stats.t.ppf(0.975, spare) * errors)))


def curve_terms(scale: Scale, values: list[Any], degree: int, corner: Any = None) -> np.ndarray:
    """(trials, terms): powers of a number's place, and an indicator for each other value but one."""
    places = np.array([scale.place(value) for value in values])
    is_numeric = np.array([scale.holds(value) for value in values])
    powers = range(1, min(degree, len(set(places[is_numeric])) - 1) + 1)
    slots = sorted(set(places[~is_numeric]))[not is_numeric.any() :]
    terms = [is_numeric * (2 * places - 1) ** power for power in powers] + [places == slot for slot in slots]
    if scale.holds(corner):
        # Ranks fall to the best value and rise from it in a V, which no polynomial follows.
        terms.append(is_numeric * abs(places - scale.place(corner)))
    return np.array(terms, float).reshape(len(terms), len(values)).T
