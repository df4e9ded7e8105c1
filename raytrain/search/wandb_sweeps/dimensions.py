"""The distributions of W&B's sweeps that Ray Tune has no domain for."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from scipy import special

from raytrain.config.typed import is_number
from raytrain.formatting import setting
from raytrain.search.dimensions import Dimension, Range, Unbounded
from raytrain.state.spec import Axis

_TOLERANCE = 1e-9


def _sampler_code(expression: str) -> str:
    """Code that draws `expression`. It imports `random` itself, since a space file may import only `tune`."""
    return f"tune.sample_from(lambda _: {expression})".replace("random.", '__import__("random").', 1)


@dataclass(frozen=True)
class Weighted(Dimension):
    """A categorical distribution. Its probabilities are above 0 and sum to 1."""

    options: list[Any]
    probabilities: list[float]

    def at(self, unit: float) -> Any:
        return self.options[bisect.bisect(list(itertools.accumulate(self.probabilities[:-1])), unit)]

    def position(self, value: Any) -> float | None:
        if value not in self.options:
            return None
        index = self.options.index(value)
        return sum(self.probabilities[:index]) + self.probabilities[index] / 2

    def points(self) -> Sequence[Any]:
        return self.options

    def extremes(self) -> list[Any]:
        return self.options

    def axis(self) -> Axis:
        odds = zip(self.options, self.probabilities, strict=True)
        text = ", ".join(f"{setting(option)} ({100 * share:g} %)" for option, share in odds)
        code = _sampler_code(f"random.choices({self.options!r}, {self.probabilities!r})[0]")
        return Axis(text, code, options=self.options)


@dataclass(frozen=True)
class Rounded(Dimension):
    """A draw from `source`, rounded to a multiple of `step` even where that lies outside `source`."""

    source: Range
    step: float

    @property
    def multiples(self) -> Range:
        # If a bound lies midway between two multiples, the outer one is left out, since it is never drawn.
        first = math.floor(self.source.low / self.step + 0.5 + _TOLERANCE)
        last = math.ceil(self.source.high / self.step - 0.5 - _TOLERANCE)
        low, high = round(first * self.step, 12), round(last * self.step, 12)
        return Range(low, high, self.source.log and low > 0, self.step)

    def at(self, unit: float) -> Any:
        return self.multiples.nearest(self.source.at(unit))

    def position(self, value: Any) -> float | None:
        if self.multiples.position(value) is None:
            return None
        return self.source.position(self.source.nearest(value))

    def nearest(self, value: Any) -> Any:
        return self.multiples.nearest(value)

    def points(self) -> Sequence[Any] | None:
        return self.multiples.points()

    def axis(self) -> Axis:
        axis, source = self.multiples.axis(), self.source
        if source.log == axis.log:
            return axis
        # A log range that rounds down to 0 needs a sampler, since Tune's log domains cannot hold 0.
        draw = f"10 ** random.uniform({math.log10(source.low)!r}, {math.log10(source.high)!r})"
        code = _sampler_code(f"round({draw} / {self.step!r}) * {self.step!r}")
        return replace(axis, text=f"{axis.text}, drawn on a log scale", code=code)


def _unbounded_axis(dimension: Unbounded, name: str, function: str, *arguments: float) -> Axis:
    """The axis of an unbounded distribution. `function` names its sampler in the `random` module."""
    low, high = map(setting, dimension.extremes())
    text, draw = f"{name} {arguments}, 98 % from {low} to {high}", f"random.{function}{arguments}"
    if step := dimension.step:
        text, draw = f"{text}, in steps of {step}", f"round({draw} / {step}) * {step}"
    return Axis(text, _sampler_code(draw))


@dataclass(frozen=True)
class LogNormal(Unbounded):
    """A log-normal distribution, where `mu` and `sigma` are the mean and standard deviation of ln x."""

    mu: float
    sigma: float
    step: float | None = None

    def _quantile(self, unit: float) -> float:
        return math.exp(self.mu + self.sigma * special.ndtri(unit))

    def position(self, value: Any) -> float | None:
        if not is_number(value) or value <= 0:
            return 0.0 if value == 0 and self.step else None
        return float(special.ndtr((math.log(value) - self.mu) / self.sigma))

    def axis(self) -> Axis:
        return _unbounded_axis(self, "log-normal", "lognormvariate", self.mu, self.sigma)


@dataclass(frozen=True)
class Beta(Unbounded):
    a: float
    b: float
    step: float | None = None

    def _quantile(self, unit: float) -> float:
        return special.betaincinv(self.a, self.b, unit)

    def position(self, value: Any) -> float | None:
        if not (is_number(value) and 0 <= value <= max(self.at(1), 1)):
            return None
        return float(special.betainc(self.a, self.b, min(value, 1)))

    def axis(self) -> Axis:
        return _unbounded_axis(self, "beta", "betavariate", self.a, self.b)
