"""When to stop early: on Ctrl-C, on SIGTERM, or when the time budget is spent."""

import math
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raytrain.errors import require

# How long trials have to save where they stand. One that is in a long evaluation keeps its last checkpoint.
_GRACE_SECONDS = 10.0
_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+\.?\d*|\.\d+)\s*(min|[smhd])\s*"


def parse_duration(value: str | float) -> float:
    """Seconds, from a number of them or from text such as 90s, 2h or 1h30m."""
    if isinstance(value, str):
        require(
            re.fullmatch(f"({_PART})+", value),
            f"the time budget needs a unit, as in 90s, 45m or 2h; got '{value}'",
        )
        value = sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_PART, value))
    require(value > 0, f"the time budget must be above 0, got {value}")
    return value


class Stopwatch:
    def __init__(self, spent_seconds: float, budget_seconds: float | None) -> None:
        self._start = time.monotonic() - spent_seconds
        self._stop = self._start + (budget_seconds or math.inf)
        self.is_interrupted = False

    def seconds(self) -> float:
        """Of this command and the earlier ones on the same folder."""
        return time.monotonic() - self._start

    def must_stop(self) -> bool:
        return time.monotonic() >= self._stop

    def grace_is_over(self) -> bool:
        return time.monotonic() >= self._stop + _GRACE_SECONDS

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turn the first signal into an orderly stop. A second one does not wait for the trials."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self._interrupt) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _interrupt(self, number: int, frame: Any) -> None:
        # Never an exception: one raised at an arbitrary line could leave the record half updated.
        now = time.monotonic()
        is_repeat = self.is_interrupted and now > self._stop + 0.5
        self._stop = min(self._stop, now - _GRACE_SECONDS * is_repeat)
        self.is_interrupted = True
