"""Maps a swept key's values to positions along an axis, whether they are numbers, text or lists."""

import math
from collections.abc import Iterable
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.config.typed import is_number
from raytrain.formatting import setting
from raytrain.state.spec import Axis

# A list of numbers that spans this ratio gets a log scale.
_LOG_RATIO = 4
_SLOT_WIDTH = 0.2
_MAX_TICKS = 6


class Scale:
    """Numbers lie from 0 to 1. Every other value has a slot of its own, to their left."""

    def __init__(self, key: str, axis: Axis, values: Iterable[Any]) -> None:
        self.key, self.axis = key, axis
        known = [*axis.options, *values, *(end for end in (axis.low, axis.high) if end is not None)]
        listed = [option for option in axis.options if is_number(option) and option > 0]
        is_spread = axis.low is None and len(listed) > 1 and max(listed) >= _LOG_RATIO * min(listed)
        self.is_log = key != DECAY and (axis.log or is_spread)
        self.numbers = sorted({value for value in known if self.is_numeric(value)})
        self._slots = {repr(value): value for value in known if not self.is_numeric(value)}
        width = _SLOT_WIDTH if self.numbers else 1 / max(len(self._slots) - 1, 1)
        start = -width * len(self._slots) if self.numbers else 0
        self._slot_positions = {name: start + width * index for index, name in enumerate(self._slots)}
        # The positions of numbers are cached, since each key's fit asks for those of all other keys.
        self._number_positions: dict[float, float] = {}

    def is_numeric(self, value: Any) -> bool:
        """Whether this is a number that the scale has a position for."""
        return is_number(value) and (value < 1 if self.key == DECAY else value > 0 or not self.is_log)

    def transform(self, value: float) -> float:
        """Convert a value to the units in which the key is sampled uniformly."""
        if self.key == DECAY:
            return -math.log10(1 - value)
        return math.log10(value) if self.is_log else value

    def inverse_transform(self, transformed: float) -> float:
        if self.key == DECAY:
            return 1 - 10**-transformed
        return 10**transformed if self.is_log else transformed

    def position(self, value: Any) -> float:
        if type(value) is float and value in self._number_positions:
            return self._number_positions[value]
        if not self.is_numeric(value):
            return self._slot_positions[repr(value)]
        low, high = self.transform(self.numbers[0]), self.transform(self.numbers[-1])
        self._number_positions[value] = (self.transform(value) - low) / (high - low) if high > low else 0.5
        return self._number_positions[value]

    def ticks(self) -> dict[float, str]:
        """The ticks' labels by their positions."""
        ticks = {self._slot_positions[name]: self.label(value) for name, value in self._slots.items()}
        return ticks | {self.position(value): self.label(value) for value in self._round_numbers()}

    def label(self, value: Any) -> str:
        if value is None:
            return "raw" if self.key == DECAY else "unset"
        return setting(value, 4 if self.key == DECAY else 3)

    def _round_numbers(self) -> list[float]:
        if len(self.numbers) < 2 or (self.axis.low is None and len(self.numbers) <= 2 * _MAX_TICKS):
            return self.numbers
        low, high = self.numbers[0], self.numbers[-1]
        if self.key == DECAY:
            ticks = [round(1 - gap, 12) for gap in _log_ticks(1 - high, 1 - low)]
        else:
            ticks = _log_ticks(low, high) if self.is_log else []
        if len(ticks) < 3:
            unit = 10.0 ** math.floor(math.log10((high - low) / _MAX_TICKS))
            step = next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) < _MAX_TICKS)
            multiples = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
            ticks = [step * multiple for multiple in multiples]
        if self.axis.integer:
            return [round(tick) for tick in ticks if math.isclose(tick, round(tick))]
        return [tick for tick in ticks if self.is_numeric(tick)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for digits in ((1, 2, 5), (1, 3), (1,)):
        ticks = [float(f"{digit}e{power}") for power in powers for digit in digits]
        ticks = [tick for tick in ticks if low * 0.999 <= tick <= high * 1.001]
        if len(ticks) <= _MAX_TICKS:
            break
    return ticks[:: math.ceil(len(ticks) / _MAX_TICKS) or 1]
