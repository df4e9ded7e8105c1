"""The private attributes of Ray Tune's schedulers and searchers, which have no public way to be asked."""

import math
import sys
from contextlib import suppress
from typing import Any

import ray
from ray.tune import schedulers as tune

from raytrain.errors import InputError, require, suggest
from raytrain.search.schedulers.rules import EVALUATIONS, SECONDS, STEPS, STOPS, Rules
from raytrain.state.objective import Objective

# These settings tell two of Tune's schedulers apart. They are listed, so that an attribute which a later Ray
# adds does not keep a stored sweep from resuming.
_IDENTIFYING = """burn_in_period eta grace_period hard_stop log_config max_t max_t_attr metric metric_op
min_samples_required min_time_slice mode next_perturbation_sync perturbation_interval policy_file
quantile_fraction reduction_factor require_attrs resample_probability s_max_1 stop_last_trials synch time_attr
worst""".split()  # noqa: SIM905


def rules_of(scheduler: Any) -> Rules:
    """The rungs for the preview and the report. Where an attribute is gone, they are unknown."""
    try:
        return _rules_of(scheduler)
    except AttributeError:
        return Rules(f"its rungs cannot be read in Ray {ray.__version__}", times=None)


def _rules_of(scheduler: Any) -> Rules:
    if getattr(scheduler, "_time_attr", None) == SECONDS:
        return Rules("decides by seconds of worker time, so its decisions cannot be repeated", SECONDS)
    if isinstance(scheduler, tune.ASHAScheduler):
        times = _asha_times(scheduler)
        return Rules(STOPS, scheduler._time_attr, times, [1 / scheduler._reduction_factor] * len(times))
    if isinstance(scheduler, tune.HyperBandScheduler):
        brackets = range(scheduler._s_max_1)
        starts = {bracket: scheduler._get_r0(bracket) for bracket in brackets}
        times = [start * scheduler._eta**k for size, start in starts.items() if start for k in range(size)]
        sizes = [scheduler._get_n0(bracket) for bracket in brackets]
        text = "trials pause at {}, and the best of each bracket go on"
        return Rules(text, scheduler._time_attr, sorted(times), bracket_sizes=sizes)
    if isinstance(scheduler, tune.MedianStoppingRule):
        first = math.ceil(scheduler._grace_period)
        return Rules(STOPS, scheduler._time_attr, range(first, sys.maxsize), [0.6])
    if isinstance(scheduler, tune.PopulationBasedTraining):
        interval = math.ceil(scheduler._perturbation_interval)
        first = max(interval, math.ceil(scheduler._burn_in_period))
        text = "trials pause at {}, where the worst become mutated clones of the best"
        return Rules(text, scheduler._time_attr, range(first, sys.maxsize, interval))
    return Rules("every trial runs to the end" if _is_rays(scheduler) else "your own rules")


def _asha_times(scheduler: Any) -> list[float]:
    times = [time for bracket in scheduler._brackets for time, _ in bracket._rungs]
    return sorted([*times, scheduler._max_t] if scheduler._stop_last_trials else times)


def _is_rays(scheduler: Any) -> bool:
    return type(scheduler).__module__.startswith("ray.")


def identity_of(scheduler: Any) -> str:
    """The class and its settings. A setting whose attribute is gone shows as a change."""
    values = {k.strip("_"): v for k, v in vars(scheduler).items() if isinstance(v, str | int | float) and v}
    if _is_rays(scheduler):
        values = {name: value for name, value in values.items() if name in _IDENTIFYING}
    if isinstance(scheduler, tune.ASHAScheduler):
        with suppress(AttributeError):
            values["grace_period"] = min(_asha_times(scheduler), default=0)
    return f"{type(scheduler).__name__}({', '.join(f'{name}={v}' for name, v in sorted(values.items()))})"


def set_objective(scheduler: Any, objective: Objective) -> None:
    """Refuses settings that contradict the sweep. One whose attribute is gone goes unchecked."""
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


def prepare_mutations(scheduler: Any) -> dict[str, Any]:
    """Gives what a scheduler mutates, so that it can be checked. Without it, every swept key is checked."""
    if isinstance(scheduler, tune.PopulationBasedTraining):
        # PBT would write each clone's config into a folder of Tune's.
        scheduler._log_config = False
    return getattr(scheduler, "_hyperparam_mutations", {})


def seed_searcher(searcher: Any, seed: int) -> None:
    """Makes a plain `OptunaSearch()` repeatable. If the attribute goes, that needs a seed of its own."""
    if getattr(searcher, "_seed", 0) is None:
        searcher._seed = seed
