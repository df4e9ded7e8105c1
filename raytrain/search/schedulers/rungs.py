"""Where a scheduler decides, and what follows from that for a sweep's preview and its cost."""

import math
from collections.abc import Iterable

from ray.tune import schedulers as tune

from raytrain.search.schedulers.halving import Halving
from raytrain.training.plan import Plan

# The clocks in a result: evaluations, steps, and seconds of worker time.
EVALUATIONS, STEPS, SECONDS = "training_iteration", "step", "time_total_s"


def decision_times(scheduler: tune.TrialScheduler, end: int) -> Iterable[float]:
    """On the scheduler's own clock."""
    if isinstance(scheduler, Halving):
        return scheduler.shares
    if isinstance(scheduler, tune.ASHAScheduler):
        last = [scheduler._max_t] * scheduler._stop_last_trials
        return [time for bracket in scheduler._brackets for time, _ in bracket._rungs] + last
    if isinstance(scheduler, tune.HyperBandScheduler):
        starts = {bracket: scheduler._get_r0(bracket) for bracket in range(scheduler._s_max_1)}
        return [
            start * scheduler._eta**k for bracket, start in starts.items() if start for k in range(bracket)
        ]
    if isinstance(scheduler, tune.MedianStoppingRule):
        return range(math.ceil(scheduler._grace_period), end)
    if isinstance(scheduler, tune.PopulationBasedTraining):
        interval = math.ceil(scheduler._perturbation_interval)
        return range(max(interval, math.ceil(scheduler._burn_in_period)), end, interval)
    return []


def rung_steps(scheduler: tune.TrialScheduler, plan: Plan) -> list[int]:
    clock = getattr(scheduler, "_time_attr", SECONDS)
    if clock == SECONDS:
        return []
    per_evaluation, count = 1 if clock == EVALUATIONS else plan.eval_every_steps, len(plan.eval_steps)
    numbers = {
        max(math.ceil(time / per_evaluation), 1) for time in decision_times(scheduler, count * per_evaluation)
    }
    return [number * plan.eval_every_steps for number in sorted(numbers) if number < count]


def explained(scheduler: tune.TrialScheduler, rungs: list[int]) -> str:
    if getattr(scheduler, "_time_attr", None) == SECONDS:
        return "decides by seconds of worker time, so its decisions cannot be repeated"
    if not rungs:
        is_known = type(scheduler).__module__.startswith(("ray.", "raytrain."))
        return "every trial runs to the end" if is_known else "your own rules"
    shown = [*map(str, rungs[:3]), "...", str(rungs[-1])] if len(rungs) > 8 else map(str, rungs)
    where = f"step{'s' * (len(rungs) > 1)} {', '.join(shown)}"
    if isinstance(scheduler, Halving):
        return f"trials pause at {where}, and go on once they rank among the best there"
    if isinstance(scheduler, tune.PopulationBasedTraining):
        return f"trials pause at {where}, where the worst become mutated clones of the best"
    if isinstance(scheduler, tune.HyperBandScheduler):
        return f"trials pause at {where}, and the best of each bracket go on"
    return f"a trial that lags at {where} is stopped for good; none pauses"


def expected_trainings(scheduler: tune.TrialScheduler, rungs: list[int], steps: int, trials: int) -> float:
    """The work in full trainings, if trials come in random order and rank alike at every rung."""
    if isinstance(scheduler, tune.HyperBandScheduler):
        # Every bracket costs about as much as the first, whose trials all run to the end.
        sizes = [scheduler._get_n0(bracket) for bracket in range(scheduler._s_max_1)]
        return min(trials, 1 + sizes[0] * max(1, (trials - 1) * len(sizes) / sum(sizes)))
    if isinstance(scheduler, Halving):
        shares = list(scheduler.shares.values())
    elif isinstance(scheduler, tune.ASHAScheduler):
        shares = [1 / scheduler._reduction_factor] * len(rungs)
    elif isinstance(scheduler, tune.MedianStoppingRule):
        shares = [0.6]
    else:
        return trials
    alive, work, reached = trials - 1.0, 1.0, 0
    for rung, share in zip(rungs, shares, strict=False):
        work += alive * (rung - reached) / steps
        # Some that got through are overtaken later, so more than the share get through.
        alive, reached = min(alive, alive * share + 1), rung
    return work + alive * (steps - reached) / steps
