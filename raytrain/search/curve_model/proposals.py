"""Finding the new settings with the highest expected improvement."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from raytrain.search.curve_model.features import Features
from raytrain.search.curve_model.gaussian_process import GaussianProcess, Points, matern, squared_distances

# Each round draws this many candidates around this many of the best so far, at these distances.
_ROUNDS = [(200, 3, [0.1, 0.25, 0.4]), (100, 5, [0.05, 0.15]), (60, 3, [0.03, 0.1])]
_UNIFORM_CANDIDATES = 200
_MOVED_SHARE = 0.6
# The expected improvement is divided by this power of the cost. A dear setting is often the better one.
_COST_POWER = 0.5
# Two trials should keep this distance for each key, up to 5 keys. Past 60 trials it shrinks.
_DISTANCE_PER_KEY, _MOST_KEYS, _SPREAD_TRIALS = 0.05, 5, 60
# A nearer one loses merit by a power of its distance, so it is chosen once all else is hopeless. That power
# grows with the keys that matter, since more of them hide more optima.
_CROWDING = 2


class Proposal(NamedTuple):
    units: np.ndarray
    features: np.ndarray
    # These moments are of the final score. The deviation leaves out some of what a start would not reveal.
    mean: float
    deviation: float


def log_improvement(mean: Any, deviation: Any, best: float) -> Any:
    """The logarithm of the expected improvement, in a form that does not round to 0 far from `best`."""
    z = np.clip((best - mean) / deviation, -1e3, 30)
    return np.log(deviation * ((2 * np.pi) ** -0.5 + z / 2 * scipy.special.erfcx(-z / 2**0.5))) - z**2 / 2


def propose(
    process: GaussianProcess,
    features: Features,
    points: Callable[[np.ndarray], Points],
    rng: np.random.Generator,
    leaders: np.ndarray,
    best: float,
    tried: np.ndarray,
    pending: np.ndarray,
    doublings: np.ndarray,
) -> Proposal | None:
    """`leaders` are points of the unit cube, best first. `tried` and `pending` are features.

    A trial's cost doubles so often along each feature as `doublings` says.
    """
    keys, lengths = leaders.shape[1], process.lengths
    # A distance counts for more along a key that matters.
    scale = lengths * np.sqrt(np.mean(lengths**-2.0))
    taken = np.vstack([tried, pending]) / scale
    least = _DISTANCE_PER_KEY * min(keys, _MOST_KEYS) * min(_SPREAD_TRIALS / len(taken), 1)
    keys_that_matter = np.sum(lengths**-2.0) ** 2 / np.sum(lengths**-4.0)
    found, merits = [], np.empty(0)
    for number, (count, centres, steps) in enumerate(_ROUNDS):
        is_moved = rng.random((count, keys)) < _MOVED_SHARE
        moves = is_moved * rng.choice(steps, (count, 1)) * rng.standard_normal((count, keys))
        units = rng.choice(leaders[:centres], count) + moves
        # A small move would never reach another option.
        is_redrawn = ~features.is_range & (rng.random(units.shape) < 0.5 / keys)
        units = np.where(is_redrawn, rng.random(units.shape), units)
        units = features.snapped(np.vstack([units, rng.random((0 if number else _UNIFORM_CANDIDATES, keys))]))
        rows = features.of_units(units)
        mean, deviation = process.of_new(points(rows))
        merit = log_improvement(mean, deviation, best) - _COST_POWER * np.log(2) * rows @ doublings
        # The trials under way will soon tell about their surroundings.
        merit += np.log1p(1e-9 - matern(4 * squared_distances(rows / lengths, pending / lengths))).sum(axis=1)
        room = np.sqrt(squared_distances(rows / scale, taken).min(axis=1))
        crowding = _CROWDING * keys_that_matter**2 * np.log(np.clip(room / least, 1e-9, 1))
        merits = np.append(merits, np.where(room < 1e-5, -np.inf, merit + crowding))
        found.append((units, rows, mean, deviation))
        columns = [np.concatenate(column) for column in zip(*found, strict=True)]
        leaders = columns[0][np.argsort(-merits, kind="stable")]
    if merits.max() == -np.inf:
        return None
    units, rows, mean, deviation = (column[merits.argmax()] for column in columns)
    # If few keys matter, a paused trial lies next to any new one, and only training on can tell them apart.
    # If many do, a start also teaches the model about the keys.
    insight = process.first_insight(points(rows[None]))[0]
    return Proposal(units, rows, mean, deviation * (insight / deviation) ** (1 / keys_that_matter))
