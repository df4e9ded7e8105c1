"""One process at a time may write to an output folder."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock

from raytrain.errors import InputError
from raytrain.results.progress import say
from raytrain.results.storage import Folder

LOCK_FILE = ".lock"
_BEAT_SECONDS = 4.0
_MISSED_BEATS = 3


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    busy = InputError(f"another raytrain process is writing to {folder}")
    if folder.local:
        folder.local.mkdir(parents=True, exist_ok=True)
        # The system frees this lock when its holder dies, however that happens.
        lock = filelock.FileLock(folder.local / LOCK_FILE, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise busy from None
        try:
            yield
        finally:
            lock.release()
    else:
        with _leased(folder, busy):
            yield


@contextmanager
def _leased(folder: Folder, busy: InputError) -> Iterator[None]:
    """An object store has no locks. The holder keeps rewriting a file; one that stands still is abandoned."""
    if (seen := _read(folder)) is not None:
        say(f"Checking whether the last process to use {folder} is still alive")
        for _ in range(int(_BEAT_SECONDS * _MISSED_BEATS)):
            time.sleep(1)
            if _read(folder) not in (seen, None):
                raise busy
    token = uuid.uuid4().bytes.hex().encode()
    folder.write(LOCK_FILE, token)
    # Of two processes that start together, the one that wrote last goes on.
    time.sleep(1)
    if _read(folder) != token:
        raise busy
    done = threading.Event()

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            with suppress(OSError):
                folder.write(LOCK_FILE, uuid.uuid4().bytes.hex().encode())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            folder.delete(LOCK_FILE)


def _read(folder: Folder) -> bytes | None:
    return folder.read(LOCK_FILE) if folder.has(LOCK_FILE) else None
