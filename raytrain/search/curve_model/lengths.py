"""How many evaluations each trial's run has, and so where its rungs lie.

A script shows its length only by completing, and a swept key may set it. So every simple rule that fits the
completed trials is kept, and a trial's length is sure where those rules agree. Where none fits, as when a
script stops by itself, the lengths follow the keys that they go with.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import scipy

from raytrain.config.typed import is_number
from raytrain.search.curve_model.curves import Length
from raytrain.search.space import Params

# A rule fits a run to within the first factor, and rules agree to within the second.
_FIT, _AGREEMENT = 1.1, 1.25
# Some rule or other fits any two runs by chance.
_RUNS_FOR_A_RULE = 3
# Without a rule, a key counts as lengthening runs from this rank correlation on, among this many runs.
_TREND, _RECENT_RUNS = 0.5, 64


class _Run(NamedTuple):
    params: Params
    evaluations: int


class _Rule(NamedTuple):
    """Runs grow with one key, as with the epochs, and shrink with another, as with the batch size."""

    grows_with: str | None
    shrinks_with: str | None
    # A script may report once more, before or after its training.
    extra: int

    def length(self, params: Params, known: _Run) -> float:
        def ratio(key: str | None) -> float:
            return params[key] / known.params[key] if key and _is_positive(params.get(key)) else 1

        factor = ratio(self.grows_with) / ratio(self.shrinks_with)
        return self.extra + (known.evaluations - self.extra) * factor


def _is_positive(value: Any) -> bool:
    return is_number(value) and value > 0


def _rules_for(run: _Run) -> list[_Rule]:
    """The likeliest come first: a key whose value is the run's length, and then no key at all."""
    counts = [key for key, value in run.params.items() if _is_positive(value) and value == int(value)]
    pairs = [(None, None), *permutations([None, *counts], 2)]
    rules = [_Rule(*pair, extra) for pair in pairs for extra in range(min(run.evaluations, 2))]
    return sorted(rules, key=lambda r: not r.grows_with or run.params[r.grows_with] != run.evaluations)


class _Trend:
    """How the runs' lengths go with one key. An option stands for the mean length of its runs."""

    def __init__(self, key: str, runs: Sequence[_Run]) -> None:
        self._key, self._runs = key, runs
        self._is_range = all(is_number(run.params.get(key)) for run in runs)
        places, lengths = [self._place(run.params) for run in runs], [run.evaluations for run in runs]
        self._table = np.array([places, lengths])
        is_varied = np.ptp(self._table, axis=1).all()
        correlation = np.corrcoef(scipy.stats.rankdata(self._table, axis=1))[0, 1] if is_varied else 0
        self.strength, self._sign = round(abs(correlation), 6), np.sign(correlation)

    def _place(self, params: Params) -> float:
        value = params.get(self._key)
        if self._is_range:
            return params[self._key] if is_number(value) else math.nan
        alike = [run.evaluations for run in self._runs if run.params.get(self._key) == value]
        return statistics.fmean(alike or [math.nan])

    def bound(self, params: Params) -> float:
        """The longest run up to the next one on the longer side. Infinite if there is no such run."""
        places, lengths = self._sign * self._table[0], self._table[1]
        beyond = places[places >= self._sign * self._place(params)]
        return lengths[places <= beyond.min()].max() if len(beyond) else math.inf


class Lengths:
    """`known` is the length of every run, or 0 if the completed trials have to show it."""

    def __init__(self, known: int, first_rung: int = 1) -> None:
        self._fixed = Length.of(known, first_rung=first_rung) if known else None
        self._params: dict[str, Params] = {}
        self._completed: dict[str, Length] = {}
        self._expected: dict[str, Length] = {}
        self._runs: deque[_Run] = deque(maxlen=_RECENT_RUNS)
        self._first, self._longest = _Run({}, 0), 0
        self._rules: list[_Rule] = []
        # The keys in which the completed trials differ. Of any other, the effect is unknown.
        self._varied: set[str] = set()
        self._trends: list[_Trend] = []

    def add(self, trial_id: str, params: Params) -> None:
        self._params[trial_id] = params

    def __getitem__(self, trial_id: str) -> Length:
        if known := self._fixed or self._completed.get(trial_id):
            return known
        if trial_id not in self._expected:
            self._expected[trial_id] = self._expect(self._params[trial_id])
        return self._expected[trial_id]

    def learn(self, trial_id: str, evaluations: int) -> bool:
        """The trial has completed. Gives True if that may change the length of any trial."""
        if self._fixed or not evaluations:
            return False
        expected, knowledge = self[trial_id], self._knowledge()
        self._completed[trial_id] = Length.of(evaluations)
        self._runs.append(run := _Run(self._params[trial_id], evaluations))
        if not self._longest:
            self._first, self._rules = run, _rules_for(run)
        self._longest = max(self._longest, evaluations)
        self._varied |= self._differing(run.params)
        misfits = {r: abs(math.log(r.length(run.params, self._first) / evaluations)) for r in self._rules}
        self._rules = sorted((r for r in misfits if misfits[r] < math.log(_FIT)), key=misfits.__getitem__)
        self._trends = [] if self._rules else [_Trend(key, list(self._runs)) for key in self._varied]
        self._expected.clear()
        return not self._rules or expected != self[trial_id] or knowledge != self._knowledge()

    def _knowledge(self) -> tuple:
        return list(self._rules), len(self._varied), min(len(self._runs), _RUNS_FOR_A_RULE)

    def _differing(self, params: Params) -> set[str]:
        first = self._first.params
        return {key for key in params.keys() | first.keys() if params.get(key) != first.get(key)}

    def _expect(self, params: Params) -> Length:
        if not self._runs:
            return Length.of(0, is_sure=False)
        is_proven = len(self._runs) >= _RUNS_FOR_A_RULE or _Rule(None, None, 0) in self._rules
        length, is_agreed = self._by_rules(params) if self._rules else self._by_trends(params)
        is_sure = is_proven and is_agreed and self._differing(params) <= self._varied
        return Length.of(max(round(length), 1), is_sure)

    def _by_rules(self, params: Params) -> tuple[float, bool]:
        lengths = [rule.length(params, self._first) for rule in self._rules]
        return lengths[0], max(lengths) <= _AGREEMENT * min(lengths)

    def _by_trends(self, params: Params) -> tuple[float, bool]:
        """The estimate errs on the long side, which only puts the rungs late."""
        bounds = {trend: trend.bound(params) for trend in self._trends if trend.strength >= _TREND}
        strongest = max((trend.strength for trend in bounds), default=0)
        length = max((bounds[trend] for trend in bounds if trend.strength == strongest), default=math.inf)
        return min(length, self._longest), math.inf not in bounds.values()
