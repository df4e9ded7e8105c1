"""A space's settings as rows of numbers, in which near means alike."""

from typing import Any

import numpy as np

from raytrain.config.typed import is_number
from raytrain.search.curve_model.gaussian_process import Points
from raytrain.search.dimensions import TAIL, Choice, Dimension, Unbounded
from raytrain.search.space import Params, Space

# A range with more steps than this counts as continuous.
_MOST_LEVELS = 1000
# A value that lies outside its range is put this far beyond the nearer end.
_OUTSIDE = 0.5


def _held(units: np.ndarray, dimension: Any) -> np.ndarray:
    """The ends of a normal distribution lie far beyond any value that its user expects."""
    return units.clip(TAIL, 1 - TAIL) if isinstance(dimension, Unbounded) else units


class _Ordered:
    """A range, or a choice among numbers: one feature."""

    def __init__(self, dimension: Dimension) -> None:
        self._dimension, points = dimension, dimension.points()
        values = list(points) if points and len(points) <= _MOST_LEVELS else []
        self._units = np.array([dimension.position(value) for value in values], dtype=float)
        self._by_size = np.sort(self._units)[np.argsort(np.argsort(values))]
        self.is_range = not isinstance(dimension, Choice)

    def snapped(self, units: np.ndarray) -> np.ndarray:
        return self._units[self._level(units)] if len(self._units) else _held(units, self._dimension)

    def _level(self, units: np.ndarray) -> np.ndarray:
        return np.searchsorted((self._units[1:] + self._units[:-1]) / 2, units)

    def of_units(self, units: np.ndarray) -> np.ndarray:
        return (self._by_size[self._level(units)] if len(self._units) else units)[:, None]

    def of_other(self, value: Any) -> np.ndarray:
        """For a value that it never gives. None stands for an inactive key."""
        if not is_number(value):
            return np.array([0.5])
        ends, nearest = self._dimension.extremes(), self._dimension.nearest(value)
        beyond = _OUTSIDE * ((value > max(ends)) - (value < min(ends)))
        return self.of_units(np.array([self._dimension.position(nearest)]))[0] + beyond


class _Unordered:
    """A feature for each option, so that all are equally far apart, and one more inside each range."""

    is_range = False

    def __init__(self, dimension: Choice) -> None:
        self._options, self._count = dimension.options, len(dimension.options)
        self._is_inner = np.array([isinstance(option, Dimension) for option in dimension.options])

    def _split(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        option = np.minimum((units * self._count).astype(int), self._count - 1)
        return option, np.where(self._is_inner[option], units * self._count - option, 0.5)

    def snapped(self, units: np.ndarray) -> np.ndarray:
        option, inner = self._split(units)
        for number in np.flatnonzero(self._is_inner):
            inner = np.where(option == number, _held(inner, self._options[number]), inner)
        return (option + inner) / self._count

    def of_units(self, units: np.ndarray) -> np.ndarray:
        option, inner = self._split(units)
        chosen = option[:, None] == np.arange(self._count)
        # Two options are half a range apart, as the two values of a choice among numbers are.
        return np.hstack([chosen / 8**0.5, chosen[:, self._is_inner] * (inner[:, None] - 0.5)])

    def of_other(self, value: Any) -> np.ndarray:
        return np.zeros(self._count + self._is_inner.sum())


class Features:
    def __init__(self, space: Space) -> None:
        self._space = space
        self._parts = [
            _Unordered(d) if isinstance(d, Choice) and not all(map(is_number, d.options)) else _Ordered(d)
            for d in space.dimensions.values()
        ]
        widths = [len(part.of_other(None)) for part in self._parts]
        self.keys = np.repeat(np.arange(len(widths)), widths)
        self.is_range = np.array([part.is_range for part in self._parts], dtype=bool)
        self._inactive = np.concatenate([[], *(part.of_other(None) for part in self._parts)])

    def points(self, features: np.ndarray) -> Points:
        return Points.plain(features, self.is_range[self.keys])

    def snapped(self, units: np.ndarray) -> np.ndarray:
        """Points of the unit cube, each moved to the middle of the cell that gives its values."""
        units = np.clip(units, 0, 1 - 1e-9)
        return np.column_stack([part.snapped(units[:, n]) for n, part in enumerate(self._parts)])

    def of_units(self, units: np.ndarray) -> np.ndarray:
        features = np.hstack([part.of_units(units[:, n]) for n, part in enumerate(self._parts)])
        if not (space := self._space).conditions:
            return features
        active = (space.active(space.at(row)) for row in units.tolist())
        is_active = np.array([[key in params for key in space.dimensions] for params in active])
        return np.where(is_active[:, self.keys], features, self._inactive)

    def of_params(self, params: Params) -> tuple[np.ndarray, np.ndarray]:
        """A point of the unit cube near these values, and their features. A key may be missing."""
        units, features = [], [np.empty(0)]
        for (key, dimension), part in zip(self._space.dimensions.items(), self._parts, strict=True):
            unit = dimension.position(params[key]) if key in params else None
            nearest = (
                dimension.position(dimension.nearest(params[key])) if is_number(params.get(key)) else None
            )
            units.append(next(each for each in (unit, nearest, 0.5) if each is not None))
            is_known = unit is not None
            features.append(
                part.of_units(np.array([unit]))[0] if is_known else part.of_other(params.get(key))
            )
        return np.array(units), np.concatenate(features)
