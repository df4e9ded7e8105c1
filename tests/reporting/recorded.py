"""States of sweeps whose objective is a formula, so that a test knows what is true of them."""

import math
import random
from functools import cache

from ray import tune

from raytrain.config.trees import nest
from raytrain.errors import Failure
from raytrain.search.space import Space
from raytrain.state.objective import Objective
from raytrain.state.spec import Axis, SweepSpec
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Evaluation, Trial, set_name
from tests.support.running import TOY, trainable_of

RATES = {"optim.lr": tune.loguniform(1e-4, 1e-1)}
SPACE = RATES | {
    "optim.weight_decay": tune.choice([0.0, tune.loguniform(1e-4, 1)]),
    "ema.decay": tune.choice([0.3, 0.6]),
}
EVALUATIONS, STEPS = 9, 36


def bowl(value, best):
    """Zero at `best`, and one at a tenth or ten times that."""
    return math.log10(value / best) ** 2


def by_rate(values):
    return None if values["optim.lr"] > 0.03 else bowl(values["optim.lr"], 3e-3)


def settled(share):
    """What is left to learn after this share of the training."""
    return math.exp(-12 * share)


@cache
def _toy(*overrides):
    return trainable_of(TOY, dict(overrides))


def recorded(space, cost, trials=16, *, stop=False, curve=settled, noise=0.01, seed=0, mode="min", **more):
    """`cost` takes the swept values, and gives None for a trial that diverges.

    With `stop`, a trial that is not in the best third so far is stopped at the first or third evaluation.
    `head_start` takes the swept values too, and lowers the cost by what has faded out by the end.
    """
    head_start = more.pop("head_start", lambda params: 0)
    by_decay, overrides = more.pop("by_decay", lambda decay: 0), more.pop("overrides", {})
    searched, rng = Space(_toy(*overrides.items()), space, **more), random.Random(seed)
    spec = SweepSpec(
        "tune", nest(searched.trainable.baseline), Objective("mse", mode), str(TOY), None, overrides
    )
    (spec.space, spec.decays), spec.trials = searched.axes(), trials
    spec.scheduler, spec.rungs = ("asha", [4, 12]) if stop else ("fifo", [])
    # A Latin hypercube: each key's range is covered evenly.
    orders = [rng.sample(range(trials - 1), trials - 1) for _ in searched.dimensions]
    drawn = [searched.at([(order[n] + 0.5) / (trials - 1) for order in orders]) for n in range(trials - 1)]
    state, seen = SweepState("recorded", spec, "finished", wall_seconds=trials), {1: [], 3: []}
    for index, params in enumerate([searched.baseline().params, *map(searched.active, drawn)]):
        trial = Trial(f"t{index:03d}", [ConfigSegment(params, params)], not index, total_steps=STEPS)
        state.trials.append(trial)
        level, luck = cost(params), rng.gauss(0, noise)
        if level is None:
            trial.status, trial.step, trial.reset_steps = "diverged", 3, [1, 2]
            trial.failure = Failure("the loss is not finite")
            continue
        trial.status, trial.weights = "completed", f"weights/{trial.id}"
        for number in range(1, EVALUATIONS + 1):
            base = 1 + level + luck + curve(number / EVALUATIONS) + rng.gauss(0, noise / 4)
            base -= head_start(params) * (1 - number / EVALUATIONS)
            costs = {set_name(decay): base + by_decay(decay) for decay in [None, *searched.decays]}
            _evaluate(trial, number, costs, spec.objective)
            if stop and number in seen:
                seen[number].append(base)
                if index and base > sorted(seen[number])[len(seen[number]) // 3]:
                    trial.status = "stopped"
                    break
    return state


def cut_short(trial, evaluations):
    """Put a trial back to where it was after this many evaluations, each better than the one before."""
    trial.status, trial.evaluations = "running", trial.evaluations[:evaluations]
    trial.step, trial.best_index = (
        evaluations * STEPS // EVALUATIONS,
        evaluations - 1 if evaluations else None,
    )


def _evaluate(trial, number, costs, objective):
    scores = {name: {"mse": objective.cost(cost)} for name, cost in costs.items()}
    best = min(costs, key=costs.get)
    trial.step = number * STEPS // EVALUATIONS
    trial.evaluations.append(Evaluation(trial.step, number, scores, best, scores[best]["mse"], {}))
    trial.seconds = {"compute": 0.1 * number, "evaluation": 0.02 * number}
    if not trial.best or costs[best] < objective.cost(trial.best.objective):
        trial.best_index = number - 1


def with_more_keys(state, count):
    """Keys that have no effect."""
    rng = random.Random(0)
    for key in (f"loss_weights.term_{number}" for number in range(count)):
        state.spec.space[key] = Axis("0 to 1", "tune.uniform(0, 1)", 0.0, 1.0)
        for trial in state.trials:
            trial.segments[0].params[key] = rng.random()
    return state


def page_of(folder):
    return (folder / "report.html").read_text().partition("</main>")[0]
