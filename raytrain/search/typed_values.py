"""The values of one trial as they are typed after `raytrain add`, checked against the stored space.

The driver has the last word, since only it can resolve a config. These checks need no driver.
"""

import math
from collections.abc import Sequence
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.config.typed import is_number
from raytrain.config.yaml_text import parse_overrides
from raytrain.errors import require, suggest
from raytrain.formatting import setting
from raytrain.state.spec import Axis
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial


def checked_values(state: SweepState, typed: Sequence[str]) -> dict[str, Any]:
    spec, values = state.spec, parse_overrides(typed)
    for key, _, text in (each.partition("=") for each in typed):
        require(not (key == DECAY and spec.decays), f"every trial tracks each swept {DECAY}: leave it out")
        require(key not in spec.average_over, f"every trial runs with each {key}: leave it out")
        require(key in spec.space, f"'{key}' is not swept: {suggest(key, spec.space)}")
        values[key] = _checked(key, spec.space[key], values[key], text)
    known = (state.baseline.segments[0].params if state.baseline else {}) | values
    for key in values:
        for other, needed in spec.space[key].only_if.items():
            require(
                other not in known or known[other] in needed,
                f"{key} is set only if {other} is {' or '.join(map(setting, needed))}",
            )
    for trial in state.at_size():
        params = trial.segments[0].params
        require(not values.items() <= params.items() <= known.items(), tried_text(trial))
    return values


def tried_text(twin: Trial) -> str:
    return f"{twin.id} has these values already"


def outside_ranges(state: SweepState, values: dict[str, Any]) -> list[str]:
    """Such a value is allowed, since a range that is too narrow is a common reason to add a trial."""
    return [
        f"{key}={setting(value)} lies outside its range, {axis.text}"
        for key, value in values.items()
        if (axis := state.spec.space[key]).low is not None and axis.high is not None
        if value not in axis.options and not axis.low <= value <= axis.high
    ]


def _checked(key: str, axis: Axis, value: Any, text: str) -> Any:
    require(axis.code or axis.options, f"{key} follows from the other values: leave it out")
    # An option such as "no" or "1" is text, and one such as None is typed as a table shows it.
    options = [option for option in axis.options if str(option) == text]
    options += [o for o in axis.options if o == value and isinstance(o, bool) == isinstance(value, bool)]
    if options:
        return options[0]
    # The axis of a choice does not give the bounds of an unbounded option, or of several ranges.
    has_range = axis.low is not None or not axis.options or (axis.code or "").count("tune.") > 1
    require(has_range, f"{key} cannot be '{text}': {suggest(text, map(str, axis.options))}")
    require(is_number(value) and abs(value) < 1e100, f"{key} must be a number ({axis.text}), got '{text}'")
    require(value >= 0 or not axis.log, f"{key} cannot be negative ({axis.text}), got {text}")
    require(not axis.integer or value == math.floor(value), f"{key} must be a whole number, got {text}")
    return int(value) if axis.integer else value if axis.low is None else float(value)
