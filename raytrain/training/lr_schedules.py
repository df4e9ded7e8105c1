"""The learning rate as a pure function of the step."""

import math

from raytrain.config.schema import ScheduleConfig


def lr_factor(schedule: ScheduleConfig, step: int, total_steps: int, steps_per_epoch: int) -> float:
    """The share of the peak rate for the update that follows `step` finished steps."""
    position, total, floor = step, total_steps, schedule.floor_fraction
    if schedule.unit == "epochs":
        position, total = step // steps_per_epoch, math.ceil(total_steps / steps_per_epoch)
    if schedule.name == "cosine":
        return _cosine(schedule, position, schedule.period or max(total, schedule.warmup + 1))
    if position < schedule.warmup:
        return _between(floor, 1.0, position / schedule.warmup)
    if schedule.name == "step":
        assert schedule.period
        return max(floor, schedule.gamma ** ((position - schedule.warmup) // schedule.period))
    return 1.0


def warmup_steps(schedule: ScheduleConfig, steps_per_epoch: int) -> int:
    return schedule.warmup * (steps_per_epoch if schedule.unit == "epochs" else 1)


def _cosine(schedule: ScheduleConfig, position: int, length: int) -> float:
    """Each cycle warms up again; its cosine part grows by `period_growth`, its peak shrinks by `gamma`."""
    warmup, floor, cycle = schedule.warmup, schedule.floor_fraction, 0
    while position >= length:
        grown = int((length - warmup) * schedule.period_growth) + warmup
        skipped = position // length if grown == length else 1
        position, cycle, length = position - skipped * length, cycle + skipped, grown
    peak = max(floor, schedule.gamma**cycle)
    if position < warmup:
        return _between(floor, peak, position / warmup)
    return _between(floor, peak, (1 + math.cos(math.pi * (position - warmup) / (length - warmup))) / 2)


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share
