"""An even spread, then the widest gaps beside the best trials so far."""

from bisect import insort
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

import numpy as np

from raytrain import seeds
from raytrain.search.searchers.simple import SobolSearch
from raytrain.search.space import Params, Space
from raytrain.state.objective import Objective
from raytrain.state.trial import Trial

_CANDIDATES = 128
# The best trials count as equally good: as many as an even spread puts in this share of every range.
_EQUAL_SHARE = 1 / 3
# A longer sweep is judged by its latest trials and its best ones, so that a draw costs no more and more.
_LATEST, _BEST = 400, 100


class ZoomSearch(SobolSearch):
    """Takes the point whose distance to the nearest trial, divided by that trial's rank, is greatest.

    A gap beside a good trial is halved until one beside a worse trial is worth more, so no region is given
    up for good. Only ranks count, so the objective's scale and its outliers do not.
    """

    learns = True

    def __init__(self, space: Space, objective: Objective) -> None:
        super().__init__(space, objective)
        self._best: list[Trial] = []
        # By trial id.
        self._places: dict[str, list[float]] = {}
        self._curves: dict[str, list[float]] = {}

    def observe(self, trial: Trial, result: dict[str, Any]) -> None:
        self._curves[trial.id] = self._curve(trial)

    def conclude(self, trial: Trial) -> None:
        insort(self._best, trial, key=lambda each: self.objective.cost(each.objective))
        del self._best[_BEST:]
        self._curves[trial.id] = self._curve(trial)

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        dimensions = list(self.space.dimensions.values())
        if len(trials) > _LATEST + _BEST:
            trials = list({trial.id: trial for trial in [*self._best, *trials[-_LATEST:]]}.values())
        for trial in trials:
            if trial.id not in self._places:
                self._places[trial.id] = self._place(trial.segments[0].params)
        curves = [self._curves.get(trial.id) or self._curve(trial) for trial in trials]
        places = [self._places[trial.id] for trial in trials]
        placed = [number for number, place in enumerate(places) if place]
        if sum(bool(curves[number]) for number in placed) < len(dimensions) + 3:
            return super().suggest(draw, trials)
        rng = np.random.default_rng(seeds.derive(self.seed, "zoom", draw))
        units = rng.random((_CANDIDATES, len(dimensions)))
        candidates = [self.space.at(unit) for unit in units.tolist()]
        points = np.array([self._place(self.space.active(params)) for params in candidates])
        # A key that is inactive in a trial sets nothing apart from it.
        squares = np.nansum((points[:, None] - np.array([places[number] for number in placed])) ** 2, axis=2)
        # The emptiest places would always be the corners, so a wall repels like the point's mirror image.
        # With more keys, nearly every point is close to some wall, and it must count for less.
        is_range = np.array([dimension.points() is None for dimension in dimensions])
        to_wall = np.minimum(points, 1 - points).min(
            axis=1, where=is_range & ~np.isnan(points), initial=np.inf
        )
        room = np.minimum(np.sqrt(squares.min(axis=1)), 2 * len(dimensions) * to_wall)
        # A crowd around the early leader would keep a slow starter from ever being promoted.
        rank_key = np.maximum(curve_ranks(curves), _EQUAL_SHARE ** len(dimensions) * len(trials))[placed]
        return candidates[np.argmax(room / rank_key[squares.argmin(axis=1)])]

    def _curve(self, trial: Trial) -> list[float]:
        """The lowest cost so far, at each evaluation under the trial's first settings."""
        if trial.status in ("diverged", "failed"):
            return [np.inf]
        costs = (self.objective.cost(e.objective) for e in trial.evaluations if not e.segment)
        return list(accumulate(costs, min))

    def _place(self, params: Params) -> list[float]:
        """In the unit cube, with NaN for an inactive key. Empty if it lies outside the ranges."""
        place = [unit if key in params else np.nan for key, unit in self.space.positions(params).items()]
        return [] if None in place else cast(list[float], place)


def curve_ranks(curves: list[list[float]]) -> np.ndarray:
    """From 1, for the best. Two trials are compared at the last evaluation that both have.

    One that has none yet ranks in the middle.
    """
    lengths = np.array([len(curve) for curve in curves])
    beaten_by = np.where(lengths, 0.0, len(curves) / 2)
    for length in np.unique(lengths[lengths > 0]):
        costs = np.array([curve[length - 1] if len(curve) >= length else np.nan for curve in curves])
        ends, goes_on = lengths == length, lengths > length
        beaten_by[ends] += np.searchsorted(np.sort(costs[ends | goes_on]), costs[ends])
        beaten_by[goes_on] += np.searchsorted(np.sort(costs[ends]), costs[goes_on])
    return 1 + beaten_by
