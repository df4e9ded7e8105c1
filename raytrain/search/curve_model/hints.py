"""What an earlier sweep or a proxy expects, for a model of other trials to start from."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raytrain.search.curve_model.features import Features
from raytrain.search.curve_model.gaussian_process import (
    GaussianProcess,
    Observations,
    Points,
    fitted_parameters,
    prior_parameters,
)
from raytrain.state.spec import WarmStart


class Hint(NamedTuple):
    process: GaussianProcess
    # Its trials as points of the unit cube, best first.
    leaders: np.ndarray
    # This share of it is expected to hold. An earlier sweep may be unrelated.
    trust: float = 0.0


def hint_from(earlier: WarmStart, features: Features) -> Hint:
    units, places = map(np.array, zip(*map(features.of_params, earlier.params), strict=True))
    owners, times, scores = map(np.array, zip(*earlier.scores, strict=True))
    seen = Observations(features.points(places), features.keys, owners, times, scores)
    process = GaussianProcess(seen, fitted_parameters(seen, *prior_parameters(units.shape[1])))
    return Hint(process, units[np.argsort(process.of_trials[0])])


def with_hints(points: Points, hints: list[Hint]) -> Points:
    """Each hint has learned from those before it."""
    for hint in hints:
        column = hint.process.of_new(points)[0] - hint.process.of_trials[0].mean()
        points = replace(points, hints=np.column_stack([points.hints, column]), promised=hint.trust * column)
    return points
