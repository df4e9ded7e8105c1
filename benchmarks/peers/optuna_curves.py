"""Optuna's searches on a task of recorded curves."""

import math
import random
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.pruners import MedianPruner, SuccessiveHalvingPruner
from optuna.samplers import GPSampler, TPESampler
from optuna.trial import TrialState

from benchmarks.curve_sets import EVALUATIONS, Task

# Five random trials in place of ten did best on the public curves, and so did pruning from the start.
_FEW = {"n_startup_trials": 5}
SETTINGS: dict[str, Any] = {
    "tpe-defaults": lambda seed: (TPESampler(seed=seed), MedianPruner()),
    "tpe-median": lambda seed: (TPESampler(seed=seed, **_FEW), MedianPruner(n_startup_trials=1)),
    "tpe-halving": lambda seed: (TPESampler(seed=seed, **_FEW), SuccessiveHalvingPruner(min_resource=1)),
    "gp-halving": lambda seed: (GPSampler(seed=seed, **_FEW), SuccessiveHalvingPruner(min_resource=1)),
}


def evaluations(name: str, task: Task, baseline: list[float], seed: int) -> Iterator[float]:
    """The cost at each evaluation that the search pays for, one trial at a time."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler, pruner = SETTINGS[name](seed)
    study, rng = optuna.create_study(sampler=sampler, pruner=pruner), random.Random(seed)
    ranges = {
        f"x{k}": IntDistribution(0, n - 1) if n else FloatDistribution(0, 1)
        for k, n in enumerate(task.levels)
    }
    study.enqueue_trial(task.values(baseline))
    tried: list[dict[str, float]] = []
    while len(tried) != (math.prod(task.levels) or None):
        trial = study.ask(ranges)
        if trial.params in tried:
            # raytrain repeats no trial, so a repeat costs the peer nothing either.
            study.tell(trial, state=TrialState.FAIL)
            study.enqueue_trial(task.values([rng.random() for _ in task.levels]))
            continue
        tried.append(trial.params)
        costs = [math.inf if math.isnan(cost) else cost for cost in task.curve(trial.params)]
        for number, cost in enumerate(costs, 1):
            yield cost
            trial.report(cost, number)
            if math.isinf(cost) or (number < EVALUATIONS and trial.should_prune()):
                break
        # GPSampler learns only from completed trials, so it is given a pruned one's best as its result.
        if (number == EVALUATIONS or isinstance(sampler, GPSampler)) and math.isfinite(min(costs[:number])):
            study.tell(trial, min(costs[:number]))
        else:
            study.tell(trial, state=TrialState.PRUNED)
