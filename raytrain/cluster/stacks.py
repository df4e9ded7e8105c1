"""Telling the driver where a worker is, when a turn takes long."""

import sys
import threading
import time
import traceback
from collections.abc import Callable

from raytrain.errors import from_users_code

_LONG_SECONDS, _PERIOD_SECONDS = 2.0, 1.0


class StackReporter:
    """While a turn of this thread goes on and on, `send` gets its slot and the stack every second."""

    def __init__(self, send: Callable[[str, str], object]) -> None:
        self._send, self._thread_id = send, threading.get_ident()
        self._turn: tuple[str | None, float] = None, 0.0
        threading.Thread(target=self._watch, daemon=True).start()

    def begin_turn(self, slot: str | None) -> None:
        self._turn = slot, time.monotonic()

    def _watch(self) -> None:
        while True:
            time.sleep(_PERIOD_SECONDS)
            slot, started = self._turn
            if slot and time.monotonic() - started > _LONG_SECONDS:
                frames = traceback.extract_stack(sys._current_frames()[self._thread_id])
                self._send(slot, "".join(traceback.format_list(from_users_code(frames))).rstrip())
