"""The learning rate as a pure function of the step, and for `plateau` of the evaluations so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrain.config.optim import ScheduleConfig, optim_for
from raytrain.config.schema import Config, ProxyConfig
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.errors import InputError, suggest
from raytrain.model.family import Family
from raytrain.model.members import method_of, named_models
from raytrain.state.objective import Metrics, Objective

_COOLDOWN_SHARE = 0.2
# A cost counts as better if it is lower by this share, as in torch's `ReduceLROnPlateau`.
_PLATEAU_THRESHOLD = 1e-4


class RateFactors:
    """The factors by which each named model's learning rates are multiplied."""

    def __init__(self, config: Config, family: Family, run: BatchSchedule) -> None:
        self._own, self._run, scaling = method_of(family, "lr_factor"), run, config.scaling
        self._workers = scaling.workers if scaling.scale_lr and scaling.reduction == "mean" else 1
        self._proxy_of = config.proxy_of or ProxyConfig()
        self._schedules = {model: full_size_schedule(config, model) for model in named_models(family)}
        for schedule in self._schedules.values():
            run.steps_in(schedule.unit == "epochs", "optim.schedule.unit")
        self.needs_costs = any(schedule.name == "plateau" for schedule in self._schedules.values())
        # These models have a `plateau` schedule that names its metric.
        self.watched = {
            model: Objective(schedule.metric, schedule.mode)
            for model, schedule in self._schedules.items()
            if schedule.name == "plateau" and schedule.metric and schedule.mode
        }
        self._is_legacy = config.train.legacy

    def metric_costs(self, val: Metrics, training: Metrics) -> dict[str, float]:
        """The cost by each watched model's metric, from validation metrics and the means of the terms."""
        metrics = {name: value for name, value in training.items() if name.startswith("train_")} | dict(val)
        for name in (each.metric for each in self.watched.values() if each.metric not in metrics):
            raise InputError(f"optim.schedule.metric '{name}' is not a metric: {suggest(name, metrics)}")
        return {model: each.cost(metrics[each.metric]) for model, each in self.watched.items()}

    def at(
        self,
        step: int,
        start: int = 0,
        costs: Sequence[float] = (),
        metric_costs: Mapping[str, Sequence[float]] | None = None,
    ) -> dict[str, float]:
        """The factors after `step` finished steps, in a schedule that began at `start`."""
        step, total, per_epoch = (
            max(step - start, 0),
            self._run.total_steps - start,
            self._run.epoch_steps or 1,
        )
        own = (
            _checked(self._own(*_stretched(step, total, self._proxy_of.step_ratio)), step) if self._own else 1
        )
        factors = {}
        for model, schedule in self._schedules.items():
            position, seen = (
                _stretched(step, total, self._proxy_of.ratio_for(schedule.unit)),
                (metric_costs or {}).get(model, costs),
            )
            factors[model] = (
                self._workers * own * lr_factor(schedule, *position, per_epoch, seen, self._is_legacy)
            )
        return factors


def full_size_schedule(config: Config, model: str = "") -> ScheduleConfig:
    """A proxy runs through the full size's schedule, so the counts that it sets itself are converted."""
    schedule, proxy_of = optim_for(config.optim, model).schedule, config.proxy_of or ProxyConfig()
    own: dict[str, Any] = {}
    overridden = config.optim.models.get(model, {}).get("schedule", {})
    for name in ("warmup", "period", "cooldown") if schedule.unit != "fraction" else ():
        section = f"optim.models.{model}" if name in overridden else "optim"
        if f"{section}.schedule.{name}" in proxy_of.own_keys and getattr(schedule, name):
            own[name] = max(round(getattr(schedule, name) * proxy_of.ratio_for(schedule.unit)), 1)
    return replace(schedule, **own)


