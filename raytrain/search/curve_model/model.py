"""What the trials so far let one expect at the end of a training. The searcher and the scheduler share it.

It is a function of the events that it has been told, in their order, so replaying them restores it exactly.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import numpy as np
from threadpoolctl import ThreadpoolController

from raytrain import seeds
from raytrain.search.curve_model.agreement import reversal_rates
from raytrain.search.curve_model.costs import doublings
from raytrain.search.curve_model.curves import Curve, Rows, most_telling, scored
from raytrain.search.curve_model.features import Features
from raytrain.search.curve_model.gaussian_process import (
    GaussianProcess,
    Observations,
    Points,
    fitted_parameters,
    prior_parameters,
)
from raytrain.search.curve_model.hints import Hint, hint_from, with_hints
from raytrain.search.curve_model.lengths import Lengths
from raytrain.search.curve_model.proposals import Proposal, propose
from raytrain.search.space import Params, Space
from raytrain.state.objective import Objective
from raytrain.state.spec import WarmStart
from raytrain.state.trial import Evaluation, Trial

# Beyond this many rows, the model forgets the trials that are neither among the best nor among the latest.
_MOST_ROWS = 240
_REFIT_GROWTH, _REFIT_ROWS, _FEWEST_ROWS = 1.2, 60, 5
_MOST_PENDING = 128
# The searcher spreads trials evenly until this many have a score. A warm start adds one.
FIRST_TRIALS = 4
# This share of the differences on a proxy is expected to hold at the next size.
_PROXY_TRUST = 0.5
# The limit on threads holds for the whole process, and the report's thread fits a model too.
_LIMIT_LOCK = threading.RLock()


@dataclass(frozen=True)
class Forecast:
    """In normal scores, of which lower is better."""

    process: GaussianProcess
    # Each trial's id maps to the mean and the deviation of its final score.
    finals: dict[str, tuple[float, float]]
    best_seen: float
    # The trial that has it.
    record_holder: str
    reversal_rates: list[float]


@cache
def _libraries() -> ThreadpoolController:
    # The controller sees only libraries that are loaded, and SciPy loads its parts on first use.
    import_module("scipy.linalg")
    return ThreadpoolController()


@contextmanager
def on_one_thread() -> Iterator[None]:
    """More threads would be slower at this size, and would make the sums depend on the machine."""
    with _LIMIT_LOCK, _libraries().limit(limits=1, user_api="blas"):
        yield


class CurveModel:
    """`length` counts a run's evaluations. A script's is 0, and the search queue teaches `lengths`."""

    def __init__(
        self,
        space: Space,
        objective: Objective,
        length: int,
        first_rung: int,
        earlier: "WarmStart | CurveModel | None",
    ) -> None:
        """`earlier` is a sweep to learn from, or the model of the next cheaper size."""
        self._space, self._objective, self.features = space, objective, Features(space)
        self.lengths = Lengths(length, first_rung)
        self.curves: dict[str, Curve] = {}
        self._places: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        # The trials that are under way and have no row yet.
        self._pending: dict[str, None] = {}
        # The latest to change come last.
        self._rows: Rows = {}
        self._changes, self._next_fit = 0, _FEWEST_ROWS
        self._fit_rows: Rows = {}
        self._parameters: np.ndarray | None = None
        self._forecast: Forecast | None = None
        self._proposal: list[Proposal | None] = []
        self._avoided: list[np.ndarray] = []
        # The suggestions that were tried already, since the last trial was added.
        self.rejections = 0
        # The first trial that the searcher has drawn.
        self.first_trial = ""
        # Each trial's seconds until its first row.
        self._seconds: dict[str, float] = {}
        self._proxy = earlier if isinstance(earlier, CurveModel) else None
        self.larger: CurveModel | None = None
        if self._proxy:
            self._proxy.larger = self
        with on_one_thread():
            self._earlier = [hint_from(earlier, self.features)] if isinstance(earlier, WarmStart) else []

    @property
    def hints(self) -> list[Hint]:
        """The most recent and most alike comes last."""
        if not (proxy := self._proxy):
            return self._earlier
        if proxy.is_opening or not (forecast := proxy.forecast()):
            return proxy.hints
        return [*proxy.hints, Hint(forecast.process, proxy.leaders(forecast), _PROXY_TRUST)]

    def leaders(self, forecast: Forecast) -> np.ndarray:
        return np.array(
            [self._places[name][0] for name in sorted(forecast.finals, key=forecast.finals.__getitem__)]
        )

    def points(self, features: np.ndarray) -> Points:
        return with_hints(self.features.points(features), self.hints)

    def _forget(self) -> None:
        """The forecast is outdated, and so is all that a larger size has made of it."""
        self._forecast, self._proposal = None, []
        if self.larger:
            self.larger.follow_proxy()

    def follow_proxy(self) -> None:
        self._parameters = None
        self._forget()

    # The search queue calls these methods.

    def add(self, trial: Trial) -> None:
        self.curves[trial.id], self._pending[trial.id] = Curve(), None
        self._places[trial.id] = self.features.of_params(self._params_of(trial))
        self._proposal, self._avoided = [], []
        self.rejections = 0
        if not self.first_trial and trial.draw is not None:
            self.first_trial = trial.id

    def _params_of(self, trial: Trial) -> Params:
        """A trial may be older than a key's place in the space."""
        segment, space = trial.segments[0], self._space
        older = [key for key in space.dimensions if key not in segment.params and key not in space.conditions]
        return segment.params | {key: space.trainable.value_of(key, segment.values) for key in older}

    def observe(self, trial_id: str, evaluation: Evaluation, is_last: bool) -> None:
        curve = self.curves[trial_id]
        # A script whose length is unknown has no rung to be timed at.
        if trial_id not in self._rows and self.lengths[trial_id].evaluations:
            self._seconds[trial_id] = evaluation.seconds
        curve.add(evaluation, self._objective)
        curve.is_complete = is_last and not evaluation.segment
        self._update([trial_id])

    def conclude(self, trial: Trial, status: str) -> None:
        curve = self.curves[trial.id]
        curve.end(status, is_clone=len(trial.segments) > 1)
        self._pending.pop(trial.id, None)
        self._update([trial.id])

    def follow_lengths(self) -> None:
        self._update(self.curves)

    def _update(self, names: Iterable[str]) -> None:
        for name in names:
            length = self.lengths[name]
            rows = self.curves[name].rows(length, self._objective) if length.evaluations else []
            if not rows and name in self._rows:
                # The trial has turned out to be longer, and is not at its first rung yet.
                del self._rows[name]
                self._forget()
            if not rows or rows == self._rows.get(name):
                continue
            self._pending.pop(name, None)
            self._rows.pop(name, None)
            self._rows[name] = rows
            self._forget()
            if sum(map(len, self._rows.values())) > _MOST_ROWS:
                self._rows = most_telling(self._rows)
            self._changes += 1
            if self._changes >= self._next_fit:
                self._next_fit = int(min(self._changes * _REFIT_GROWTH + 1, self._changes + _REFIT_ROWS))
                self._fit_rows, self._parameters = dict(self._rows), None

    def avoid_proposal(self) -> None:
        """The proposal has been tried already, though not by a trial that the model remembers."""
        self.rejections += 1
        self._avoided += [proposal.features for proposal in self._proposal if proposal]
        self._proposal = []

    # The searcher and the scheduler call these methods.

    def _observations(self, rows: Rows) -> Observations:
        return Observations(self.points(self._features_of(rows)), self.features.keys, *scored(rows))

    def _features_of(self, names: Iterable[str]) -> np.ndarray:
        rows = [self._places[name][1] for name in names]
        return np.reshape(rows, (len(rows), len(self.features.keys)))

    @property
    def is_opening(self) -> bool:
        """A proxy stands in for the opening, once its best values have a score here."""
        if self.first_trial in self._rows and self.has_proxy:
            return False
        return len(self._rows) < FIRST_TRIALS + bool(self._earlier) or (
            self.has_proxy and not self.first_trial
        )

    @property
    def has_proxy(self) -> bool:
        """Whether a cheaper size has scores enough to give a hint."""
        return bool(self._proxy and (not self._proxy.is_opening or self._proxy.has_proxy))

    def trust(self) -> float:
        """How far its trials bear out the proxies, as a share of what was expected."""
        if not (self.has_proxy and (forecast := self.forecast())):
            return 1
        shares = forecast.process.hint_shares()[[bool(hint.trust) for hint in self.hints]]
        return min(max(1 + shares.sum() / self.hints[-1].trust, 0), 1)

    def must_go_on(self, trial_id: str) -> bool:
        """Whether its forecast is no ground to stop it."""
        if not self.curves[trial_id].tells_all(self._objective):
            return True
        time, own = self._rows[trial_id][-1]
        others = [
            c[:2] for name, rows in self._rows.items() if name != trial_id for t, c in rows if t == time
        ]
        # A metric may be flat at first. And dominance does not favour the objective that picks the winner.
        best = min(others, default=own[:2])
        return bool(others) and (own[:2] == best or (own[:2] < best and bool(self._objective.others)))

    def is_ahead_of_best(self, trial_id: str) -> bool:
        """Whether its last row beats what the best completed trial had by then."""
        completed = [rows for name, rows in self._rows.items() if self.curves[name].is_complete]
        time, own = self._rows[trial_id][-1]
        best = min(completed, key=lambda rows: rows[-1][1][:2], default=[])
        return any(own[:2] < costs[:2] for then, costs in best if then == time)

    def forecast(self) -> Forecast | None:
        if self._rows and not self._forecast:
            with on_one_thread():
                like = self.hints[-1].process if self.has_proxy else None
                means, deviations = prior_parameters(len(self._space.dimensions), like)
                if self._parameters is None and self._fit_rows:
                    self._parameters = fitted_parameters(
                        self._observations(self._fit_rows), means, deviations
                    )
                seen = self._observations(self._rows)
                process = GaussianProcess(seen, means if self._parameters is None else self._parameters)
                finals = dict(zip(self._rows, zip(*process.of_trials, strict=True), strict=True))
            best_seen = seen.scores.min()
            if self._objective.score != "best":
                # An early score does not last, and may be better than any final one, as on an easy fold.
                best_seen = max(best_seen, process.of_trials[0].min())
            has_failed = np.array([self.curves[name].has_failed for name in finals])
            self._forecast = Forecast(
                process,
                finals,
                best_seen,
                list(finals)[seen.owners[seen.scores.argmin()]],
                reversal_rates(seen, has_failed),
            )
        return self._forecast

    def proposal(self) -> Proposal | None:
        """The most promising new settings. None in the opening, or if all that were looked at are tried."""
        if self.is_opening or not self._space.dimensions or not (forecast := self.forecast()):
            return None
        if not self._proposal:
            seed = seeds.derive(
                self._space.seed, f"gp {len(self.curves)} {len(self._avoided)}", self._changes
            )
            timed = [name for name in self._rows if name in self._seconds]
            with on_one_thread():
                seconds = np.array([self._seconds[name] for name in timed])
                dearness = doublings(self._features_of(timed), seconds) if timed else 0 * self.features.keys
                leaders = self.leaders(forecast)
                if self.has_proxy:
                    leaders = np.vstack([leaders[:2], self.hints[-1].leaders[:1], leaders[2:]])
                found = propose(
                    forecast.process,
                    self.features,
                    self.points,
                    np.random.default_rng(seed),
                    leaders,
                    min(forecast.best_seen, min(forecast.finals.values())[0]),
                    np.vstack([self._features_of(self._rows), *self._avoided]),
                    self._features_of(list(self._pending)[-_MOST_PENDING:]),
                    dearness,
                )
            self._proposal = [found]
        return self._proposal[0]
