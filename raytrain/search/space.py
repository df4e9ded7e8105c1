"""A search space: its dimensions, the conditions among them, and the values that follow from them."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from raytrain import seeds
from raytrain.config.schema import DECAY, EmaConfig
from raytrain.config.trees import nest, within
from raytrain.config.typed import is_number, listed_conditions, plain
from raytrain.errors import InputError, require
from raytrain.search.dimensions import (
    MAX_GRID_POINTS,
    Choice,
    DecayRange,
    Range,
    dimension_of,
    is_swept,
    is_tunes,
    refuse_inner_domains,
)
from raytrain.state.spec import Axis
from raytrain.state.trial import ConfigSegment
from raytrain.trainables.protocol import Trainable

Params = dict[str, Any]

_DECAYS_PER_DECADE = 2
_MAX_DECAYS = 8


def entries(space: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A space, nested or not, by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in space.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, Mapping) and not is_swept(value)
        refuse_inner_domains(key, value)
        inner = entries(value, f"{key}.") if is_section else {key: value}
        require(
            not inner.keys() & flat.keys(),
            f"the space has the key {', '.join(inner.keys() & flat.keys())} twice",
        )
        flat |= inner
    return flat


def routes_in(space: Mapping[str, Any], above: tuple[str, ...] = ()) -> dict[str, tuple[str, ...]]:
    """By dotted key, the names that lead to it. A name may itself hold dots."""
    routes: dict[str, tuple[str, ...]] = {}
    for name, value in space.items():
        route, is_section = (*above, name), isinstance(value, Mapping) and not is_swept(value)
        routes |= routes_in(value, route) if is_section else {".".join(map(str, route)): route}
    return routes


class Space:
    """Turns points of the unit cube into trials' values. `domains` are Ray Tune's, by dotted key."""

    def __init__(
        self,
        trainable: Trainable,
        domains: Params,
        only_if: Params | None = None,
        track_decays: bool = True,
        proxies: Sequence[Params] = (),
    ) -> None:
        self.proxies = list(proxies)
        self.trainable, self.domains, self._own_values = trainable, domains, trainable.baseline
        self.seed: int = trainable.baseline["seed"]
        for key in domains:
            is_fixed = within(key, *trainable.fixed_keys)
            require(not is_fixed, f"{key} cannot be swept: it is the same for all trials of a sweep")
        self._functions = {key: d for key, d in domains.items() if is_tunes(d, "Function")}
        self.dimensions = {k: dimension_of(k, d) for k, d in domains.items() if k not in self._functions}
        self.decays: list[float] = []
        self._decay_axis: Axis | None = None
        if DECAY in self.dimensions and not trainable.is_script:
            self._arrange_decays(track_decays)
        self.conditions = {key: listed_conditions(needs) for key, needs in (only_if or {}).items()}
        self._check_conditions()

    def _arrange_decays(self, track: bool) -> None:
        dimension = self.dimensions[DECAY]
        for decay in dimension.extremes():
            is_valid = decay is None or (is_number(decay) and 0 <= decay < 1)
            require(is_valid, f"ema.decay must be at least 0 and below 1, but the space has {decay}")
        if isinstance(dimension, Range) and not dimension.step:
            dimension = self.dimensions[DECAY] = DecayRange(dimension.low, dimension.high)
        if not track:
            return
        del self.dimensions[DECAY]
        points = dimension.points()
        if isinstance(dimension, DecayRange):
            decades = math.log10((1 - dimension.low) / (1 - dimension.high))
            gaps = min(max(round(decades * _DECAYS_PER_DECADE), 2), _MAX_DECAYS - 1)
            points = [dimension.at(number / gaps) for number in range(gaps + 1)]
        require(
            points and len(points) <= 100, "ema.decay must be a range, or a choice among at most 100 decays"
        )
        # Raw weights are always scored, so None needs no average.
        self.decays = sorted({float(decay) for decay in points or [] if decay is not None})
        if self.decays:
            self._decay_axis = replace(Choice(self.decays).axis(), code=dimension.axis().code)

    def _check_conditions(self) -> None:
        for key, needs in self.conditions.items():
            for other, values in needs.items():
                require(
                    other in self.dimensions or other in self._own_values,
                    f"only_if: {key} depends on '{other}', which is neither swept nor a config key",
                )
                follows = within(other, *self.domains) or other in self.trainable.derived_keys
                require(
                    other in self.dimensions or not follows,
                    f"only_if: {key} depends on '{other}', which follows from other keys: name those",
                )
                for value in values if other in self.dimensions else []:
                    is_possible = self.dimensions[other].position(value) is not None
                    require(
                        is_possible, f"only_if: {key} needs {other}={value!r}, which the space never gives"
                    )

    def axes(self) -> tuple[dict[str, Axis], Axis | None]:
        """The swept keys, and the decays that every trial tracks."""
        axes = {key: dimension.axis() for key, dimension in self.dimensions.items()}
        axes |= {key: Axis("a function of the other values") for key in self._functions}
        return {k: replace(a, only_if=self.conditions.get(k, {})) for k, a in axes.items()}, self._decay_axis

    def at(self, units: Sequence[float]) -> Params:
        return {key: d.at(unit) for (key, d), unit in zip(self.dimensions.items(), units, strict=True)}

    def positions(self, params: Params) -> dict[str, float | None]:
        """The inverse of `at`. None for a value that is out of range."""
        return {key: dimension.position(params.get(key)) for key, dimension in self.dimensions.items()}

    def size(self) -> int | None:
        """How many combinations there are, before conditions. None if there is a continuous range."""
        points = [dimension.points() for dimension in self.dimensions.values()]
        return None if None in points else math.prod(len(values or []) for values in points)

    def grid(self) -> Iterator[Params]:
        for key, dimension in self.dimensions.items():
            require(dimension.points(), f"a grid needs listed values, but {key} is {dimension.axis().text}")
        count = self.size() or 0
        require(
            count <= MAX_GRID_POINTS, f"the grid has {count:,} points, over the limit of {MAX_GRID_POINTS:,}"
        )
        combinations = itertools.product(*(d.points() or [] for d in self.dimensions.values()))
        return (dict(zip(self.dimensions, values, strict=True)) for values in combinations)

    def baseline(self) -> ConfigSegment:
        """The trainable's own values. Its decays are tracked beside the swept ones."""
        keys = [*self.dimensions, *self._functions]
        params = self.active({key: self.trainable.value_of(key, {}) for key in keys})
        if not self.decays:
            return ConfigSegment(params, {})
        own = EmaConfig(self._own_values.get(DECAY)).decays
        return ConfigSegment(params, {DECAY: sorted({*self.decays, *own})})

    def segment(self, drawn: Params, draw: int = 0, proxy: int | None = None) -> ConfigSegment:
        """A trial's settings, resolved here so that derived values follow swept ones. Raises `InputError`."""
        params = self._with_functions(drawn, draw, {})
        if proxy is None:
            resolved = self.trainable.resolve(self._with_decays(params))
        else:
            # A function that reads a proxy's key gives the proxy a value of its own, as for `4 * width`.
            own = self._with_functions(drawn, draw, self.proxies[proxy])
            following = {key: value for key, value in own.items() if value != params[key]}
            resolved = self.trainable.shrunk(self._with_decays(params), self.proxies[proxy] | following)
        values = {
            key: value for key, value in resolved.items() if (key, value) not in self._own_values.items()
        }
        return ConfigSegment(params, values, draw=draw, proxy=proxy)

    def _with_functions(self, drawn: Params, draw: int, size: Params) -> Params:
        params = self.active(plain({key: v for key, v in drawn.items() if key not in self._functions}))
        for number, (key, function) in enumerate(self._functions.items()):
            if self._holds(key, params):
                later = {
                    name: _Pending(f"{key} reads {name}, which must come before it in the space")
                    for name in list(self._functions)[number + 1 :]
                }
                known = _Values(nest(self.trainable.resolve(self._with_decays(params) | size) | later))
                seeds.seed_globals(seeds.derive(self.seed, key, draw))
                params[key] = plain(function.sample(known))
        return params

    def _with_decays(self, params: Params) -> Params:
        return params | ({DECAY: self.decays} if self.decays else {})

    def identity(self, segment: ConfigSegment) -> str:
        """Equal for two trials that would train the same weights."""
        swept = {key: self.trainable.value_of(key, segment.values) for key in self.domains}
        values = self._own_values | segment.values | swept
        return json.dumps([segment.proxy, values | ({DECAY: None} if self.decays else {})], sort_keys=True)

    def active(self, params: Params) -> Params:
        """Without the keys whose conditions do not hold."""
        while inactive := [key for key in params if not self._holds(key, params)]:
            params = {key: value for key, value in params.items() if key not in inactive}
        return params

    def _holds(self, key: str, params: Params) -> bool:
        return all(
            (other in params and params[other] in values)
            if other in self.dimensions
            else self._own_values[other] in values
            for other, values in self.conditions.get(key, {}).items()
        )

    def variations(self, key: str) -> list[Params]:
        """The extremes of one key, with the others in the middle of their ranges and its conditions met."""
        middle = self.at([0.5] * len(self.dimensions))
        middle |= {other: v[0] for other, v in self.conditions.get(key, {}).items() if other in middle}
        return [middle | {key: value} for value in self.dimensions[key].extremes()]

    @cached_property
    def samples(self) -> list[ConfigSegment]:
        return self.samples_at(None)

    def samples_at(self, proxy: int | None) -> list[ConfigSegment]:
        """Trials that show what the space can do: each key's extremes, and a few draws of any functions."""
        drawn = [params for key in self.dimensions for params in self.variations(key)]
        if self._functions or not drawn:
            drawn += [self.at([0.5] * len(self.dimensions))] * 4
        segments = []
        for draw, params in enumerate(drawn):
            # Such a trial would fail alone, and say why.
            with suppress(Exception):
                segments.append(self.segment(params, draw, proxy))
        return segments

    def check(self) -> None:
        """Refuse a key or a value that the trainable does not accept."""
        for key, dimension in self.dimensions.items():
            for value in dimension.extremes():
                if not self._accepts({key: value}):
                    # The value may only be valid together with other swept values.
                    self.segment(next(params for params in self.variations(key) if params[key] == value))
        if self._functions:
            self.segment(self.at([0.5] * len(self.dimensions)))

    def _accepts(self, values: Params) -> bool:
        try:
            self.trainable.resolve(values)
        except InputError:
            return False
        return True


class _Pending(InputError):
    """Stands for a value that is not drawn yet."""


class _Values(dict):
    """For `sample_from`: config["optim.lr"], config["optim"]["lr"] and spec.config.optim.lr all work."""

    def __getitem__(self, key: str) -> Any:
        name, _, rest = key.partition(".")
        value = self if name == "config" else super().__getitem__(name)
        if isinstance(value, _Pending):
            raise value
        value = _Values(value) if isinstance(value, dict) else value
        return value[rest] if rest else value

    def __getattr__(self, name: str) -> Any:
        return self[name]
