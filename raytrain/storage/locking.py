"""One process at a time may write to a folder.

A bucket has no locks, and Lustre and NFS may have none, or only within each node. So a process writes a claim
of its own, an empty file, and holds the lock if it then finds no other. It keeps rewriting the claim, and one
that stands still is abandoned. Taking a lock never relies on two clocks agreeing.
"""

import copy
import hashlib
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from raytrain.errors import InputError, RunError
from raytrain.output import logger
from raytrain.storage.folder import Folder
from raytrain.storage.layout import LOCKS

# GCS lets an object be rewritten once a second.
_BEAT_SECONDS, _LEASE_SECONDS = 2.0, 12.0
_POLL_SECONDS = 0.25
# S3 and GCS refuse a client whose clock is off by a quarter of an hour.
_MOST_SKEW_SECONDS = 20 * 60
_CLAIM = re.compile(r"(?P<host>[\w.-]+)-(?P<pid>\d+)_(?P<machine>\w{12})_(?P<process>\w{12})_\w{12}")

# Each claim's size and time of change, by its name.
Claims = dict[str, tuple[int, int]]


@contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Refuses a folder that another process holds."""
    with ExitStack() as stack:
        try:
            if rival := (lease := _Lease(folder)).take():
                raise InputError(f"another raytrain process is writing to {folder}: {_described(rival)}")
            stack.enter_context(lease.kept())
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error}") from error
        yield


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Waits until no other process or thread holds the lock of this name, which is a folder."""
    lease = _Lease(Folder(path))
    while lease.take():
        time.sleep(_POLL_SECONDS)
    with lease.kept():
        yield


def is_in_use(folder: Folder) -> bool:
    return bool(holder(folder))


def holder(folder: Folder) -> str | None:
    """The claim of a live process. This is for readers, who can let a claim's age shorten the wait.

    A clock that is wrong cannot make a live claim look abandoned, since a beat would show within the wait.
    """
    claims = {name: at for name, (_, at) in _claims(folder).items() if _is_alive(name, folder) is not False}
    if not claims:
        return None
    newest = max(claims, key=claims.__getitem__)
    age = time.time() - claims[newest] / 1e9
    if abs(age) < 2 * _BEAT_SECONDS:
        return newest
    if not folder.local and age > _MOST_SKEW_SECONDS:
        return _watched(folder, 0)[0]
    return _watched(folder, min(max(_LEASE_SECONDS - age, 2 * _BEAT_SECONDS), _LEASE_SECONDS))[0]


class _Lease:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._unguarded = folder, copy.copy(folder)
        host, own = re.sub(r"[^\w.-]", "", socket.gethostname(), flags=re.ASCII), psutil.Process()
        parts = f"{host or 'unnamed'}-{own.pid}", _machine(), _process(own, folder), uuid.uuid4().hex[:12]
        self._name = "_".join(parts)
        # This is wall-clock time, since the monotonic clock stands still while a laptop sleeps.
        self._renewed_at = 0.0

    def take(self) -> str | None:
        """Gives the claim of a live holder if there is one."""
        while True:
            rival, abandoned = _watched(self._folder, _LEASE_SECONDS)
            if rival:
                return rival
            with ExitStack() as withdrawal:
                withdrawal.callback(self._withdraw)
                self._renewed_at = time.time()
                self._write()
                # Of two that start together, at least the later one sees the other.
                if {name for name, _ in _claims(self._folder).items() - abandoned.items()} <= {self._name}:
                    for name in abandoned.keys() - {self._name}:
                        self._unguarded.delete(f"{LOCKS}/{name}")
                    withdrawal.pop_all()
                    return None
            time.sleep(random.SystemRandom().uniform(0, _POLL_SECONDS))

    @contextmanager
    def kept(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._beat, args=(done,), name="lease", daemon=True)
        self._folder.guard = self._check
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._folder.guard = None
            self._withdraw()

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(_BEAT_SECONDS):
            # The next beat is the retry.
            with suppress(OSError, RunError):
                started = time.time()
                self._folder.require_lock()
                self._write()
                self._folder.require_lock()
                self._renewed_at = started

    def _check(self) -> None:
        """A holder that was suspended or cut off may have been given up.

        This only reads, so that files can still be deleted from a full disk.
        """
        has_lapsed = abs(time.time() - self._renewed_at) > _LEASE_SECONDS / 2
        if has_lapsed and _claims(self._folder).keys() != {self._name}:
            self._folder.refusal = RunError(f"another raytrain process has taken over {self._folder}")

    def _write(self) -> None:
        self._unguarded.write(f"{LOCKS}/{self._name}", b"")

    def _withdraw(self) -> None:
        with suppress(OSError):
            self._unguarded.delete(f"{LOCKS}/{self._name}")


def _claims(folder: Folder) -> Claims:
    return {name: facts for name, facts in folder.listing_once(LOCKS).items() if _CLAIM.fullmatch(name)}


def _watched(folder: Folder, seconds: float) -> tuple[str | None, Claims]:
    """A claim whose holder is alive, or else all claims, which are then abandoned."""
    claims = first = _claims(folder)
    started, has_told = time.monotonic(), False
    while True:
        known = {name: _is_alive(name, folder) for name in claims}
        if alive := [name for name in claims if known[name] or claims[name] != first.get(name)]:
            return alive[0], {}
        waited = time.monotonic() - started
        if None not in known.values() or waited > seconds:
            return None, claims
        if waited > _LEASE_SECONDS / 4 and not has_told:
            logger.info(f"Checking whether the last process to use {folder} is still alive")
            has_told = True
        time.sleep(_POLL_SECONDS)
        claims = _claims(folder)


def _is_alive(claim: str, folder: Folder) -> bool | None:
    """What this machine knows of a claim's holder, which spares the wait. None if it knows nothing."""
    parts = _CLAIM.fullmatch(claim)
    if not parts or parts["machine"] != _machine() or int(parts["pid"]) == os.getpid():
        return None
    try:
        if (process := psutil.Process(int(parts["pid"]))).status() == psutil.STATUS_ZOMBIE:
            return False
        # Its id may have been used again, or the claim may have been copied with the folder.
        return _process(process, folder) == parts["process"] or None
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def _machine() -> str:
    """Processes for which this is equal can see each other. Containers may share a host name."""
    facts: list[object] = [socket.gethostname(), os.getuid()]
    try:
        facts += [Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()]
    except OSError:
        facts.append(psutil.boot_time())
    return _digest(facts)


def _process(process: psutil.Process, folder: Folder) -> str:
    return _digest([process.create_time(), folder.key])


def _digest(facts: list[object]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _described(claim: str) -> str:
    parts = _CLAIM.fullmatch(claim)
    return f"process {parts['pid']} on {parts['host']}" if parts else claim
