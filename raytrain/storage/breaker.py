"""A circuit breaker, so that nobody who has somewhere else to go waits for storage that is down."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

# Time is counted in waits, since other code may hold the interpreter's lock for seconds.
_TICK_SECONDS, _TICKS_BEFORE_CHECK, _TICKS_FOR_CHECK = 0.1, 5, 15
_PAUSE_SECONDS = 10.0
# A server that is starting answers checks, but holds writes back.
_SLOWEST_BYTES_PER_TICK = 100_000

Result = TypeVar("Result")


class Breaker:
    """`check` is a small request to the storage, which raises an `OSError` if that cannot be used.

    A call is given up, and left to run on, if a check is not answered or it is far too slow for its size.
    """

    def __init__(self, check: Callable[[], object], is_checked_first: bool = False) -> None:
        self._check = check
        # Why calls are refused, until a check in the background has passed.
        self._reason = "it has not answered yet" if is_checked_first else None
        self._recovery = _in_thread(self._recover) if is_checked_first else None

    def call(self, action: Callable[[], Result], size_bytes: float = math.inf) -> Result:
        """Raises an `OSError` within seconds if the storage is down, and at once from then on."""
        if reason := self._reason:
            self._recover_later()
            raise OSError(reason)
        try:
            return self._watched(_in_thread(action), size_bytes)
        except FileNotFoundError:
            raise
        except OSError as error:
            self._reason = str(error) or type(error).__name__
            self._recover_later()
            raise

    def _watched(self, call: Future[Result], size_bytes: float) -> Result:
        ticks_left = _TICKS_FOR_CHECK + size_bytes / _SLOWEST_BYTES_PER_TICK
        while not _ends_within(_TICKS_BEFORE_CHECK, call):
            if (ticks_left := ticks_left - _TICKS_BEFORE_CHECK) < 0:
                raise TimeoutError("it is too slow")
            if not _ends_within(_TICKS_FOR_CHECK, call, check := _in_thread(self._check)):
                raise TimeoutError("it does not answer")
            if not call.done():
                check.result()
        return call.result()

    def _recover_later(self) -> None:
        if not self._recovery or self._recovery.done():
            self._recovery = _in_thread(lambda: self._recover(_PAUSE_SECONDS))

    def _recover(self, pause_seconds: float = 0.0) -> None:
        time.sleep(pause_seconds)
        try:
            self._check()
            self._reason = None
        except OSError as error:
            self._reason = str(error) or type(error).__name__


def _ends_within(ticks: int, *futures: Future) -> bool:
    return any(wait(futures, _TICK_SECONDS, FIRST_COMPLETED).done for _ in range(ticks))


def _in_thread(action: Callable[[], Result]) -> Future[Result]:
    """An executor would make the process wait at its exit for a call that hangs."""
    future = Future[Result]()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
