"""What the model of the curves makes of a sweep's state: good ranges, room to improve, misleading proxies.

The model is fitted anew to the stored curves, so this serves every search and every stored sweep.
"""

import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import scipy

from raytrain.config.schema import DECAY
from raytrain.config.typed import is_number
from raytrain.search.curve_model.curves import Rows, mid_ranks, scored
from raytrain.search.curve_model.features import Features
from raytrain.search.curve_model.gaussian_process import (
    GaussianProcess,
    Observations,
    Points,
    fitted_parameters,
    prior_parameters,
)
from raytrain.search.curve_model.proposals import log_improvement
from raytrain.search.curve_model.warm_start import stored_curves
from raytrain.search.dimensions import Choice, DecayRange, Dimension, Range
from raytrain.search.space import Params, Space
from raytrain.state.spec import Axis
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial

# A fit costs the cube of its rows. So it takes the best trials, the first ones, which are spread out, and an
# even sample of all.
_BEST, _FIRST, _SAMPLED = 30, 20, 50
_FEWEST_TRIALS, _FOLDS = 5, 8
# The model must predict trials that it has not seen at this one-sided p-value, or it makes no claim.
# Unless that is sure, the test is repeated with parameters that have not seen them either.
_P_VALUE, _SURE_P_VALUE, _REPEATED_P_VALUE = 0.003, 1e-5, 0.05
# Each key is varied over this many values, with the other keys as in each of so many leading trials.
_GRID, _LEADERS = 41, 5
# A value is good unless it is worse than the best by a deviation and this margin, since ranks magnify
# the small gaps among the leaders.
_MARGIN = 0.5
# Costs are tied within this share of the gap between the best trial and the median one.
_TIED_SHARE = 0.1
# A key with a smaller share of all effects is given its whole range, since chance can look like that much.
_LEAST_EFFECT = 0.05
# From this share on, or among more trials than these, an effect needs no further proof.
_SURE_EFFECT, _ENOUGH_TRIALS = 0.4, 50
# More trials are unlikely to help below the first promise, and likely above the second.
_LOW_PROMISE, _HIGH_PROMISE = 0.005, 0.035
# A value is away from a good range if it lies this share of the key's range beyond it. Noise moves
# a winner by less, and the deviations of a few full-size trials do not show that.
_AWAY_SHARE = 1 / 8
# The full size contradicts a proxy by this many deviations, or by ranking against it at this p-value.
_CLEAR_DEVIATIONS, _CONTRARY_P_VALUE = 2, 0.05
_AGREEING_P_VALUE = 0.2


@dataclass(frozen=True)
class GoodRange:
    """The values of one key that the trials do not show to be worse than the best."""

    # The good part of the key's range, if it has one, and the good ones among its listed values.
    ends: tuple[float, float] | None
    options: list[Any]
    is_everything: bool
    # The model expects the best score at this value.
    best: Any
    # This is the key's share of what all keys do to the score around the leading trials.
    effect: float


class _Slices(NamedTuple):
    """The leading trials with each value of one key. The arrays have the shape (leaders, values, ...)."""

    values: list[Any]
    places: np.ndarray
    means: np.ndarray
    deviations: np.ndarray


