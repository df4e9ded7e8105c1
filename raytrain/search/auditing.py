"""Choosing the stopped trials that are run to their end, to see whether early stopping has lost anything."""

import random
from bisect import bisect_left

from raytrain import seeds
from raytrain.state.objective import RankKey
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial


def to_audit(state: SweepState, count: int) -> list[Trial]:
    """To make `count` in all: in turn the most promising, and one at random, which may start slowly."""
    stopped = [trial for trial in state.at_size() if trial.status == "stopped" and trial.evaluations]
    stopped = [trial for trial in stopped if trial.id not in state.stopped]
    fields = {number: _rank_keys_at(state, number) for number in {t.evaluations[-1].number for t in stopped}}

    def share_ahead(trial: Trial) -> float:
        field = fields[trial.evaluations[-1].number]
        return bisect_left(field, trial.rank_key(state.spec.objective)) / len(field)

    stopped.sort(key=lambda trial: (share_ahead(trial), -trial.step))
    chosen = []
    for turn in range(len(state.audited), min(count, len(state.audited) + len(stopped))):
        rng = random.Random(seeds.derive(state.spec.config["seed"], "audit", turn))
        chosen.append(stopped.pop(rng.randrange(len(stopped)) if turn % 2 else 0))
    return chosen


def _rank_keys_at(state: SweepState, number: int) -> list[RankKey]:
    """Of each trial that has come so far, its best until then."""
    rank_key = state.spec.objective.rank_key
    curves = [[e for e in trial.evaluations if e.number <= number] for trial in state.at_size()]
    return sorted(min(rank_key(e.metrics) for e in c) for c in curves if c and c[-1].number == number)
