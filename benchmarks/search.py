"""What it costs to get within 2 % of the best objective, tuning rate and decay, replayed on recorded curves.

Both sides search the same ranges, one trial at a time, and begin with the same guess at a config, drawn anew
for each search seed. A drawn rate or decay stands for the nearest recorded one.
Real runs at two rates never tie, so each rate's scores are scaled by its own factor, a hair above 1.
"""

import json
import math
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice

import optuna
from ray import tune

from benchmarks.record_curves import CURVES, config_of
from raytrain.config.reading import read_draft
from raytrain.results.record import Record
from raytrain.search.preflight import Inspection, inspect
from raytrain.search.schedulers.choosing import make_scheduling
from raytrain.search.searchers.choosing import DEFAULT_SEARCH, make_searcher
from raytrain.search.space import Space
from raytrain.search.strategy import Strategy
from raytrain.training.ema import set_name
from raytrain.training.orders import Evaluation

FAMILIES = ("mlp", "flow", "policy", "diffusion")
SEARCH_SEEDS = 100
MAX_TRAININGS = 20
MAX_TRIALS = 200

# A search yields, for each evaluation: the best objective there, and the seconds since the one before.
Search = Iterator[tuple[float, float]]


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
def _inspected(family: str) -> Inspection:
    return inspect(read_draft(config_of(family)).build())


def raytrain_search(recording: Recording, seed: int) -> Search:
    inspection, decays = _inspected(recording.family), recording.decays
    plan, objective = inspection.plan, inspection.objective
    domains = {
        "optim.lr": tune.loguniform(recording.rates[0], recording.rates[-1]),
        "ema.decay": tune.choice(decays),
    }
    space = Space(
        read_draft(config_of(recording.family)).updated(
            {"seed": seed, "optim.lr": recording.guess(seed)["lr"]}
        ),
        domains,
    )
    record = Record("replay", replace(inspection.setup("tune", CURVES, {}), trials=MAX_TRIALS))
    searcher = make_searcher(DEFAULT_SEARCH, space, objective)
    strategy = Strategy(record, space, searcher, make_scheduling("asha", space, plan, objective))
    while trial := strategy.next_trial(()):
        number, curve = len(trial.evaluations), recording.curve(trial.phases[0].params["optim.lr"])
        seconds = plan.eval_every_steps * recording.seconds["all"]
        if number == len(curve):
            strategy.end(trial, "diverged")
            yield math.inf, seconds
            continue
        value = min(curve[number].values())
        trial.step, trial.total_steps = plan.eval_steps[number], plan.total_steps
        trial.evaluations.append(Evaluation(trial.step, number + 1, {"best": {}}, "best", value, {}))
        if not trial.best or value < trial.best.objective:
            trial.best_index = number
        strategy.evaluated(trial)
        yield value, seconds + recording.sets_scored[number] * recording.seconds["scoring"]


def optuna_search(recording: Recording, seed: int) -> Search:
    """TPE and successive halving at the same rungs. A trial has one average, and scores only that."""
    plan = _inspected(recording.family).plan
    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    study.enqueue_trial(recording.guess(seed))
    seconds = plan.eval_every_steps * recording.seconds["one"] + recording.seconds["scoring"]
    for _ in range(MAX_TRIALS):
        trial = study.ask()
        curve = recording.curve(trial.suggest_float("lr", recording.rates[0], recording.rates[-1], log=True))
        gaps = 1 - recording.decays[-1], 1 - recording.decays[0]
        weights = recording.weights(trial.suggest_float("gap", *gaps, log=True))
        values = [point[weights] for point in curve] + [math.inf] * (len(plan.eval_steps) - len(curve))
        for number, value in enumerate(values, 1):
            yield value, seconds
            trial.report(value, number)
            if number < len(values) and (math.isinf(value) or trial.should_prune()):
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, min(values))


def cost(search: Search, target: float, evaluations_per_training: int) -> tuple[float, float]:
    """Full trainings and seconds until the target is met. Infinite if it is not within the budget."""
    total = 0.0
    for count, (value, seconds) in enumerate(islice(search, MAX_TRAININGS * evaluations_per_training), 1):
        total += seconds
        if value <= target:
            return count / evaluations_per_training, total
    return math.inf, math.inf


def costs_on(recording: Recording, search: Callable[[Recording, int], Search]) -> list[tuple[float, float]]:
    target = 1.02 * min(value for curve in recording.curves for point in curve for value in point.values())
    return [cost(search(recording, seed), target, len(recording.sets_scored)) for seed in range(SEARCH_SEEDS)]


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
    for family in FAMILIES:
        stored = json.loads((CURVES / f"{family}.json").read_text())
        recordings = [Recording(family, **stored | {"curves": curves}) for curves in stored["curves"]]
        ours, theirs = (
            [costs_on(r, search) for r in recordings] for search in (raytrain_search, optuna_search)
        )
        for seed, pair in enumerate(zip(ours, theirs, strict=True)):
            compare(f"{family}, training seed {seed}", *pair)
        if len(recordings) > 1:
            compare(f"{family}, all training seeds", list(chain(*ours)), list(chain(*theirs)))
