"""Finds the values that make trials fail."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median_high
from typing import Any

from scipy.stats import hypergeom

from raytrain.config.typed import is_number
from raytrain.reporting.equal_training import starting_values
from raytrain.state.sweep_state import Axis, SweepState
from raytrain.state.trial import Trial

# The one-sided p-value at most with which failures would gather at one end of a range by chance.
_CHANCE = 0.02


@dataclass(frozen=True)
class Cause:
    """Every trial with these values of the key has failed. In a range, some may have diverged."""

    key: str
    trials: list[Trial]
    values: list[Any]
    # For a range: the nearest value that has worked. None for listed values.
    last_sound: float | None = None


def causes(state: SweepState) -> Iterator[Cause]:
    """The key that explains most failures comes first, so that none is blamed for those of another."""
    values, space = starting_values(state), dict(state.spec.space)
    # A trial that was stopped before most failures come has not shown its values to be sound.
    usual_step = median_high([trial.step for trial in state.trials if trial.status == "failed"] or [0])
    trials = [
        trial
        for trial in state.trials
        if len(trial.segments) == 1
        and (trial.failure or trial.status == "completed" or trial.step > usual_step)
    ]
    while space and any(trial.status == "failed" for trial in trials):
        by_key = {key: [(values[trial.id][key], trial) for trial in trials] for key in space}
        found = [
            c
            for key, runs in by_key.items()
            for c in (_listed(key, space[key], runs), *_ends(key, space[key], runs))
            if c
        ]
        if not found:
            return
        yield (cause := max(found, key=_evidence))
        blamed = {trial.id for trial in cause.trials}
        trials = [trial for trial in trials if trial.id not in blamed]
        del space[cause.key]


def _evidence(cause: Cause) -> tuple[int, int]:
    return len(cause.trials), sum(
        _names(trial, value) for trial in cause.trials for value in cause.values[:10]
    )


def _names(trial: Trial, value: Any) -> bool:
    """Only text counts, since a number in a message may be an exit status or a line."""
    message = trial.failure.message if trial.failure else ""
    return isinstance(value, str) and bool(re.search(rf"\b{re.escape(value)}\b", message))


def _listed(key: str, axis: Axis, runs: list[tuple[Any, Trial]]) -> Cause | None:
    """One failure alone counts only if its message names the value."""
    options, failed = [], []
    for option in axis.options:
        own = [trial for value, trial in runs if value == option]
        if own and all(trial.status == "failed" for trial in own) and (own[1:] or _names(own[0], option)):
            options.append(option)
            failed += own
    return Cause(key, failed, options) if options and len(failed) < len(runs) else None


def _ends(key: str, axis: Axis, runs: list[tuple[Any, Trial]]) -> Iterator[Cause]:
    if axis.low is None:
        return
    numbers = [(value, trial) for value, trial in runs if is_number(value) and value not in axis.options]
    sound = [value for value, trial in numbers if not trial.failure]
    for sign, edge in [(1, max(sound)), (-1, min(sound))] if sound else []:
        beyond = [(value, trial) for value, trial in numbers if sign * (value - edge) > 0]
        count = len(beyond)
        has_failures = sum(trial.status == "failed" for _, trial in beyond) > 1
        if (
            has_failures
            and hypergeom.sf(count - 1, len(numbers), len(numbers) - len(sound), count) <= _CHANCE
        ):
            yield Cause(key, [trial for _, trial in beyond], sorted(value for value, _ in beyond), edge)
