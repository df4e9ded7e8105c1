"""How often `--confirm` says "better", in simulated sweeps through the real controller."""

import logging
import random
from collections.abc import Callable
from itertools import product

from ray import tune

from benchmarks.replay import CurveTrainable, replay
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.search.space import Space
from raytrain.state.objective import Objective
from raytrain.state.spec import SweepSpec
from raytrain.state.trial import RAW, set_name
from raytrain.trainables.protocol import PreflightResult

_SWEEPS, _TRIALS, _EVALUATIONS = 200, 6, 3
_DECAYS = [0.9, 0.99, 0.999]
# Each has a deviation of about 1.
NOISES: dict[str, Callable[[random.Random], float]] = {
    "normal": lambda rng: rng.gauss(0, 1),
    "skewed": lambda rng: rng.lognormvariate(0, 1) / 2.16,
    "two values": lambda rng: rng.choice([-1.0, 1.0]),
}


def simulated(noise: str, seeds: int, seed: int, gain: float) -> str:
    """The verdict of one sweep. Each score of each weight set has noise of its own.

    The config has no average, and the sweep three, so the best of all would favour the trials.
    """

    def scores(params: dict, number: int) -> dict[str, dict[str, float]]:
        rng, level = random.Random(repr([seed, params, number])), -gain * (params["x"] > 0.1)
        return {name: {"cost": level + NOISES[noise](rng)} for name in [RAW, *map(set_name, _DECAYS)]}

    spec = SweepSpec("train", {"seed": seed, "ema": {"decay": None}}, Objective("cost", "min"), "simulated")
    trainable = CurveTrainable({"seed": seed, "x": 0.0}, PreflightResult(spec, _EVALUATIONS, 1))
    space = Space(trainable, {"x": tune.uniform(0, 1), "ema.decay": tune.choice(_DECAYS)})
    confirmation = replay(
        plan_sweep(space, Request(trials=_TRIALS)), scores, options=Request(confirm=seeds)
    ).confirmation
    return confirmation.verdict if confirmation else "baseline"


def main() -> None:
    logging.getLogger("raytrain").setLevel(logging.ERROR)
    for gain, noise, seeds in [*product([0], NOISES, [2, 3, 5]), *product([2], ["normal"], [2, 3, 5, 10])]:
        verdicts = [simulated(noise, seeds, seed, gain) for seed in range(_SWEEPS)]
        print(f"Gain {gain}, {noise} noise, {seeds} seeds: better in {verdicts.count('better')} of {_SWEEPS}")