class Fit:
    """The model of one size's trials. Its scores are normal quantiles of ranks, and lower is better."""

    def __init__(
        self, rows: Rows, values: list[Params], dimensions: dict[str, Dimension], trial_count: int
    ) -> None:
        """`values` belong to the trials of `rows`, which may be only some of the sweep's `trial_count`."""
        self._values, self._dimensions, self._trial_count = values, dimensions, trial_count
        self._features = _features(dimensions)
        self._places = np.array([self._place(each) for each in values])
        self._owners, self._times, self._scores = scored(rows)
        seen = self._observations(self._places)
        self._parameters = self._fitted(seen)
        self._process = GaussianProcess(seen, self._parameters)
        self._order = np.argsort(self._process.of_trials[0], kind="stable")

    def _fitted(self, seen: Observations) -> np.ndarray:
        return fitted_parameters(seen, *prior_parameters(len(self._dimensions)))

    def _place(self, values: Params) -> np.ndarray:
        return self._features.of_params(values)[1]

    def _observations(self, places: np.ndarray, kept: np.ndarray | slice = slice(None)) -> Observations:
        columns = self._owners[kept], self._times[kept], self._scores[kept]
        return Observations(_points(places), self._features.keys, *columns)

    def forecast(self, settings: list[Params]) -> tuple[np.ndarray, np.ndarray]:
        """The means and the deviations of their final scores."""
        return self._process.of_new(_points(np.array([self._place(values) for values in settings])))

    @property
    def favourite(self) -> Params:
        """The values of the trial that the model expects most of."""
        return self._values[self._order[0]]

    @cached_property
    def is_telling(self) -> bool:
        """Whether the model ranks trials better than chance when it has not seen them."""
        p_value = self._p_value(self._held_out)
        if _SURE_P_VALUE < p_value <= _P_VALUE:
            # The parameters have seen all trials, which lets noise pass several times too often.
            return self._p_value(self._cross_validated(self._places, None)) <= _REPEATED_P_VALUE
        return p_value <= _P_VALUE

    @cached_property
    def _held_out(self) -> np.ndarray:
        return self._cross_validated(self._places, self._parameters)

    def _cross_validated(self, places: np.ndarray, parameters: np.ndarray | None) -> np.ndarray:
        """Each trial's forecast by the others. Without parameters, each fold fits its own."""
        folds, forecasts = np.arange(len(places)) % _FOLDS, np.zeros(len(places))
        for fold in np.unique(folds):
            seen = self._observations(places, folds[self._owners] != fold)
            process = GaussianProcess(seen, self._fitted(seen) if parameters is None else parameters)
            forecasts[folds == fold] = process.of_new(_points(places[folds == fold]))[0]
        return forecasts

    def _matters(self, key: str, effect: float) -> bool:
        """A key with a middling effect must improve the forecasts by half a standard error."""
        if not _LEAST_EFFECT <= effect < _SURE_EFFECT or len(self._places) > _ENOUGH_TRIALS:
            return effect >= _LEAST_EFFECT
        places = self._places * (self._features.keys != list(self._dimensions).index(key))
        without = self._cross_validated(places, self._fitted(self._observations(places)))
        last = self._scores[np.flatnonzero(np.diff(self._owners, append=-1))]
        gains = np.square(without - last) - np.square(self._held_out - last)
        return gains.mean() > gains.std() / math.sqrt(len(gains)) / 2

    def _p_value(self, forecasts: np.ndarray) -> float:
        """Of the trials' order being that of their forecasts by chance, at the first rung or at the end."""
        moments = [self._times == time for time in {self._times.min(), self._times.max()}]
        found = [_trend_p_value(forecasts[self._owners[now]], self._scores[now]) for now in moments]
        return min(found) * len(found)

    def good_ranges(self, winner: Params) -> dict[str, GoodRange]:
        """The key with the largest effect comes first. A range always holds the winner's value."""
        effects = {key: each.means.var(axis=1).mean() for key, each in self._slices.items()}
        total = sum(effects.values()) or 1
        return {
            key: self._good_range(key, effects[key] / total, [winner[key]] if key in winner else [])
            for key in sorted(effects, key=lambda key: -effects[key])
        }

    @cached_property
    def _slices(self) -> dict[str, _Slices]:
        found = {}
        for number, (key, dimension) in enumerate(self._dimensions.items()):
            if leaders := [n for n in self._order if key in self._values[n]][:_LEADERS]:
                values, own = _grid(dimension), _features({key: dimension})
                places = np.repeat(self._places[leaders, None], len(values), axis=1)
                places[:, :, self._features.keys == number] = [own.of_params({key: v})[1] for v in values]
                moments = (
                    each.reshape(len(leaders), -1)
                    for each in self._process.of_new(_points(np.vstack([*places])))
                )
                found[key] = _Slices(values, places, *moments)
        return found

    def _good_range(self, key: str, effect: float, kept: list[Any]) -> GoodRange:
        (values, _, means, deviations), axis = self._slices[key], self._dimensions[key].axis()
        best = np.unravel_index(means.argmin(), means.shape)
        is_good = (means - means[best] - _MARGIN <= np.hypot(deviations, deviations[best])).any(axis=0)
        is_good |= is_good.all() or not self._matters(key, effect)
        good = [*compress(values, is_good), *kept]
        inner = [v for v in good if axis.low is not None and is_number(v) and v not in axis.options]
        ends = (min(inner), max(inner)) if inner else None
        options = [option for option in axis.options if option in good]
        if axis.low is None or not ends:
            return GoodRange(
                None, options, axis.low is None and options == axis.options, values[best[1]], effect
            )
        grid = [value for value in values if value not in axis.options]
        ends = _rounded(ends[0], grid, math.floor), _rounded(ends[1], grid, math.ceil)
        is_everything = options == axis.options and ends[0] <= grid[0] and ends[1] >= grid[-1]
        return GoodRange(ends, options, is_everything, values[best[1]], effect)

    def would_more_trials_help(self) -> bool | None:
        """Whether as many trials again are likely to find a better model. None if it is a toss-up.

        The promise is the best expected improvement of untried values, over the trials per key. Ranks magnify
        ever smaller gaps as trials crowd around the best, and that division allows for it.
        """
        best, gains = min(self._scores.min(), self._process.of_trials[0].min()), [0.0]
        for _, places, means, deviations in self._slices.values():
            is_new = (np.abs(places[:, :, None] - self._places).max(axis=3) > 1e-9).all(axis=2)
            gains += np.exp(log_improvement(means[is_new], deviations[is_new], best)).tolist()
        leaders = len(set(self._owners[self._scores == self._scores.min()]))
        promise = max(gains) * len(self._dimensions) / self._trial_count / leaders
        return None if _LOW_PROMISE < promise < _HIGH_PROMISE else promise >= _HIGH_PROMISE

    def ranges_missed(self, values: Params) -> dict[str, GoodRange]:
        """The good range of each key in which these values lie well outside it."""
        ranges = self.good_ranges({}).items()
        return {key: good for key, good in ranges if key in values and self._is_away(key, good, values[key])}

    def contradicts(self, proxy: "Fit", winner: Params) -> bool:
        """Whether these trials rank against a proxy's forecasts, or clearly beat its best values."""
        forecasts = proxy.forecast(self._values)[0]
        means, deviations = self.forecast([proxy.favourite, winner])
        is_clear = means[0] - means[1] > _CLEAR_DEVIATIONS * np.hypot(*deviations)
        # A proxy whose best values are a little off has still led the way if it ranks these trials well.
        agrees = self._p_value(forecasts) <= _AGREEING_P_VALUE
        return (is_clear and not agrees) or self._p_value(-forecasts) <= _CONTRARY_P_VALUE

    def _is_away(self, key: str, good: GoodRange, value: Any) -> bool:
        if good.is_everything or value in good.options or (good.ends and _is_between(value, *good.ends)):
            return False
        own, *ends = (self._place({key: each}) for each in [value, *(good.ends or ())])
        return all(np.abs(own - end).max() >= _AWAY_SHARE for end in ends)


