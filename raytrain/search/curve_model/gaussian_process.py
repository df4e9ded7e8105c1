"""A Gaussian process over a trial's settings and how far it has trained.

A score is the sum of a level, a trend in time, a smooth function of settings and time, the trial's own drift,
and noise. scikit-learn's regressor has neither the drift nor a gradient that is quick enough for a fit
between two trials, and BoTorch needs torch, which the sweep of a script does without.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

# The median and the deviation of each log-normal prior, after those of the keys' length scales.
_SHARED, _SHARED_TIME, _DRIFT, _DRIFT_TIME, _NOISE = range(-5, 0)
_PRIORS = [(1.0, 1.0), (1.0, 1.0), (0.05, 1.2), (1.5, 0.7), (0.003, 1.0)]
_LENGTH_PER_ROOT_KEY = 0.35
_LEVEL_VARIANCE = 0.1
# This variance is of the share of an earlier sweep's forecast that holds here. The share's mean is 0, as that
# sweep may be unrelated.
_HINT_VARIANCE = 0.25
_FIT_CALLS = 20


@dataclass(frozen=True)
class Points:
    """Settings, a row each."""

    features: np.ndarray
    # The hints are what an earlier sweep expects of the points, or zeros.
    hints: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> "Points":
        return Points(self.features[rows], self.hints[rows])


@dataclass(frozen=True)
class Observations:
    trials: Points
    # Each feature has the number of its key, since the features of one key share a length scale.
    keys: np.ndarray
    # Each score has the row of its trial, and a time from 0 at the first rung to 1 at the end.
    owners: np.ndarray
    times: np.ndarray
    scores: np.ndarray


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    norms = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1)
    return np.maximum(norms - 2 * first @ second.T, 0)


def matern(squared: np.ndarray) -> np.ndarray:
    """With smoothness 5/2."""
    distance = np.sqrt(5 * squared)
    return (1 + distance + 5 / 3 * squared) * np.exp(-distance)


def prior_parameters(key_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The means and the deviations of the parameters' logarithms."""
    medians, deviations = np.array([(_LENGTH_PER_ROOT_KEY * key_count**0.5, 1.0)] * key_count + _PRIORS).T
    return np.log(medians), deviations