def _stretched(step: int, total: int, ratio: float) -> tuple[int, int]:
    """The same point in a run that is `ratio` times as long."""
    full_total = max(round(total * ratio), 1)
    return (step, total) if ratio == 1 else (step * full_total // max(total, 1), full_total)


def _checked(factor: Any, step: int) -> float:
    if not (hasattr(factor, "__float__") and 0 <= float(factor) < math.inf):
        raise InputError(
            f"lr_factor must return a number of 0 or more, but gives {factor!r:.60} at step {step}"
        )
    return float(factor)


def lr_factor(
    schedule: ScheduleConfig,
    step: int,
    total_steps: int,
    steps_per_epoch: int,
    costs: Sequence[float] = (),
    is_legacy: bool = False,
) -> float:
    """The share of the peak rate for the update that follows `step` finished steps."""
    schedule = _in_whole_units(schedule, total_steps)
    position, total, floor, warmup = step, total_steps, schedule.floor_fraction, int(schedule.warmup)
    progress = 0.0
    if schedule.unit == "epochs":
        position, total = step // steps_per_epoch, math.ceil(total_steps / steps_per_epoch)
        # A warm-up from 0 rises within each epoch, since its first one would otherwise train nothing.
        progress = 0.0 if floor or is_legacy else step % steps_per_epoch / steps_per_epoch
    if schedule.name == "cosine":
        return _cosine(schedule, position, int(schedule.period or max(total, warmup + 1)), progress)
    if position < warmup:
        return _between(floor, 1.0, (position + progress) / warmup)
    if schedule.name == "step":
        assert schedule.period
        return max(floor, schedule.gamma ** ((position - warmup) // schedule.period))
    if schedule.name == "plateau":
        return max(floor, schedule.gamma ** _plateaus(costs, schedule.patience))
    if schedule.name in ("linear", "wsd"):
        cooldown = total if schedule.name == "linear" else schedule.cooldown or round(total * _COOLDOWN_SHARE)
        return _between(floor, 1.0, min(1.0, (total - position) / max(min(cooldown, total - warmup), 1)))
    return 1.0


def warmup_steps(schedule: ScheduleConfig, total_steps: int, steps_per_epoch: int) -> int:
    return int(_in_whole_units(schedule, total_steps).warmup) * (
        steps_per_epoch if schedule.unit == "epochs" else 1
    )


def _in_whole_units(schedule: ScheduleConfig, total_steps: int) -> ScheduleConfig:
    if schedule.unit != "fraction":
        return schedule
    warmup, period, cooldown = round(schedule.warmup * total_steps), schedule.period, schedule.cooldown
    shortest = warmup + 1 if schedule.name == "cosine" else 1
    return replace(
        schedule,
        unit="steps",
        warmup=warmup,
        period=period and max(round(period * total_steps), shortest),
        cooldown=cooldown and max(round(cooldown * total_steps), 1),
    )


def _plateaus(costs: Sequence[float], patience: int) -> int:
    """How often more than `patience` evaluations in a row have brought no new best."""
    best, waited, count = math.inf, 0, 0
    for cost in costs:
        best, waited = (cost, 0) if cost + _PLATEAU_THRESHOLD * abs(cost) < best else (best, waited + 1)
        if waited > patience:
            waited, count = 0, count + 1
    return count


def _cosine(schedule: ScheduleConfig, position: int, length: int, progress: float) -> float:
    """Each cycle warms up again; its cosine part grows by `period_growth`, its peak shrinks by `gamma`."""
    warmup, floor, cycle = int(schedule.warmup), schedule.floor_fraction, 0
    while position >= length:
        grown = int((length - warmup) * schedule.period_growth) + warmup
        skipped = position // length if grown == length else 1
        position, cycle, length = position - skipped * length, cycle + skipped, grown
    peak = max(floor, schedule.gamma**cycle)
    if position < warmup:
        return _between(floor, peak, (position + progress) / warmup)
    return _between(floor, peak, (1 + math.cos(math.pi * (position - warmup) / (length - warmup))) / 2)


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share
