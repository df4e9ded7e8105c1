"""How far a sweep has come, and how long it will still take."""

from dataclasses import dataclass
from statistics import fmean

from raytrain.formatting import duration
from raytrain.reporting.status import is_unfinished
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial

# Without known rungs, a trial is assumed to train this share of its steps. That prior weighs as 5 trials.
_USUAL_SHARE, _PRIOR_TRIALS = 0.35, 5


@dataclass(frozen=True)
class Estimate:
    share_done: float
    seconds_left: float


def estimate(state: SweepState) -> Estimate | None:
    """Compare the work that is done with the work that is expected, both counted in full trainings.

    The result is None at first, since a script's length is known only once a trial has completed.
    """
    spec, length = state.spec, max((trial.total_steps for trial in state.trials), default=0)
    if not length:
        return None

    def share(trial: Trial) -> float:
        return min(trial.step / (trial.total_steps or length), 1.0)

    searched, confirmed = sum(map(share, state.trials)), sum(map(share, state.seed_runs))
    if not searched:
        return None
    ended = [share(trial) for trial in state.trials if trial.status != "running" and not trial.is_baseline]
    if spec.expected_trainings:
        usual = (spec.expected_trainings - 1) / max(spec.trials - 1, 1)
    else:
        # The first trials run further than the later ones, since nothing is known that would stop them.
        usual = fmean(ended + [1.0 if spec.scheduler == "fifo" else _USUAL_SHARE] * _PRIOR_TRIALS)
    left = usual * max(state.planned_trials - len(state.trials), 0)
    is_searching = bool(left)
    for trial in state.trials:
        if trial.status == "running":
            goes_to_end = trial.is_baseline or trial.id in state.audited or _is_past_rungs(state, trial)
            left += 1 - share(trial) if goes_to_end else max(usual - share(trial), 0)
            is_searching |= trial.id not in state.audited
    if any(run.status == "running" for run in state.seed_runs):
        left += sum(1 - share(run) for run in state.seed_runs if run.status == "running")
    elif is_searching:
        left = max(left, (spec.expected_trainings or 0) - searched)
        left += max(spec.extra_trainings - confirmed - len(state.audited), 0)
    done = searched + confirmed
    seconds = left * max(state.wall_seconds - state.idle_seconds, 0) / done
    if spec.budget_seconds and state.status == "running":
        seconds = min(seconds, max(spec.budget_seconds - state.wall_seconds, 0))
    return Estimate(done / (done + left), seconds)


def _is_past_rungs(state: SweepState, trial: Trial) -> bool:
    return state.spec.rungs is not None and trial.step > max(state.spec.rungs, default=0)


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
