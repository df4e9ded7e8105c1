"""A Gaussian process over a trial's settings and how far it has trained.

A score is the sum of a level, a trend in time, a share of each hint, a function of settings and time, the
trial's own drift, and noise. That function is a parabola along each key, which carries a trend to where no
trial has been, plus a smooth rest. scikit-learn's regressor has neither the drift nor a gradient that is
quick enough for a fit between two trials, and BoTorch needs torch, which the sweep of a script does without.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

# The median and the deviation of each log-normal prior, after those of the keys' length scales.
_PARABOLAS, _SHARED, _SHARED_TIME, _DRIFT, _DRIFT_TIME, _NOISE = range(-6, 0)
_PRIORS = [(0.4, 1.0), (0.6, 1.0), (1.0, 1.0), (0.05, 1.2), (1.5, 0.7), (0.003, 1.0)]
_LENGTH_PER_ROOT_KEY = 0.35
_LEVEL_VARIANCE = 0.1
# Users set a range around what they expect, so the model starts out expecting this much worse of its ends.
_END_SCORE = 0.6
# This variance is of the share of a hint that holds here.
_HINT_VARIANCE = 0.25
_FIT_CALLS = 20


@dataclass(frozen=True)
class Points:
    """Settings, a row each."""

    features: np.ndarray
    # A listed option has no ends, so only these features do.
    is_range: np.ndarray
    # Each column of the hints is what an earlier sweep or a proxy expects of the points.
    hints: np.ndarray
    # A proxy adds this much to the expected scores.
    promised: np.ndarray

    @classmethod
    def plain(cls, features: np.ndarray, is_range: np.ndarray) -> "Points":
        return cls(features, is_range, np.zeros((len(features), 0)), np.zeros(len(features)))

    @cached_property
    def expected(self) -> np.ndarray:
        """The scores that the model expects until its own trials tell otherwise."""
        near_ends = np.square(2 * self.features.clip(0, 1) - 1)[:, self.is_range]
        return self.promised + _END_SCORE * near_ends.sum(axis=1) / max(self.features.shape[1], 1) ** 0.5

    @cached_property
    def parabolas(self) -> np.ndarray:
        """The two terms of each feature. Over the unit cube, their variances add up to 1."""
        centred = self.features - 0.5
        terms = [centred * 8**0.5, (centred**2 - 1 / 12) * 60**0.5]
        return np.hstack(terms) / max(centred.shape[1], 1) ** 0.5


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


def prior_parameters(key_count: int, like: "GaussianProcess | None" = None) -> tuple[np.ndarray, np.ndarray]:
    """The means and the deviations of the parameters' logarithms. Keys matter as they do to `like`."""
    medians, deviations = np.array([(_LENGTH_PER_ROOT_KEY * key_count**0.5, 1.0)] * key_count + _PRIORS).T
    if like:
        # Only the ratios carry over, since many trials around an optimum make all lengths short.
        medians[:key_count] *= like.key_lengths * np.sqrt(np.mean(like.key_lengths**-2.0))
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
        self.key_lengths = self._parameters[:_PARABOLAS]
        self.lengths = self.key_lengths[seen.keys]
        self._scaled = seen.trials.features / self.lengths
        self._squared = squared_distances(self._scaled, self._scaled)
        owners, times, self._hints = seen.owners, seen.times, seen.trials.hints[seen.owners]
        self._gaps = np.abs(times[:, None] - times)
        self._in_time = self._shared_in_time(self._gaps)
        self._smooth, self._parabolas = (
            part[owners][:, owners] * self._in_time for part in self._likeness(seen.trials, self._squared)
        )
        self._drift = (owners[:, None] == owners) * self._drift_in_time(self._gaps)
        covariance = self._smooth + self._parabolas + self._drift + self._linear(times, self._hints)
        covariance[np.diag_indices(len(times))] += self._parameters[_NOISE]
        self._lower = scipy.linalg.cholesky(covariance, lower=True, check_finite=False)
        self._residuals = seen.scores - seen.trials.expected[owners]
        # Far from all trials, the model expects an average start.
        self._level = self._residuals[times == times.min()].mean()
        self._residuals -= self._level
        self._weights = scipy.linalg.cho_solve((self._lower, True), self._residuals, check_finite=False)

    def _likeness(self, points: Points, squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points' covariances with the observed trials: of the smooth part, and of the parabolas."""
        parabolas = points.parabolas @ self._seen.trials.parabolas.T
        return self._parameters[_SHARED] * matern(squared), self._parameters[_PARABOLAS] * parabolas

    def _shared_in_time(self, gaps: np.ndarray) -> np.ndarray:
        return np.exp(-np.square(gaps / self._parameters[_SHARED_TIME]) / 2)

    def _drift_in_time(self, gaps: np.ndarray) -> np.ndarray:
        return self._parameters[_DRIFT] * np.exp(-gaps / self._parameters[_DRIFT_TIME])

    def _linear(self, times: np.ndarray, hints: np.ndarray) -> np.ndarray:
        return _LEVEL_VARIANCE + np.outer(times, self._seen.times) + _HINT_VARIANCE * hints @ self._hints.T

    def surprise(self) -> tuple[float, np.ndarray]:
        """The negative log likelihood, and its gradient by the parameters' logarithms."""
        seen, parameters = self._seen, self._parameters
        inverse = scipy.linalg.cho_solve((self._lower, True), np.eye(len(seen.scores)), check_finite=False)
        # The derivative by each element of the covariance (Rasmussen and Williams 2006, equation 5.9).
        by_element = (inverse - np.outer(self._weights, self._weights)) / 2
        smooth, parabolas, drift = (by_element * x for x in (self._smooth, self._parabolas, self._drift))
        membership = np.eye(len(self._scaled))[seen.owners]
        distance = np.sqrt(5 * self._squared)
        by_pair = membership.T @ (by_element * self._in_time) @ membership
        by_pair *= parameters[_SHARED] * 5 / 3 * (1 + distance) * np.exp(-distance)
        by_feature = by_pair.sum(axis=0) @ np.square(self._scaled)
        by_feature -= (by_pair @ self._scaled * self._scaled).sum(axis=0)
        gradient = [
            *np.bincount(seen.keys, 2 * by_feature, len(parameters) - len(_PRIORS)),
            parabolas.sum(),
            smooth.sum(),
            ((smooth + parabolas) * np.square(self._gaps / parameters[_SHARED_TIME])).sum(),
            drift.sum(),
            (drift * self._gaps).sum() / parameters[_DRIFT_TIME],
            by_element.trace() * parameters[_NOISE],
        ]
        return self._residuals @ self._weights / 2 + np.log(self._lower.diagonal()).sum(), np.array(gradient)

    @cached_property
    def of_trials(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of each observed trial's final score."""
        is_own = np.arange(len(self._scaled))[:, None] == self._seen.owners
        return self.of_new(self._seen.trials, is_own * self._drift_in_time(1 - self._seen.times))

    def of_new(self, points: Points, drift: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """The same for settings that have not been tried."""
        covariance = self._with_seen(points, 1) + drift
        variance = self._own_covariance(points, 1, 1) - np.square(self._whitened(covariance)).sum(axis=0)
        mean = self._level + points.expected + covariance @ self._weights
        return mean, np.sqrt(np.maximum(variance, 1e-9))

    def hint_shares(self) -> np.ndarray:
        """By how much the share of each hint that holds is above what was expected."""
        return _HINT_VARIANCE * self._hints.T @ self._weights

    def first_insight(self, points: Points) -> np.ndarray:
        """The deviation by which a new trial's score at the first rung would move its forecast."""
        first, final = (self._whitened(self._with_seen(points, time)) for time in (0, 1))
        variance = (
            self._own_covariance(points, 0, 0) + self._parameters[_NOISE] - np.square(first).sum(axis=0)
        )
        return np.abs(self._own_covariance(points, 0, 1) - (first * final).sum(axis=0)) / np.sqrt(variance)

    def _with_seen(self, points: Points, time: float) -> np.ndarray:
        """The prior covariance of their scores at that time with each observed score."""
        smooth, parabolas = self._likeness(
            points, squared_distances(points.features / self.lengths, self._scaled)
        )
        shared = (smooth + parabolas)[:, self._seen.owners] * self._shared_in_time(time - self._seen.times)
        return shared + self._linear(np.full(len(shared), time), points.hints)

    def _own_covariance(self, points: Points, earlier: float, later: float) -> np.ndarray:
        gap, parameters = np.array(later - earlier), self._parameters
        linear = _LEVEL_VARIANCE + earlier * later + _HINT_VARIANCE * np.square(points.hints).sum(axis=1)
        shared = parameters[_SHARED] + parameters[_PARABOLAS] * np.square(points.parabolas).sum(axis=1)
        return shared * self._shared_in_time(gap) + self._drift_in_time(gap) + linear

    def _whitened(self, covariance: np.ndarray) -> np.ndarray:
        return scipy.linalg.solve_triangular(self._lower, covariance.T, lower=True, check_finite=False)
