"""When to stop early: on Ctrl-C, on SIGTERM, or when the time budget is spent."""

import math
import re
import time
from typing import Any

from raytrain.errors import require

# How long trials have to save where they stand. One that is in a long evaluation keeps its last checkpoint.
_GRACE_SECONDS = 10.0
_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = r"(\d+\.?\d*|\.\d+)\s*(min|[smhd])\s*"


def parse_duration(value: str | float, what: str = "the time budget") -> float:
    """Seconds, from a number of them or from text such as 90s, 2h or 1h30m."""
    if isinstance(value, str):
        require(
            re.fullmatch(f"({_PART})+", value),
            f"{what} needs a unit, as in 90s, 45m or 2h; got '{value}'",
        )
        value = sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_PART, value))
    require(value > 0, f"{what} must be above 0, got {value}")
    return value


class StopCondition:
    """The sweep's wall clock, and the time at which training must stop."""

    def __init__(
        self, spent_seconds: float, budget_seconds: float | None, extra_grace_seconds: float = 0
    ) -> None:
        self._start = time.monotonic() - spent_seconds
        self._stop = self._budget_end = self._start + (budget_seconds or math.inf)
        self._grace_seconds = _GRACE_SECONDS + extra_grace_seconds
        self.is_interrupted = False

    def seconds(self) -> float:
        """Of this command and the earlier ones on the same folder."""
        return time.monotonic() - self._start

    def seconds_left(self) -> float:
        """Of the budget. Ctrl-C leaves it alone, so that the scheduler decides as it would have."""
        return self._budget_end - time.monotonic()

    def must_stop(self) -> bool:
        return time.monotonic() >= self._stop

    def grace_is_over(self) -> bool:
        return time.monotonic() >= self._stop + self._grace_seconds

    def interrupt(self, number: int = 0, frame: Any = None) -> None:
        """A signal handler. The first signal asks for an orderly stop, and a second does not wait for it."""
        # Never an exception: one raised at an arbitrary line could leave the state half updated.
        now = time.monotonic()
        is_repeat = self.is_interrupted and now > self._stop + 0.5
        self._stop = min(self._stop, now - self._grace_seconds if is_repeat else now)
        self.is_interrupted = True
