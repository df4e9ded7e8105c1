"""Finds the values that make trials fail."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high
from typing import Any

import scipy

from raytrain.config.typed import is_number
from raytrain.reporting.equal_training import starting_values
from raytrain.state.spec import Axis
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial

# Failures at one end of a range count only below this one-sided p-value.
_P_VALUE = 0.02


@dataclass(frozen=True)
class Cause:
    """Every trial with these values of the key has failed. In a range, some may have diverged."""

    key: str
    trials: list[Trial]
    values: list[Any]
    # A range has a nearest value that worked, and a list has none.
    last_working: float | None = None


def enrichment_p_value(inside: Sequence[bool], outside: Sequence[bool]) -> float:
    """Fisher's exact test that bad outcomes, which are True, are more frequent inside than outside."""
    bad, count = sum(inside) + sum(outside), len(inside) + len(outside)
    return float(scipy.stats.hypergeom.sf(sum(inside) - 1, count, bad, len(inside)))


def causes(state: SweepState) -> Iterator[Cause]:
    """A value may fail only at full size, as for want of memory, or may have been tried only on a proxy."""
    yield from _causes_among(state, state.at_size())
    yield from _causes_among(state, state.trials) if state.spec.proxies else ()


def _causes_among(state: SweepState, among: list[Trial]) -> Iterator[Cause]:
    """The key that explains most failures comes first, so that none is blamed for those of another."""
    values, space = starting_values(state), dict(state.spec.space)
    # A trial that was stopped before most failures come is left out, since it might have failed later.
    usual_step = median_high([trial.step for trial in among if trial.status == "failed"] or [0])
    trials = [
        trial
        for trial in among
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
        _is_named_in_error(trial, value) for trial in cause.trials for value in cause.values[:10]
    )


def _is_named_in_error(trial: Trial, value: Any) -> bool:
    """Only text counts, since a number in a message may be an exit status or a line."""
    message = trial.failure.message if trial.failure else ""
    return isinstance(value, str) and bool(re.search(rf"\b{re.escape(value)}\b", message))


def _listed(key: str, axis: Axis, runs: list[tuple[Any, Trial]]) -> Cause | None:
    """One failure alone counts only if its message names the value."""
    options, failed = [], []
    for option in axis.options:
        own = [trial for value, trial in runs if value == option]
        if (
            own
            and all(trial.status == "failed" for trial in own)
            and (own[1:] or _is_named_in_error(own[0], option))
        ):
            options.append(option)
            failed += own
    return Cause(key, failed, options) if options and len(failed) < len(runs) else None


def _ends(key: str, axis: Axis, runs: list[tuple[Any, Trial]]) -> Iterator[Cause]:
    if axis.low is None:
        return
    numbers = [(value, trial) for value, trial in runs if is_number(value) and value not in axis.options]
    working = [value for value, trial in numbers if not trial.failure]
    for sign, edge in [(1, max(working)), (-1, min(working))] if working else []:
        beyond = [(value, trial) for value, trial in numbers if sign * (value - edge) > 0]
        within = [bool(trial.failure) for value, trial in numbers if sign * (value - edge) <= 0]
        has_failures = sum(trial.status == "failed" for _, trial in beyond) > 1
        if has_failures and enrichment_p_value([True] * len(beyond), within) <= _P_VALUE:
            yield Cause(key, [trial for _, trial in beyond], sorted(value for value, _ in beyond), edge)