def fit(state: SweepState, proxy: int | None = None) -> Fit | None:
    """None for too few trials, and for a population, whose values change as it trains."""
    # An error says nothing of the score, and one that came by chance would bend the whole model.
    trials = [t for t in state.at_size(proxy) if (t.evaluations or t.failure) and t.status != "failed"]
    if (count := len(trials)) < _FEWEST_TRIALS or any(len(trial.segments) > 1 for trial in trials):
        return None
    if count > _BEST + _FIRST + _SAMPLED:
        chosen = [*state.ranking(proxy)[:_BEST], *trials[:_FIRST], *trials[:: math.ceil(count / _SAMPLED)]]
        trials = list({trial.id: trial for trial in chosen}.values())
    rows = _rows(state, trials)
    values, dimensions = [values_of(state, trial) for trial in trials if trial.id in rows], {}
    for key, axis in state.spec.space.items():
        tried = [each[key] for each in values if key in each]
        if found := _dimension(axis, tried, is_decay=key == DECAY and not state.spec.script):
            dimensions[key] = found
    return (
        Fit(rows, values, dimensions, len(state.trials))
        if len(rows) >= _FEWEST_TRIALS and dimensions
        else None
    )


def values_of(state: SweepState, trial: Trial) -> Params:
    """An inactive key is left out."""
    segment = trial.segments[0]
    values = state.swept_values_of(segment).items()
    return {key: value for key, value in values if value is not None or key in segment.params}


