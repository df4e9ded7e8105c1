"""The objectives and the constraints that a user gives, in Python or on the command line."""

import math
import re
from collections.abc import Mapping
from typing import Any

from raytrain.config.typed import is_number, plain
from raytrain.errors import InputError, require
from raytrain.state.objective import Constraint, Objective

_RELATIONS = ("<=", "<", ">=", ">")


def objectives_of(given: Any) -> list[Objective]:
    """From one pair, or a list of them."""
    is_list = isinstance(given, tuple | list) and given and isinstance(given[0], tuple | list)
    found: list[Objective] = []
    for pair in given if is_list else [given]:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        require(is_pair, f'objective must be (metric, "min" or "max"), or a list of such, got {given!r}')
        metric, mode = pair
        require(
            metric and isinstance(metric, str), f"the objective needs the name of a metric, got {metric!r}"
        )
        require(mode in ("min", "max"), f"the objective's mode must be min or max, got {mode!r}")
        require(all(each.metric != metric for each in found), f"the objective names {metric} twice")
        found.append(Objective(metric, mode))
    return found


def constraints_of(given: Any) -> list[Constraint]:
    example = '{"latency": ("<=", 5)}'
    require(isinstance(given, Mapping), f"constraints must be a dict such as {example}, got {given!r:.60}")
    found = []
    for metric, pair in plain(given).items():
        is_valid = isinstance(pair, list) and len(pair) == 2 and pair[0] in _RELATIONS and is_number(pair[1])
        require(
            is_valid and isinstance(metric, str) and math.isfinite(pair[1]),
            f"the constraint on {metric} needs one of {', '.join(_RELATIONS)} and a number, as in {example}, "
            f"got {given[metric]!r:.60}",
        )
        found.append(Constraint(metric, pair[0], float(pair[1])))
    return found


def typed_objectives(texts: list[str]) -> list[tuple[str, str]]:
    for text in texts:
        require(":" in text, f"--objective needs METRIC:min or METRIC:max, got '{text}'")
    return [(metric, mode.lower()) for metric, _, mode in (text.rpartition(":") for text in texts)]


def typed_constraints(texts: list[str]) -> dict[str, tuple[str, float]]:
    found = {}
    for text in texts:
        try:
            metric, relation, limit = (part.strip() for part in re.split("([<>]=?)", text))
            require(metric not in found, "")
            found[metric] = relation, float(limit)
        except ValueError:
            raise InputError(
                f"--constraint needs one limit for each metric, in quotes, such as 'latency<=5'; got '{text}'"
            ) from None
    return found
