"""The scheduler that a name or a Ray Tune object stands for, set up for a run's evaluations."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray.tune import schedulers as tune

from raytrain.config.schema import CHANGES
from raytrain.config.trees import flatten, nest
from raytrain.config.typed import plain
from raytrain.errors import require, suggest
from raytrain.search.curve_model.curves import REDUCTION, rungs_for
from raytrain.search.schedulers.cloning import mutate
from raytrain.search.schedulers.forecast import ForecastStopping, FreezeThaw
from raytrain.search.schedulers.promotion_asha import PromotionASHA
from raytrain.search.schedulers.rules import EVALUATIONS, OwnScheduler, Rules
from raytrain.search.schedulers.stopping_asha import StoppingASHA
from raytrain.search.space import Params, Space
from raytrain.search.tune_adapter import attributes
from raytrain.trainables.protocol import PreflightResult

FORECAST = "forecast"
NAMES = (FORECAST, "asha", "hyperband", "median", "pbt", "pb2", "fifo")

_CANNOT_PAUSE = (
    "{} pauses or clones trials, and a script can only be stopped: use forecast, asha, median or fifo"
)


@dataclass(frozen=True)
class SchedulerSpec:
    """An unused scheduler, and what the sweep needs to know of it."""

    prototype: tune.TrialScheduler
    # Differs between schedulers that would decide differently.
    name: str
    rules: Rules
    # The keys that a clone may change, and how they look to the scheduler.
    mutated: list[str]
    encode: Callable[[Params], dict[str, Any]]
    decode: Callable[[dict[str, Any]], Params]

    @property
    def is_synchronous(self) -> bool:
        """Its trials wait for each other, so all are drawn at once, and the baseline runs apart."""
        return isinstance(self.prototype, tune.HyperBandScheduler | tune.PopulationBasedTraining)


def make_scheduler(given: Any, space: Space, run: PreflightResult) -> SchedulerSpec:
    if isinstance(given, str):
        require(given in NAMES, f"unknown scheduler '{given}': {suggest(given, NAMES)}")
        scheduler, name = (
            _for_script(given) if space.trainable.is_script else _named(given, space, run),
            given,
        )
    else:
        is_scheduler = isinstance(given, tune.TrialScheduler)
        require(is_scheduler, f"scheduler must be a name or a Ray Tune scheduler, got {given!r}")
        scheduler, name = copy.deepcopy(given), attributes.identity_of(given)
    pauses = isinstance(scheduler, tune.HyperBandScheduler | tune.PopulationBasedTraining)
    require(not (pauses and space.trainable.is_script), _CANNOT_PAUSE.format(type(scheduler).__name__))
    attributes.set_objective(scheduler, run.spec.objective)
    mutations = attributes.prepare_mutations(scheduler)
    mutated = list(flatten(mutations))
    if isinstance(scheduler, tune.PopulationBasedTraining):
        has_changes = space.trainable.baseline.get(CHANGES)
        require(not has_changes, f"population-based training writes {CHANGES}: leave it out")
        mutated = mutated or list(space.dimensions)
    for key in mutated:
        require(key in space.dimensions, f"the scheduler mutates '{key}', which is not a dimension")
    encode: Any = nest if any(isinstance(value, dict) for value in mutations.values()) else dict
    decode: Any = partial(_clamped, space)
    if name == "pb2":
        encode, decode = (
            partial(_positions, space),
            lambda units: space.at([units[k] for k in space.dimensions]),
        )
    rules = scheduler.rules() if isinstance(scheduler, OwnScheduler) else attributes.rules_of(scheduler)
    return SchedulerSpec(scheduler, name, rules, mutated, encode, decode)


def _for_script(name: str) -> tune.TrialScheduler:
    require(name in (FORECAST, "asha", "median", "fifo"), _CANNOT_PAUSE.format(name))
    if name == FORECAST:
        return ForecastStopping()
    if name == "median":
        return tune.MedianStoppingRule(EVALUATIONS, grace_period=REDUCTION, min_time_slice=math.inf)
    return StoppingASHA() if name == "asha" else tune.FIFOScheduler()


def first_rung(space: Space, run: PreflightResult) -> int:
    """At about a ninth of the evaluations, but past the longest warm-up in the space."""
    warmup = max(map(space.trainable.warmup_steps, [{}, *(segment.values for segment in space.samples)]))
    return min(
        max(round(run.evaluations / REDUCTION**2), warmup // run.eval_every_steps + 1), run.evaluations
    )


def _named(name: str, space: Space, run: PreflightResult) -> tune.TrialScheduler:
    count, first = run.evaluations, first_rung(space, run)
    if name == FORECAST:
        return FreezeThaw(rungs_for(count, first), count)
    if name == "asha":
        rungs = (first * REDUCTION**power for power in range(count.bit_length()))
        return PromotionASHA([rung for rung in rungs if rung < count])
    if name == "hyperband":
        return tune.HyperBandScheduler(EVALUATIONS, None, None, count, REDUCTION, stop_last_trials=False)
    if name == "median":
        return tune.MedianStoppingRule(EVALUATIONS, grace_period=first, min_time_slice=math.inf)
    if name == "fifo":
        return tune.FIFOScheduler()
    require(space.dimensions, f"{name} needs a swept key other than ema.decay")
    # In step with each other, trials are compared and cloned at equal steps, whatever their speed.
    common: dict[str, Any] = {"time_attr": EVALUATIONS, "perturbation_interval": first, "synch": True}
    if name == "pbt":
        return tune.PopulationBasedTraining(custom_explore_fn=lambda params: mutate(space, params), **common)
    from ray.tune.schedulers.pb2 import PB2

    return PB2(hyperparam_bounds={key: [0.0, 1.0] for key in space.dimensions}, **common)


def _clamped(space: Space, config: dict[str, Any]) -> Params:
    values = plain(flatten(config) | config)
    return {k: d.nearest(values[k]) if k in values else d.at(0.5) for k, d in space.dimensions.items()}


def _positions(space: Space, params: Params) -> dict[str, float]:
    return {key: 0.5 if unit is None else unit for key, unit in space.positions(params).items()}
