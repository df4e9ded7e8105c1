"""One process at a time may write to an output folder."""

import itertools
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import filelock

from raytrain.errors import InputError, RunError
from raytrain.output import logger
from raytrain.storage.folder import Folder

LOCK_FILE = ".lock"
_BEAT_SECONDS = 4.0
_MISSED_BEATS = 3
# `is_in_use` holds a local lock for a moment.
_PROBE_SECONDS = 0.5


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    busy = InputError(f"another raytrain process is writing to {folder}")
    with ExitStack() as stack:
        try:
            if folder.local:
                folder.local.mkdir(parents=True, exist_ok=True)
                # The system frees this lock when its holder dies, however that happens.
                stack.enter_context(filelock.FileLock(folder.local / LOCK_FILE, timeout=_PROBE_SECONDS))
            else:
                stack.enter_context(_leased(folder, busy))
        except filelock.Timeout:
            raise busy from None
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error}") from error
        yield


def is_in_use(folder: Folder) -> bool:
    """Whether a live process holds the lock. On an object store, telling takes some seconds."""
    if folder.local:
        try:
            with filelock.FileLock(folder.local / LOCK_FILE, timeout=0):
                return False
        except filelock.Timeout:
            return True
    if (seen := _read(folder)) is not None:
        logger.info(f"Checking whether the last process to use {folder} is still alive")
        deadline = time.monotonic() + _BEAT_SECONDS * _MISSED_BEATS
        while time.monotonic() < deadline and (latest := _read(folder)) is not None:
            if latest != seen:
                return True
            time.sleep(_BEAT_SECONDS / 4)
    return False


@contextmanager
def _leased(folder: Folder, busy: InputError) -> Iterator[None]:
    """An object store has no locks. The holder keeps rewriting a file; one that stands still is abandoned."""
    if is_in_use(folder):
        raise busy
    owner, done = uuid.uuid4().hex.encode(), threading.Event()
    folder.write(LOCK_FILE, owner)
    # Of two processes that start together, the one that wrote last goes on.
    time.sleep(_BEAT_SECONDS / 4)
    if _read(folder) != owner:
        raise busy

    def is_ours() -> bool:
        """A holder that was suspended or cut off for long may find that another has taken over."""
        if not (_read(folder) or owner).startswith(owner):
            folder.refusal = RunError(f"another raytrain process has taken over {folder}")
        return not folder.refusal

    def beat() -> None:
        for number in itertools.count():
            if done.wait(_BEAT_SECONDS):
                return
            with suppress(OSError):
                if is_ours():
                    folder.write(LOCK_FILE, b"%s %d" % (owner, number))

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(OSError):
            if is_ours():
                folder.delete(LOCK_FILE)


def _read(folder: Folder) -> bytes | None:
    with suppress(FileNotFoundError):
        # The next beat is the retry.
        return folder.read_once(LOCK_FILE)
    return None
