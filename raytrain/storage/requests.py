"""How `stop` and `add` reach a sweep: each leaves a file in its folder, and the driver answers in another.

A request stays until its effect is saved, so one that a driver has not got to waits for the next.
"""

import json
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from raytrain.config.typed import build
from raytrain.errors import RunError, require
from raytrain.storage.folder import Folder
from raytrain.storage.layout import LOCKS, REQUESTS
from raytrain.storage.locking import holder

_REQUEST, _ANSWER = ".request", ".answer"
# A bucket charges as much for a listing as for a beat of the lock, which is as frequent.
_LOCAL_LOOK_SECONDS, _REMOTE_LOOK_SECONDS = 0.25, 2.0
_WAIT_SECONDS = 0.2
# A driver answers only once Ray has started. Scripts may take half a minute to save as they stop.
_ANSWER_SECONDS, _EXIT_SECONDS, _CLOSING_SECONDS = 30.0, 120.0, 5.0


@dataclass(frozen=True)
class SteeringRequest:
    # The values of one more trial.
    add: dict[str, Any] = field(default_factory=dict)
    # The trials to stop, and their sweep, since one that starts afresh uses the same names.
    stop: list[str] = field(default_factory=list)
    sweep_id: str = ""
    # An interrupt names the lock's present claim, so that it cannot reach a later command.
    interrupt: str = ""


def pending(folder: Folder) -> list[SteeringRequest]:
    """The requests whose effect is not saved yet, oldest first."""
    with _reaching(folder):
        return list(filter(None, (_read(folder, name) for name in _names(folder, _REQUEST))))


def ask(folder: Folder, request: SteeringRequest) -> str | None:
    """The driver's answer, or None if the request is left waiting. A refusal is raised as an `InputError`."""
    with _reaching(folder):
        answer, deadline = _send(folder, request) + _ANSWER, time.monotonic() + _ANSWER_SECONDS
        while not folder.has(answer) and time.monotonic() < deadline and holder(folder):
            time.sleep(_WAIT_SECONDS)
        if not folder.has(answer):
            return None
        found = json.loads(folder.read(answer))
        with suppress(OSError):
            folder.delete(answer)
    require(not found["is_refusal"], found["text"])
    return found["text"]


def interrupt(folder: Folder) -> bool:
    """Waits until the driver has let go of the folder. Gives False if there was none."""
    with _reaching(folder):
        if not (claim := holder(folder)):
            return False
        name, deadline = _send(folder, SteeringRequest(interrupt=claim)), time.monotonic() + _EXIT_SECONDS
        while holder(folder) == claim:
            if time.monotonic() > deadline:
                raise RunError(f"the sweep in {folder} was asked to stop, but is still running")
            time.sleep(_WAIT_SECONDS)
        folder.delete(name + _REQUEST)
    return True


class Inbox:
    """The driver's end. A thread does all the reading and writing, so slow storage holds up no trial."""

    def __init__(self, folder: Folder, on_interrupt: Callable[[], None]) -> None:
        """`on_interrupt` is called on that thread, so it also reaches a driver that is waiting for Ray."""
        self._folder, self._on_interrupt = folder, on_interrupt
        self._seen: set[str] = set()
        self._arrived: deque[tuple[str, SteeringRequest]] = deque()
        self._answers: deque[tuple[str, bytes]] = deque()
        self._wake_up, self._is_closing = threading.Event(), False
        with suppress(OSError):
            # A finished sweep would otherwise end before it had seen what is waiting.
            self._look()
            for name in _names(folder, _ANSWER):
                folder.delete(name + _ANSWER)
        self._thread = threading.Thread(target=self._work, name="requests", daemon=True)
        self._thread.start()

    def take(self) -> list[tuple[str, SteeringRequest]]:
        """Each new request with its name, once."""
        return [self._arrived.popleft() for _ in range(len(self._arrived))]

    def answer(self, name: str, text: str, is_refusal: bool) -> None:
        """This deletes the request, so its effect must have been saved."""
        self._answers.append((name, json.dumps({"text": text, "is_refusal": is_refusal}).encode()))
        self._wake_up.set()

    def close(self) -> None:
        self._is_closing = True
        self._wake_up.set()
        self._thread.join(_CLOSING_SECONDS)

    def _work(self) -> None:
        is_last = False
        while not is_last:
            self._wake_up.wait(_LOCAL_LOOK_SECONDS if self._folder.local else _REMOTE_LOOK_SECONDS)
            self._wake_up.clear()
            is_last = self._is_closing
            # The next round is the retry. The writer reports an outage and a lost lock.
            with suppress(OSError):
                if not is_last:
                    self._look()
            with suppress(OSError, RunError):
                self._send_answers()

    def _look(self) -> None:
        for name in _names(self._folder, _REQUEST):
            if name not in self._seen and (request := _read(self._folder, name)):
                if not request.interrupt:
                    self._arrived.append((name, request))
                elif self._folder.has_once(f"{LOCKS}/{request.interrupt}"):
                    self._on_interrupt()
                else:
                    self._folder.delete(name + _REQUEST)
            self._seen.add(name)

    def _send_answers(self) -> None:
        while self._answers:
            name, content = self._answers[0]
            self._folder.write(name + _ANSWER, content)
            self._folder.delete(name + _REQUEST)
            self._answers.popleft()


@contextmanager
def _reaching(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot reach the sweep in {folder}: {error}") from error


def _send(folder: Folder, request: SteeringRequest) -> str:
    name = f"{REQUESTS}/{time.time_ns()}-{uuid.uuid4().hex[:8]}"
    folder.write(name + _REQUEST, json.dumps(vars(request)).encode())
    return name


def _names(folder: Folder, suffix: str) -> list[str]:
    listed = (name for name in folder.listing_once(REQUESTS) if name.endswith(suffix))
    return sorted(f"{REQUESTS}/{name.removesuffix(suffix)}" for name in listed)


def _read(folder: Folder, name: str) -> SteeringRequest | None:
    """None if it has just been answered, or is not a request that this release knows."""
    with suppress(FileNotFoundError, ValueError):
        return build(SteeringRequest, json.loads(folder.read_once(name + _REQUEST)))
    return None
