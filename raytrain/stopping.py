"""When to stop early: on Ctrl-C, on SIGTERM, or when the time budget is spent."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

# Trials have this long to save where they stand. One that is in a long evaluation keeps its last checkpoint.
_GRACE_SECONDS = 10.0


@contextmanager
def handling_signals(handler: Any = None) -> Iterator[None]:
    """Install `handler`, if given. Afterwards the earlier handlers are back, whoever has replaced them."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, handler or signal.getsignal(number))
        yield


class StopCondition:
    """The sweep's wall clock, and the time at which training must stop."""

    def __init__(
        self, spent_seconds: float, budget_seconds: float = math.inf, extra_grace_seconds: float = 0
    ) -> None:
        self._start = time.monotonic() - spent_seconds
        self._stop = self._budget_end = self._start + budget_seconds
        self.grace_seconds = _GRACE_SECONDS + extra_grace_seconds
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
        return time.monotonic() >= self._stop + self.grace_seconds

    def interrupt(self, number: int = 0, frame: Any = None) -> None:
        """A signal handler. The first signal asks for an orderly stop, and a second does not wait for it."""
        # The handler raises nothing, since an exception at an arbitrary line could leave the state half
        # updated.
        now = time.monotonic()
        is_repeat = self.is_interrupted and now > self._stop + 0.5
        self.is_interrupted = True
        self._stop = min(self._stop, now - self.grace_seconds if is_repeat else now)

    def interrupt_once(self) -> None:
        """Two people who ask for an orderly stop have not asked for a hasty one."""
        if not self.is_interrupted:
            self.interrupt()