def fitted_parameters(seen: Observations, means: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """The most probable logarithms. The fit always starts at the prior, so a resume finds the same."""

    def loss(standardised: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = GaussianProcess(seen, means + deviations * standardised).surprise()
        return value + standardised @ standardised / 2, gradient * deviations + standardised

    options = {"maxfun": _FIT_CALLS, "ftol": 1e-3}
    bounds = [(-3, 3)] * len(means)
    found = scipy.optimize.minimize(loss, np.zeros_like(means), jac=True, bounds=bounds, options=options).x
    return means + deviations * found


class GaussianProcess:
    def __init__(self, seen: Observations, log_parameters: np.ndarray) -> None:
        self._seen, self._parameters = seen, np.exp(log_parameters)
        self.lengths = self._parameters[:_SHARED][seen.keys]
        self._scaled = seen.trials.features / self.lengths
        self._squared = squared_distances(self._scaled, self._scaled)
        owners, times, self._hints = seen.owners, seen.times, seen.trials.hints[seen.owners]
        self._gaps = np.abs(times[:, None] - times)
        self._in_time = self._shared_in_time(self._gaps)
        self._shared = matern(self._squared)[owners][:, owners] * self._in_time
        self._drift = (owners[:, None] == owners) * self._drift_in_time(self._gaps)
        covariance = self._shared + self._drift + self._linear(times, self._hints)
        covariance[np.diag_indices(len(times))] += self._parameters[_NOISE]
        self._lower = scipy.linalg.cholesky(covariance, lower=True, check_finite=False)
        self._weights = scipy.linalg.cho_solve((self._lower, True), seen.scores, check_finite=False)

    def _shared_in_time(self, gaps: np.ndarray) -> np.ndarray:
        return self._parameters[_SHARED] * np.exp(-np.square(gaps / self._parameters[_SHARED_TIME]) / 2)

    def _drift_in_time(self, gaps: np.ndarray) -> np.ndarray:
        return self._parameters[_DRIFT] * np.exp(-gaps / self._parameters[_DRIFT_TIME])

    def _linear(self, times: np.ndarray, hints: np.ndarray) -> np.ndarray:
        return (
            _LEVEL_VARIANCE
            + np.outer(times, self._seen.times)
            + _HINT_VARIANCE * np.outer(hints, self._hints)
        )

    def surprise(self) -> tuple[float, np.ndarray]:
        """The negative log likelihood, and its gradient by the parameters' logarithms."""
        seen, parameters = self._seen, self._parameters
        inverse = scipy.linalg.cho_solve((self._lower, True), np.eye(len(seen.scores)), check_finite=False)
        # The derivative by each element of the covariance (Rasmussen and Williams 2006, equation 5.9).
        by_element = (inverse - np.outer(self._weights, self._weights)) / 2
        shared, drift = by_element * self._shared, by_element * self._drift
        membership = np.eye(len(self._scaled))[seen.owners]
        distance = np.sqrt(5 * self._squared)
        by_pair = membership.T @ (by_element * self._in_time) @ membership
        by_pair *= 5 / 3 * (1 + distance) * np.exp(-distance)
        by_feature = by_pair.sum(axis=0) @ np.square(self._scaled)
        by_feature -= (by_pair @ self._scaled * self._scaled).sum(axis=0)
        gradient = [
            *np.bincount(seen.keys, 2 * by_feature, len(parameters) - len(_PRIORS)),
            shared.sum(),
            (shared * np.square(self._gaps / parameters[_SHARED_TIME])).sum(),
            drift.sum(),
            (drift * self._gaps).sum() / parameters[_DRIFT_TIME],
            by_element.trace() * parameters[_NOISE],
        ]
        return seen.scores @ self._weights / 2 + np.log(self._lower.diagonal()).sum(), np.array(gradient)

    @cached_property
    def of_trials(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of each observed trial's final score."""
        is_own = np.arange(len(self._scaled))[:, None] == self._seen.owners
        return self.of_new(self._seen.trials, is_own * self._drift_in_time(1 - self._seen.times))

    def of_new(self, points: Points, drift: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """The same for settings that have not been tried."""
        covariance = self._with_seen(points, 1) + drift
        variance = self._own_covariance(points, 1, 1) - np.square(self._whitened(covariance)).sum(axis=0)
        return covariance @ self._weights, np.sqrt(np.maximum(variance, 1e-9))

    def first_insight(self, points: Points) -> np.ndarray:
        """The deviation by which a new trial's score at the first rung would move its forecast."""
        first, final = (self._whitened(self._with_seen(points, time)) for time in (0, 1))
        variance = (
            self._own_covariance(points, 0, 0) + self._parameters[_NOISE] - np.square(first).sum(axis=0)
        )
        return np.abs(self._own_covariance(points, 0, 1) - (first * final).sum(axis=0)) / np.sqrt(variance)

    def _with_seen(self, points: Points, time: float) -> np.ndarray:
        """The prior covariance of their scores at that time with each observed score."""
        likeness = matern(squared_distances(points.features / self.lengths, self._scaled))[
            :, self._seen.owners
        ]
        shared = likeness * self._shared_in_time(time - self._seen.times)
        return shared + self._linear(np.full(len(likeness), time), points.hints)

    def _own_covariance(self, points: Points, earlier: float, later: float) -> np.ndarray:
        gap = np.array(later - earlier)
        linear = _LEVEL_VARIANCE + earlier * later + _HINT_VARIANCE * points.hints**2
        return self._shared_in_time(gap) + self._drift_in_time(gap) + linear

    def _whitened(self, covariance: np.ndarray) -> np.ndarray:
        return scipy.linalg.solve_triangular(self._lower, covariance.T, lower=True, check_finite=False)
