"""How far a sweep has come, and how long it will still take."""

from dataclasses import dataclass

from raytrain.formatting import duration
from raytrain.reporting.sizes import sizes_of, training_seconds
from raytrain.reporting.status import is_unfinished
from raytrain.search.planned_trials import USUAL_COST, planned_trials
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial

# Unless the plan says otherwise, a trial is assumed to cost this share of a whole training. That prior
# weighs as so many trials.
_USUAL_SHARE, _PRIOR_TRIALS = 0.3, 8
# Once all trials are drawn, a scheduler lets its paused leaders go on for about so many trainings.
_CLOSING_TRAININGS = 1
# A trial that trains on beyond this share of its run is past the last rung.
_FINALIST_SHARE = 0.4


@dataclass(frozen=True)
class Estimate:
    share_done: float
    seconds_left: float


def estimate(state: SweepState) -> Estimate | None:
    """Compare the worker time that is spent with that which is expected.

    The result is None until a full-size training can be timed. A script's length shows only at its end.
    """
    spec, sizes = state.spec, [state.at_size(proxy) for proxy in sizes_of(state)]
    if not (full := training_seconds(sizes[-1])):
        return None
    costs = [training_seconds(trials) or USUAL_COST * full for trials in sizes]
    planned = planned_trials(
        [cost / full for cost in costs[:-1]], state.planned_trials, spec.most_at_full_size
    )
    due = [max(count - len(trials), 0) for count, trials in zip(planned, sizes, strict=True)]
    is_over = state.trial_at_target() or any(run.status == "running" for run in state.seed_runs)
    undrawn = 0 if is_over else min(max(state.planned_trials - len(state.trials), 0), sum(due))
    left = sum(
        cost * _trainings_left(state, trials, cost, undrawn * count / max(sum(due), 1))
        for trials, cost, count in zip(sizes, costs, due, strict=True)
    )
    if open_runs := [run for run in state.seed_runs if run.status == "running"]:
        left += sum(max(full - run.worker_seconds, 0) for run in open_runs)
    elif undrawn or _is_searching(state):
        left += full * max(spec.extra_trainings - len(state.seed_runs) - len(state.audited), 0)
    done = sum(trial.worker_seconds for trial in state.trials + state.seed_runs)
    seconds = left * max(state.wall_seconds - state.idle_seconds, 0) / done
    if spec.budget_seconds and state.status == "running":
        seconds = min(seconds, max(spec.budget_seconds - state.wall_seconds, 0))
    return Estimate(done / (done + left), seconds)


def _is_searching(state: SweepState) -> bool:
    return any(trial.status == "running" and trial.id not in state.audited for trial in state.trials)


def _trainings_left(state: SweepState, trials: list[Trial], cost: float, undrawn: float) -> float:
    """The work that one size has left, in whole trainings of `cost` seconds."""
    spec = state.spec
    spent = {trial.id: trial.worker_seconds / cost for trial in trials}
    unfinished = [trial for trial in trials if trial.status == "running"]
    is_one_score = all(len(trial.curve) == 1 for trial in trials if trial.status == "completed")
    if spec.scheduler == "fifo" or spec.rungs == [] or (is_one_score and len(unfinished) < len(trials)):
        ended = [spent[trial.id] for trial in trials if trial.status != "running"]
        usual = (sum(ended) + 1) / (len(ended) + 1)
        return usual * undrawn + sum(max(usual - spent[trial.id], 0) for trial in unfinished)
    prior = _USUAL_SHARE
    if spec.expected_trainings and not spec.proxies and spec.scheduler != "forecast":
        prior = (spec.expected_trainings - 1) / max(spec.trials - 1, 1)
    # The longest trial is left out, since an early one runs to the end for want of a rival.
    judged = sorted(spent[t.id] for t in trials if not t.is_baseline and t.id not in state.in_training)[:-1]
    usual = (sum(judged) + prior * _PRIOR_TRIALS) / (len(judged) + _PRIOR_TRIALS)
    left, is_open = usual * undrawn, undrawn > 0
    for trial in unfinished:
        is_finalist = trial.id in state.in_training and spent[trial.id] > _FINALIST_SHARE
        if trial.is_baseline or trial.id in state.audited or is_finalist:
            left += max(1 - spent[trial.id], 0)
        else:
            left, is_open = left + max(prior / 2 - spent[trial.id], 0), True
    # Once all trials are drawn, the closing is half done on average.
    return left + _CLOSING_TRAININGS * is_open * (1 if undrawn else 0.5)


def ended_text(state: SweepState, details: str = "") -> str:
    ended = sum(not is_unfinished(state, trial) for trial in state.trials)
    text = f"{ended} of {state.planned_trials} trials ended" + (f" ({details})" if details else "")
    if open_runs := sum(run.status == "running" for run in state.seed_runs):
        text += f", and {len(state.seed_runs) - open_runs} of {len(state.seed_runs)} runs on fresh seeds"
    return text


def time_left_text(state: SweepState) -> str | None:
    found = estimate(state)
    if not found or found.seconds_left < 1:
        return None
    # Seconds are dropped from a longer time, since the estimate is rough.
    is_minutes = 120 <= found.seconds_left < 7200
    return (
        f"about {f'{found.seconds_left / 60:.0f} min' if is_minutes else duration(found.seconds_left)} left"
    )
