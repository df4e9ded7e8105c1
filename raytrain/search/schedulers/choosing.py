"""Schedulers, set up for a run's evaluations and checked against its objective."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray.tune import schedulers as tune

from raytrain.config.schema import Config
from raytrain.config.trees import flatten, nest
from raytrain.config.typed import plain
from raytrain.errors import InputError, require, suggest
from raytrain.search.schedulers.cloning import mutate
from raytrain.search.schedulers.halving import WAITING_PER_RUNG, Halving
from raytrain.search.schedulers.rungs import EVALUATIONS, SECONDS, STEPS, decision_times, rung_steps
from raytrain.search.space import Params, Space
from raytrain.training.orders import Objective
from raytrain.training.plan import Plan
from raytrain.training.schedules import warmup_steps

NAMES = ("asha", "hyperband", "median", "pbt", "pb2", "fifo")

_REDUCTION = 3


@dataclass(frozen=True)
class Scheduling:
    """An unused scheduler, and what the controller needs to know of it."""

    prototype: tune.TrialScheduler
    # Differs between schedulers that would decide differently.
    name: str
    rungs: list[int]
    # The keys that a clone may change, and how they look to the scheduler.
    mutated: list[str]
    encode: Callable[[Params], dict[str, Any]]
    decode: Callable[[dict[str, Any]], Params]

    @property
    def is_synchronous(self) -> bool:
        """Its trials wait for each other, so all are drawn at once, and the baseline runs apart."""
        return isinstance(self.prototype, tune.HyperBandScheduler | tune.PopulationBasedTraining)

    @property
    def most_waiting(self) -> float:
        """How many unfinished trials can be without a worker. At each rung, one may be due to go on."""
        if isinstance(self.prototype, Halving):
            return (WAITING_PER_RUNG + 1) * len(self.rungs)
        return math.inf if self.is_synchronous else 0


def make_scheduling(spec: Any, space: Space, plan: Plan, objective: Objective) -> Scheduling:
    if isinstance(spec, str):
        require(spec in NAMES, f"unknown scheduler '{spec}': {suggest(spec, NAMES)}")
        scheduler, name = _named(spec, space, plan), spec
    else:
        is_scheduler = isinstance(spec, tune.TrialScheduler)
        require(is_scheduler, f"scheduler must be a name or a Ray Tune scheduler, got {spec!r}")
        scheduler, name = copy.deepcopy(spec), _describe(spec)
    _aim(scheduler, objective)
    mutations = getattr(scheduler, "_hyperparam_mutations", {})
    mutated = list(flatten(mutations))
    if isinstance(scheduler, tune.PopulationBasedTraining):
        require(
            not space.config.train.changes, "population-based training writes train.changes: leave it out"
        )
        scheduler._log_config = False
        mutated = mutated or list(space.dimensions)
    for key in mutated:
        require(
            key in space.dimensions, f"the scheduler mutates '{key}', which is not a dimension of the space"
        )
    encode: Any = nest if any(isinstance(value, dict) for value in mutations.values()) else dict
    decode: Any = partial(_clamped, space)
    if name == "pb2":
        encode, decode = (
            partial(_positions, space),
            lambda units: space.at([units[k] for k in space.dimensions]),
        )
    return Scheduling(scheduler, name, rung_steps(scheduler, plan), mutated, encode, decode)


def _named(name: str, space: Space, plan: Plan) -> tune.TrialScheduler:
    count = len(plan.eval_steps)
    configs = [space.config, *(space.config_of(phase.values) for phase in space.samples)]
    first = max(_first_rung(config, plan) for config in configs)
    if name == "asha":
        rungs = (first * _REDUCTION**power for power in range(count.bit_length()))
        return Halving(EVALUATIONS, [rung for rung in rungs if rung < count])
    if name == "hyperband":
        return tune.HyperBandScheduler(EVALUATIONS, None, None, count, _REDUCTION, stop_last_trials=False)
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


def _first_rung(config: Config, plan: Plan) -> int:
    """About a ninth of the evaluations, but past the rate's warm-up and the start of averaging."""
    settled = max(warmup_steps(config.optim.schedule, plan.steps_per_epoch), config.ema.start_step)
    count = len(plan.eval_steps)
    return min(max(round(count / _REDUCTION**2), settled // plan.eval_every_steps + 1), count)


def _clamped(space: Space, config: dict[str, Any]) -> Params:
    values = plain(flatten(config) | config)
    return {
        key: d.nearest(values[key]) if key in values else d.at(0.5) for key, d in space.dimensions.items()
    }


def _positions(space: Space, params: Params) -> dict[str, float]:
    positions = {key: dimension.position(params.get(key)) for key, dimension in space.dimensions.items()}
    return {key: 0.5 if position is None else position for key, position in positions.items()}


def _aim(scheduler: tune.TrialScheduler, objective: Objective) -> None:
    name, metric, mode = type(scheduler).__name__, scheduler.metric, getattr(scheduler, "_mode", None)
    if isinstance(scheduler, tune.ResourceChangingScheduler):
        raise InputError(f"{name} cannot be used: every trial of a sweep has the same resources")
    require(
        metric in (None, "objective", objective.metric) and mode in (None, objective.mode),
        f"{name} has metric={metric!r} and mode={mode!r}, but the objective is "
        f"{objective.metric} ({objective.mode}): leave them out",
    )
    clock, clocks = getattr(scheduler, "_time_attr", STEPS), (EVALUATIONS, STEPS, SECONDS)
    require(clock in clocks, f"{name} has time_attr='{clock}': {suggest(clock, clocks)}")
    scheduler.set_search_properties(None if metric else "objective", None if mode else objective.mode)


def _describe(scheduler: tune.TrialScheduler) -> str:
    values = {
        name.strip("_"): v for name, v in vars(scheduler).items() if isinstance(v, str | int | float) and v
    }
    if isinstance(scheduler, tune.ASHAScheduler):
        values["grace_period"] = min(decision_times(scheduler, 0), default=0)
    arguments = ", ".join(f"{name}={value}" for name, value in sorted(values.items()))
    return f"{type(scheduler).__name__}({arguments})"
