"""What it costs to get within 2 % of the best objective, tuning rate and decay, replayed on recorded curves.

Both sides search the same ranges, one trial at a time, and begin with the same guess at a config, drawn anew
for each search seed. A drawn rate or decay stands for the nearest recorded one.
Real runs at two rates never tie, so each rate's scores are scaled by its own factor, a hair above 1.
"""

import json
import logging
import math
import random
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain

import optuna
from ray import tune

from benchmarks.curve_sets import CURVES, ONE_KEY_FAMILIES
from benchmarks.record_curves import config_of
from benchmarks.replay import CurveTrainable, Done, replay
from raytrain.config.loader import shipped_file
from raytrain.driver.checks import Checks
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.search.space import Space
from raytrain.state.trial import set_name
from raytrain.trainables.family.trainable import FamilyTrainable
from raytrain.trainables.protocol import PreflightResult

SEARCH_SEEDS = 100
MAX_TRAININGS = 20
MAX_TRIALS = 200

# A search logs, for each evaluation: the best objective there, and the seconds since the one before.
Log = Callable[[float, float], None]
Search = Callable[["Recording", int, Log], None]


@dataclass(frozen=True)
class Recording:
    """One training seed's curves, a rate each."""

    family: str
    rates: list[float]
    decays: list[float]
    seconds: dict[str, float]
    sets_scored: list[int]
    curves: list[list[dict[str, float]]]

    def curve(self, rate: float) -> list[dict[str, float]]:
        nearest = self.rates.index(min(self.rates, key=lambda known: abs(math.log(known / rate))))
        hair = 1 + 1e-9 * random.Random(rate).random()
        return [{name: value * hair for name, value in point.items()} for point in self.curves[nearest]]

    def weights(self, gap: float) -> str:
        """The recorded average whose 1 - decay is nearest to `gap`."""
        return set_name(min(self.decays, key=lambda decay: abs(math.log((1 - decay) / gap))))

    def guess(self, seed: int) -> dict[str, float]:
        rng = random.Random(seed)
        return {"lr": rng.choice(self.rates), "gap": 1 - rng.choice(self.decays)}


@cache
def _checked(family: str) -> tuple[PreflightResult, int]:
    """The family's run, and the steps of its warm-up."""
    with Checks(Request(no_ray=True)) as checks:
        trainable = FamilyTrainable(shipped_file(config_of(family), "configs", ".yaml", CURVES), {}, checks)
        return trainable.preflight(), trainable.warmup_steps({})


def raytrain_search(recording: Recording, seed: int, log: Log) -> None:
    run, warmup = _checked(recording.family)
    trainable = CurveTrainable({"seed": seed, "optim.lr": recording.guess(seed)["lr"]}, run, warmup)
    space = Space(trainable, {"optim.lr": tune.loguniform(recording.rates[0], recording.rates[-1])})

    def best_of_all_decays(params: dict, number: int) -> float:
        curve, seconds = recording.curve(params["optim.lr"]), run.eval_every_steps * recording.seconds["all"]
        if number > len(curve):
            log(math.inf, seconds)
            return math.nan
        value = min(curve[number - 1].values())
        log(value, seconds + recording.sets_scored[number - 1] * recording.seconds["scoring"])
        return value

    replay(plan_sweep(space, Request(trials=MAX_TRIALS)), best_of_all_decays)


def optuna_search(recording: Recording, seed: int, log: Log) -> None:
    """TPE and successive halving at the same rungs. A trial has one average, and scores only that."""
    run, _ = _checked(recording.family)
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    study.enqueue_trial(recording.guess(seed))
    seconds = run.eval_every_steps * recording.seconds["one"] + recording.seconds["scoring"]
    for _ in range(MAX_TRIALS):
        trial = study.ask()
        curve = recording.curve(trial.suggest_float("lr", recording.rates[0], recording.rates[-1], log=True))
        gaps = 1 - recording.decays[-1], 1 - recording.decays[0]
        weights = recording.weights(trial.suggest_float("gap", *gaps, log=True))
        values = [point[weights] for point in curve] + [math.inf] * (run.evaluations - len(curve))
        for number, value in enumerate(values, 1):
            log(value, seconds)
            trial.report(value, number)
            if number < len(values) and (math.isinf(value) or trial.should_prune()):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, min(values))


def cost(search: Search, recording: Recording, seed: int, target: float) -> tuple[float, float]:
    """Full trainings and seconds until the target is met. Infinite if it is not within the budget."""
    logged: list[tuple[float, float]] = []
    per_training = len(recording.sets_scored)

    def log(value: float, seconds: float) -> None:
        logged.append((value, seconds))
        if value <= target or len(logged) == MAX_TRAININGS * per_training:
            raise Done

    with suppress(Done):
        search(recording, seed, log)
    if logged[-1][0] > target:
        return math.inf, math.inf
    return len(logged) / per_training, sum(seconds for _, seconds in logged)


def costs_on(recording: Recording, search: Search) -> list[tuple[float, float]]:
    target = 1.02 * min(value for curve in recording.curves for point in curve for value in point.values())
    return [cost(search, recording, seed, target) for seed in range(SEARCH_SEEDS)]


def compare(title: str, ours: list[tuple[float, float]], theirs: list[tuple[float, float]]) -> None:
    medians = []
    for name, costs in {"raytrain": ours, "Optuna": theirs}.items():
        trainings, seconds = (sorted(values) for values in zip(*costs, strict=True))
        medians.append((statistics.median(trainings), statistics.median(seconds)))
        quartiles = f"{trainings[len(costs) // 4]:.1f} to {trainings[3 * len(costs) // 4]:.1f}"
        print(f"{title}, {name}: {medians[-1][0]:.1f} full trainings ({quartiles}), ", end="")
        print(f"{medians[-1][1]:.0f} s; {trainings.count(math.inf) / len(costs):.0%} never got there")
    steps, time = (peer / own for own, peer in zip(*medians, strict=True))
    if math.isfinite(steps):
        print(f"{title}: Optuna needs {steps:.2f}x the steps and {time:.2f}x the time")


def main() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    logging.getLogger("raytrain").setLevel(logging.ERROR)
    for family in ONE_KEY_FAMILIES:
        stored = json.loads((CURVES / f"{family}.json").read_text())
        recordings = [Recording(family, **stored | {"curves": curves}) for curves in stored["curves"]]
        ours, theirs = (
            [costs_on(r, search) for r in recordings] for search in (raytrain_search, optuna_search)
        )
        for seed, pair in enumerate(zip(ours, theirs, strict=True)):
            compare(f"{family}, training seed {seed}", *pair)
        if len(recordings) > 1:
            compare(f"{family}, all training seeds", list(chain(*ours)), list(chain(*theirs)))
