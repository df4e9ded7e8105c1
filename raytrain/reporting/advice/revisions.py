"""New ranges for swept keys, as Python code that uses `tune`. They hold only valid values."""

import ast
import math
from dataclasses import dataclass
from typing import Any

from raytrain.config.schema import DECAY, Config
from raytrain.config.trees import flatten, nest, within
from raytrain.config.typed import build, is_number
from raytrain.errors import InputError
from raytrain.formatting import setting
from raytrain.reporting.scales import Scale
from raytrain.state.spec import Axis, SweepSpec

# A new EMA decay has 1 - decay this many times smaller or larger than its neighbour's.
_DECAY_GAP_RATIO = 3


@dataclass(frozen=True)
class Revision:
    """A key's new range, as code and for people, such as "0.01 to 0.3"."""

    code: str
    text: str


def choice_code(options: list[Any]) -> str:
    return f"tune.choice({options!r})"


def ends(axis: Axis) -> tuple[float, float] | None:
    """The lowest and highest value of an axis that has one range, or three or more listed numbers."""
    if axis.low is not None and axis.high is not None:
        return (axis.low, axis.high) if len(_range_calls(ast.parse(axis.code or ""))) == 1 else None
    listed = _listed(axis)
    return (listed[0], listed[-1]) if len(listed) >= 3 and _is_list(axis) else None


def extended(spec: SweepSpec, axis: Axis, scale: Scale, upward: bool, best: float) -> Revision | None:
    """Move a range by half its width and at most a decade, or add a value to a list, where possible."""
    if axis.low is None or axis.high is None:
        return _with_one_more(spec, axis, scale, upward)
    edge, far = (axis.high, axis.low) if upward else (axis.low, axis.high)
    half = (scale.transform(edge) - scale.transform(far)) / 2
    half = min(max(half, -1), 1) if scale.is_log else half
    # The baseline can win from outside the range.
    start = max(edge, best) if upward else min(edge, best)
    outer = _valid_towards(spec, axis, scale, start, scale.inverse_transform(scale.transform(start) + half))
    if outer is None:
        return None
    inner = _rounded(axis, scale, scale.inverse_transform(scale.transform(far) + half))
    return _with_ends(axis, *sorted((inner, outer)))


def limited(axis: Axis, limit: float, is_upper: bool = True) -> Revision | None:
    """Drop the values beyond `limit`."""
    if _is_list(axis):
        beyond = [o for o in axis.options if is_number(o) and (o > limit if is_upper else o < limit)]
        return without(axis, beyond)
    if not ends(axis) or axis.low is None or axis.high is None or not axis.low < limit < axis.high:
        return None
    limit = limit if _step(axis) or axis.integer else float(f"{limit:.3g}")
    return _with_ends(axis, axis.low, limit) if is_upper else _with_ends(axis, limit, axis.high)


def without(axis: Axis, values: list[Any]) -> Revision | None:
    """Drop these listed values, and keep any range beside them."""
    kept = [option for option in axis.options if option not in values]
    if _is_list(axis):
        return _with_options(kept) if 0 < len(kept) < len(axis.options) else None
    if not ends(axis):
        return None
    code = ast.unparse(_range_calls(ast.parse(axis.code or ""))[0])
    return Revision(f"tune.choice([{', '.join([*map(repr, kept), code])}])" if kept else code, "the rest")


def is_family_key(key: str) -> bool:
    """Only the family knows which values such a key can take, and a report never imports it."""
    return within(key, "model", "data")


def _with_one_more(spec: SweepSpec, axis: Axis, scale: Scale, upward: bool) -> Revision | None:
    listed = [value for value in _listed(axis) if scale.is_numeric(value)]
    edge = listed[-1 if upward else 0]
    if scale.key == DECAY:
        stride = math.log10(_DECAY_GAP_RATIO) * (1 if upward else -1)
    else:
        stride = scale.transform(edge) - scale.transform(listed[-2 if upward else 1])
    new = _valid_towards(spec, axis, scale, edge, scale.inverse_transform(scale.transform(edge) + stride))
    return None if new is None else _with_options([*axis.options, new] if upward else [new, *axis.options])


def _valid_towards(spec: SweepSpec, axis: Axis, scale: Scale, edge: float, wanted: float) -> float | None:
    """Return `wanted` if it is valid, or else a valid value between it and `edge`."""
    for halvings in range(6):
        value = _rounded(axis, scale, edge + (wanted - edge) / 2**halvings)
        is_beyond = (value - edge) * (wanted - edge) > 0
        if is_beyond and scale.is_numeric(value) and _is_valid(spec, scale.key, edge, value):
            return value
    return None


def _is_valid(spec: SweepSpec, key: str, edge: float, value: float) -> bool:
    if spec.script or is_family_key(key):
        # The key's limits are unknown, so a value keeps its sign, and a possible probability stays below 1.
        keeps_sign = value * edge > 0
        return keeps_sign and not (isinstance(edge, float) and 0 < edge <= 1 <= value)
    if within(key, "optim.models"):
        key = ".".join(["optim", *key.split(".")[3:]])
    try:
        build(Config, nest(flatten(spec.config) | {key: value}))
    except InputError:
        return False
    return True


def _rounded(axis: Axis, scale: Scale, value: float) -> float:
    if step := _step(axis):
        return round(round(value / step) * step, 12)
    if axis.integer or (_is_list(axis) and all(isinstance(option, int) for option in _listed(axis))):
        return round(value)
    # A value near 1, such as a momentum, is rounded by its distance from 1.
    if scale.key == DECAY or 0.9 < value < 1:
        return round(1 - float(f"{1 - value:.2g}"), 15)
    width = 0 if scale.is_log else scale.numbers[-1] - scale.numbers[0]
    return round(value, 2 - math.ceil(math.log10(width))) if width else float(f"{value:.2g}")


def _with_options(options: list[Any]) -> Revision:
    return Revision(choice_code(options), ", ".join(map(setting, options)))


def _with_ends(axis: Axis, low: float, high: float) -> Revision | None:
    if low >= high:
        return None
    tree = ast.parse(axis.code or "")
    call = _range_calls(tree)[0]
    # Without a step, `randint` leaves its upper end out.
    upper = high + 1 if axis.integer and len(call.args) == 2 else high
    call.args[:2] = ast.Constant(low), ast.Constant(upper)
    return Revision(ast.unparse(tree), f"{setting(low)} to {setting(high)}")


def _range_calls(tree: ast.AST) -> list[ast.Call]:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if not ast.unparse(call.func).endswith("choice")]


def _step(axis: Axis) -> float | None:
    calls = _range_calls(ast.parse(axis.code or ""))
    has_step = axis.low is not None and len(calls) == 1 and len(calls[0].args) == 3
    return ast.literal_eval(calls[0].args[2]) if has_step else None


def _is_list(axis: Axis) -> bool:
    return bool(axis.code and axis.options) and not _range_calls(ast.parse(axis.code or ""))


def _listed(axis: Axis) -> list[float]:
    return sorted({option for option in axis.options if is_number(option)})
