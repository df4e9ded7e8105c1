"""How many evaluations each trial's run has, and so where its rungs lie.

A script shows its length only by completing, and a swept key may set it. So every simple rule that fits the
completed trials is kept, and a trial's length is sure where those rules agree.
"""

from collections import deque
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
        # Each key that goes with longer runs maps to its direction, and how far that way one has completed.
        self._trends: dict[str, tuple[float, float]] = {}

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
        self._rules = [
            r for r in self._rules if 1 / _FIT < r.length(run.params, self._first) / evaluations < _FIT
        ]
        self._trends = {} if self._rules else self._find_trends()
        self._expected.clear()
        return expected != self[trial_id] or knowledge != self._knowledge()

    def _knowledge(self) -> tuple:
        counts = len(self._rules), len(self._varied), min(len(self._runs), _RUNS_FOR_A_RULE)
        return counts, self._longest, self._trends

    def _differing(self, params: Params) -> set[str]:
        first = self._first.params
        return {key for key in params.keys() | first.keys() if params.get(key) != first.get(key)}

    def _find_trends(self) -> dict[str, tuple[float, float]]:
        trends = {}
        for key in self._varied:
            pairs = [
                (run.params[key], run.evaluations) for run in self._runs if is_number(run.params.get(key))
            ]
            if pairs and np.ptp(pairs, axis=0).all():
                correlation = np.corrcoef(scipy.stats.rankdata(pairs, axis=0).T)[0, 1]
                if abs(correlation) >= _TREND:
                    sign = np.sign(correlation)
                    trends[key] = sign, max(sign * value for value, _ in pairs)
        return trends

    def _expect(self, params: Params) -> Length:
        if not self._runs:
            return Length.of(0, is_sure=False)
        is_sure = self._differing(params) <= self._varied
        if not self._rules:
            # The script may stop by itself. A length that is too great only puts the rungs late.
            return Length.of(self._longest, is_sure and not self._may_be_longest(params))
        lengths = [rule.length(params, self._first) for rule in self._rules]
        is_proven = len(self._runs) >= _RUNS_FOR_A_RULE or _Rule(None, None, 0) in self._rules
        is_sure &= is_proven and max(lengths) <= _AGREEMENT * min(lengths)
        return Length.of(max(round(lengths[0]), 1), is_sure)

    def _may_be_longest(self, params: Params) -> bool:
        """Whether it lies beyond the completed trials on a trend, or has an option that none of them had."""
        for key, value in params.items():
            if not is_number(value):
                if all(run.params.get(key) != value for run in self._runs):
                    return True
            elif (trend := self._trends.get(key)) and trend[0] * value > trend[1]:
                return True
        return False
