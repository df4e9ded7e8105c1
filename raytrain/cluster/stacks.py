"""Telling the driver where a worker is, when a request takes long."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raytrain.errors import from_users_code

_PERIOD_SECONDS = 3.0


@contextmanager
def reporting_stack(send: Callable[[str], object]) -> Iterator[None]:
    """While the block runs, `send` gets this thread's stack every few seconds."""
    thread_id, is_done = threading.get_ident(), threading.Event()

    def watch() -> None:
        while not is_done.wait(_PERIOD_SECONDS):
            frames = traceback.extract_stack(sys._current_frames()[thread_id])
            send("".join(traceback.format_list(from_users_code(frames))).rstrip())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