def _rows(state: SweepState, trials: list[Trial]) -> Rows:
    # The first objective picks the winner.
    objective = replace(state.spec.curve_objective, others=[])
    curves, lengths = stored_curves(trials, objective)
    if not any(curve.is_complete and curve.reached for curve in curves.values()):
        return {}
    rows = {name: curve.rows(lengths[name], objective) for name, curve in curves.items()}
    return _levelled(_equated({name: own for name, own in rows.items() if own}))


def _equated(rows: Rows) -> Rows:
    """The trials that reach a rung swap their earlier costs to match their new order.

    All trials improve as they train, and without this the ranks would tell more of that than of the keys.
    """
    for time in sorted({time for own in rows.values() for time, _ in own[1:]}):
        arrivals = [(own, n) for own in rows.values() for n in range(1, len(own)) if own[n][0] == time]
        arrivals.sort(key=lambda each: (each[0][each[1]][1], each[0][each[1] - 1][1]))
        for (own, n), costs in zip(arrivals, sorted(own[n - 1][1] for own, n in arrivals), strict=True):
            own[n] = time, costs
    return rows


def _levelled(rows: Rows) -> Rows:
    """Costs that are nearly the best count as equal, since their ranks would make much of chance."""
    costs = [cost for own in rows.values() for _, (violation, cost) in own[:1] if not violation]
    if not costs:
        return rows
    floor = min(costs) + _TIED_SHARE * (np.median(costs) - min(costs))
    return {name: [(time, (c[0], max(c[1], floor))) for time, c in own] for name, own in rows.items()}


def _dimension(axis: Axis, tried: list[Any], is_decay: bool) -> Dimension | None:
    """A distribution without ends counts as the range that was tried. A key that never varied has none."""
    numbers = [value for value in tried if is_number(value) and value not in axis.options]
    if len(set(map(repr, tried))) < 2:
        return None
    inner: list[Dimension] = []
    if axis.low is not None and axis.high is not None and axis.low < axis.high:
        step = 1 if axis.integer else None
        inner = [DecayRange(axis.low, axis.high) if is_decay else Range(axis.low, axis.high, axis.log, step)]
    elif axis.code and not axis.options and len(set(numbers)) > 1:
        inner = [Range(min(numbers), max(numbers))]
    return Choice([*axis.options, *inner]) if axis.options else next(iter(inner), None)


def _grid(dimension: Dimension) -> list[Any]:
    values: list[Any] = []
    for part in dimension.options if isinstance(dimension, Choice) else [dimension]:
        is_range = isinstance(part, Dimension)
        values += dict.fromkeys(map(part.at, np.linspace(0, 1, _GRID).tolist())) if is_range else [part]
    return values


def _rounded(end: float, grid: list[float], outwards: Callable[[float], int]) -> float:
    """An end gets no more digits than the grid around it has."""
    if isinstance(end, int) or not grid[0] < end < grid[-1]:
        return end
    above = bisect(grid, end)
    digits = -math.floor(math.log10(grid[above] - grid[above - 1]))
    return min(max(round(outwards(round(end * 10**digits, 6)) / 10**digits, digits), grid[0]), grid[-1])


def _is_between(value: Any, low: float, high: float) -> bool:
    return is_number(value) and low <= value <= high


def _features(dimensions: dict[str, Dimension]) -> Features:
    """A stored sweep has no `Space`, which needs the user's code. Features read only these members of one."""
    return Features(cast(Space, SimpleNamespace(dimensions=dimensions, conditions={})))


def _points(features: np.ndarray) -> Points:
    """The search expects less of a range's ends, but a claim about them must come from the trials."""
    return Points.plain(features, np.zeros(features.shape[1], bool))


def ranks(values: Any) -> np.ndarray:
    """Ranks run from 0 for the lowest value to 1 for the highest, and equal values share one."""
    return (mid_ranks(values) - 0.5) / max(len(values) - 1, 1)


def _trend_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's one-sided test that they rise together. No p-value is below the chance of one order."""
    count = len(first)
    if count < _FEWEST_TRIALS or not (np.ptp(first) and np.ptp(second)):
        return 1.0
    rho = np.corrcoef(ranks(first), ranks(second))[0, 1]
    tail = scipy.special.stdtr(count - 2, -rho * math.sqrt((count - 2) / max(1 - rho**2, 1e-12)))
    return max(float(tail), 1 / math.factorial(min(count, 20)))
