"""The factor on the loss that keeps fp16 gradients from underflowing."""

_START, _LEAST = 2.0**16, 2.0**-16
_GROWTH_INTERVAL_STEPS = 2000


class LossScale:
    """The scale is halved on an overflow and doubled after many steps without one, as in `GradScaler`."""

    def __init__(self, is_on: bool) -> None:
        self.is_on, self._steps_since_overflow = is_on, 0
        self.value = self._last_good = _START if is_on else 1.0

    @property
    def steps_to_growth(self) -> int:
        return _GROWTH_INTERVAL_STEPS - self._steps_since_overflow

    def succeed(self) -> None:
        self._last_good = self.value
        self._steps_since_overflow += self.is_on
        if not self.steps_to_growth:
            self.value, self._steps_since_overflow = self.value * 2, 0

    def back_off(self) -> bool:
        """Halves the scale. At its least it was not the cause, so it is restored and the result is False."""
        has_smaller = self.is_on and self.value > _LEAST
        self.value, self._steps_since_overflow = self.value / 2 if has_smaller else self._last_good, 0
        return has_smaller

    def state(self) -> list[float]:
        return [self.value, self._steps_since_overflow, self._last_good]

    def load(self, state: list[float]) -> None:
        self.value, self._steps_since_overflow, self._last_good = state[0], int(state[1]), state[2]
