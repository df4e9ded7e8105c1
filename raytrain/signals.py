"""Handling Ctrl-C and SIGTERM for a while."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def handling_signals(handler: Any = None) -> Iterator[None]:
    """Install `handler`, if given. Afterwards the earlier handlers are back, whoever has replaced them."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.getsignal(number))
                signal.signal(number, handler or signal.getsignal(number))
        yield
