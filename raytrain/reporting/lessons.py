"""What the model of the curves has learned from a sweep, in words."""

from dataclasses import dataclass, field

from raytrain.formatting import counted, setting
from raytrain.reporting.sizes import at_size, sizes_of
from raytrain.search.curve_model.model import on_one_thread
from raytrain.search.curve_model.ranges import GoodRange, fit, values_of
from raytrain.search.space import Params
from raytrain.state.spec import proxy_name
from raytrain.state.sweep_state import SweepState

_SHOWN_KEYS = 8


@dataclass(frozen=True)
class Lessons:
    # The ranges are empty unless a model predicts better than chance. They come from the size `proxy`.
    ranges: dict[str, GoodRange] = field(default_factory=dict)
    proxy: int | None = None
    would_more_help: bool | None = None
    # Each proxy that has misled has a sentence.
    misled: list[str] = field(default_factory=list)
    has_model: bool = False

    def lines(self, state: SweepState, with_ranges: bool = True) -> list[str]:
        return [
            *self.misled,
            *([self._ranges(state)] if with_ranges and self.has_model else []),
            *self._outlook(state),
        ]

    def scope(self, state: SweepState) -> str:
        """What the ranges are good for, if that is not plain."""
        objective = state.spec.objective
        found = f" for {objective.metric}" if objective.others else ""
        return found + ("" if self.proxy is None else f", as found {at_size(state, self.proxy)}")

    def _ranges(self, state: SweepState) -> str:
        if not self.ranges:
            return "The trials are too few or too noisy to show which values are good."
        narrowed = [
            f"{key} {range_text(good)}" for key, good in self.ranges.items() if not good.is_everything
        ]
        if not narrowed:
            return "Good ranges: no part of any key's range is ruled out yet."
        more = f"; and {len(narrowed) - _SHOWN_KEYS} more in the report" if narrowed[_SHOWN_KEYS:] else ""
        line = f"Good ranges{self.scope(state)}: {'; '.join(narrowed[:_SHOWN_KEYS])}{more}."
        others = [key for key, good in self.ranges.items() if good.is_everything]
        named = counted(len(others), "other key") if others[_SHOWN_KEYS:] else ", ".join(others)
        return f"{line} No value is ruled out for {named}." if others else line

    def _outlook(self, state: SweepState) -> list[str]:
        if not self.ranges or self.proxy is not None or state.trial_at_target():
            return []
        if self.would_more_help is None:
            return ["More trials may or may not help."]
        if not self.would_more_help:
            return ["More trials in this space are unlikely to help much."]
        more = f": run again with --trials {2 * len(state.trials)} and the same --out"
        return [f"More trials are likely to help{more if state.status == 'finished' else ''}."]


def lessons_of(state: SweepState) -> Lessons:
    """The ranges are those of the largest size whose model predicts well, and agrees with the winner."""
    if not (state.spec.is_sweep and (winner := state.winner())):
        return Lessons()
    best = values_of(state, winner)
    with on_one_thread():
        fits = {proxy: found for proxy in reversed(sizes_of(state)) if (found := fit(state, proxy))}
        telling = {proxy: found for proxy, found in fits.items() if found.is_telling}
        away = {proxy: found.ranges_missed(best) for proxy, found in telling.items() if proxy is not None}
        misled = [
            _misled(state.spec.proxies[proxy], ranges, best)
            for proxy, ranges in away.items()
            if ranges and None in fits and fits[None].contradicts(fits[proxy], best)
        ]
        for proxy, found in telling.items():
            if proxy is None or not away[proxy]:
                # A seed has no good values.
                ranges = {key: good for key, good in found.good_ranges(best).items() if key != "seed"}
                return Lessons(ranges, proxy, found.would_more_trials_help(), misled, True)
    return Lessons(misled=misled, has_model=bool(fits))


def _misled(proxy: Params, ranges: dict[str, GoodRange], winner: Params) -> str:
    favoured = " and ".join(f"{key} {range_text(good)}" for key, good in ranges.items())
    actual = " and ".join(f"{key}={setting(winner[key], 3)}" for key in ranges)
    name = proxy_name(proxy).removeprefix("the ")
    return f"The {name} has misled: it favours {favoured}, but the full size does better with {actual}."


def range_text(good: GoodRange) -> str:
    ends = dict.fromkeys(map(setting, good.ends or ()))
    return " or ".join([*map(setting, good.options), *([" to ".join(ends)] if ends else [])])
