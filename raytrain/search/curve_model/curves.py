"""The learning curves that the model learns from: each trial's score so far at a few times, as ranks."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy

from raytrain.state.objective import Objective
from raytrain.state.trial import Evaluation

REDUCTION = 3
# A rung nearer to the end would save too little.
_LAST_RUNG_SHARE = 2 / 3
_KEPT_ROWS, _BEST_SHARE = 200, 0.4
_TILT = 0.25
# The violation of the constraints, and then the cost of each objective. NaN where a script has not told.
Costs = tuple[float, ...]
# Each trial's id maps to times, from 0 at the first rung to 1 at the end, and its costs then.
Rows = dict[str, list[tuple[float, Costs]]]


def rungs_for(evaluations: int, first: int = 1) -> list[int]:
    """At a ninth of a run, but not before `first`, and then at every threefold."""
    first = max(first, round(evaluations / REDUCTION**2))
    last = min(max(first, _LAST_RUNG_SHARE * evaluations), evaluations - 1)
    return [rung for power in range(evaluations.bit_length()) if (rung := first * REDUCTION**power) <= last]


class Length(NamedTuple):
    """A run of 0 evaluations is one of which nothing is known."""

    evaluations: int
    rungs: list[int]
    # A trial may pause on a guess, but is stopped only where its length is sure.
    is_sure: bool

    @classmethod
    def of(cls, evaluations: int, is_sure: bool = True, first_rung: int = 1) -> "Length":
        return cls(evaluations, rungs_for(evaluations, first_rung), is_sure)


@dataclass
class Curve:
    """One trial's evaluations under its first settings."""

    numbers: list[int] = field(default_factory=list)
    costs: list[Costs] = field(default_factory=list)
    has_ended: bool = False
    is_complete: bool = False
    has_failed: bool = False
    # A script may tell some metrics only at its end. What it has told before then counts no more.
    _told: int = 0

    @property
    def reached(self) -> int:
        return self.numbers[-1] if self.numbers else 0

    def add(self, evaluation: Evaluation, objective: Objective) -> None:
        # A clone's scores are partly its parent's, and evaluation 0 is of an untrained model.
        if evaluation.segment or not evaluation.number:
            return
        metrics = evaluation.metrics
        violation = sum(c.violation(metrics[c.metric]) for c in objective.constraints if c.metric in metrics)
        others = (o.cost(metrics[o.metric]) if o.metric in metrics else math.nan for o in objective.others)
        costs = (violation, objective.cost(evaluation.objective), *others)
        told = sum(name in metrics for name in objective.metrics)
        if told > self._told:
            # A metric that comes only at the end, such as a model's size, is taken to have held from the
            # start.
            self.costs = [
                (violation, *np.where(np.isnan(c[1:]), costs[1:], c[1:]).tolist()) for c in self.costs
            ]
        if self.costs and objective.score == "mean":
            means = np.array(self.costs[-1][1:])
            costs = (violation, *(means + (costs[1:] - means) / (len(self.costs) + 1)).tolist())
        elif self.costs and objective.score == "best" and told <= self._told:
            costs = min(self.costs[-1], costs, key=lambda each: each[:2])
        self.numbers.append(evaluation.number)
        self.costs.append(costs)
        self._told, self.has_ended = told, False

    def tells_all(self, objective: Objective) -> bool:
        return self._told == len(objective.metrics)

    def end(self, status: str, is_clone: bool) -> None:
        self.has_ended, self.has_failed = True, status in ("diverged", "failed")
        self.is_complete = status == "completed" and not is_clone

    def rows(self, run: Length, objective: Objective) -> list[tuple[float, Costs]]:
        """A trial that has diverged or failed is the worst from start to end."""
        length, rungs = run.evaluations, run.rungs
        if self.has_failed:
            return [(time, (math.inf,) * (1 + len(objective.all))) for time in ([0, 1] if rungs else [1])]
        marks = [rung for rung in rungs if rung + self.is_complete <= self.reached]
        # Another scheduler may stop a trial anywhere.
        if self.has_ended and not self.is_complete and self.reached not in [0, *marks]:
            marks.append(self.reached)
        times = [min(math.log(mark / rungs[0], length / rungs[0]), 1) if rungs else 1 for mark in marks]
        rows = [
            (time, self.costs[bisect_left(self.numbers, m)]) for time, m in zip(times, marks, strict=True)
        ]
        return [*rows, (1, self.costs[-1])] if self.is_complete and self.costs else rows


def mid_ranks(values: np.ndarray) -> np.ndarray:
    """From a half, with the mean for ties. scipy.stats has this too, but is slow to import."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2


def scored(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of each row: the number of its trial, its time, and its rank as a quantile of a normal distribution.

    With ranks, the objective's scale and its outliers do not matter. A row ranks by its violation, and then
    by the number of rows that dominate it.
    """
    flat = [(owner, *row) for owner, own in enumerate(rows.values()) for row in own]
    owners, times, costs = (np.array(column) for column in zip(*flat, strict=True))
    violations, values = costs[:, 0], costs[:, 1:]
    if values.shape[1] == 1:
        behind = np.unique(costs, axis=0, return_inverse=True)[1].ravel()
    else:
        is_no_worse = ~(values[:, None] > values).any(axis=2)
        dominates = is_no_worse & ~is_no_worse.T & (violations[:, None] == violations)
        behind = dominates.sum(axis=0) + np.searchsorted(np.sort(violations), violations)
    # The first objective picks the winner, so it tilts the rows that tie in dominance.
    in_order = np.unique(np.column_stack([behind, values[:, 0]]), axis=0, return_inverse=True)[1].ravel()
    ranks = (1 - _TILT) * mid_ranks(behind) + _TILT * mid_ranks(in_order)
    scores = scipy.special.ndtri(ranks / len(behind))
    return owners, times.astype(float), scores / (scores.std() + 1e-9)


def most_telling(rows: Rows) -> Rows:
    """The best trials and the last ones, in their order. A Gaussian process costs the cube of its rows."""
    if sum(map(len, rows.values())) <= _KEPT_ROWS:
        return rows
    names, (owners, _, scores) = list(rows), scored(rows)
    by_score = [names[owner] for owner in dict.fromkeys(owners[np.argsort(scores, kind="stable")])]
    kept: dict[str, int] = {}
    for order, most in ((by_score, _BEST_SHARE * _KEPT_ROWS), (names[::-1], _KEPT_ROWS)):
        for name in order:
            if sum(kept.values()) < most:
                kept[name] = len(rows[name])
    return {name: own for name, own in rows.items() if name in kept}
