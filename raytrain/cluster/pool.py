"""Slots that carry out requests. A slot is the workers of one trial, and outlives the trial."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from raytrain.formatting import duration
from raytrain.state.messages import Request, WorkerResult
from raytrain.state.transfer import FileStore, drop_contents, load_files, store_files
from raytrain.trainables.protocol import Runner

# A slot is named, with its stack, once it has been silent for this long.
SILENT_SECONDS = 120.0
# How long the driver waits for an answer before it looks at its clocks again.
POLL_SECONDS = 0.2


@dataclass(frozen=True)
class WorkerLost:
    """The slot is gone, and its request with it."""

    reason: str
    # False where it only went down with another slot.
    counts_as_failure: bool
    node: str = ""


@dataclass(frozen=True)
class Ready:
    """A slot has started, with its first worker on this node."""

    node: str


class Halt:
    """Tells a worker that is going on unasked to wait after its next result."""


@dataclass(frozen=True)
class FatalWorkerError:
    """The answer of a worker that cannot go on, and takes its group down with it."""

    answer: WorkerResult | WorkerLost


@dataclass(frozen=True)
class Silence:
    """How long a slot has been on its request, and where its first worker was last seen."""

    seconds: float
    stack: str = ""

    def __str__(self) -> str:
        where = f", and was last seen at:\n{self.stack}" if self.stack else ""
        return f"has been silent for {duration(self.seconds)}{where}"


def last_line(error: BaseException | None) -> str:
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__


class Pool(Protocol):
    """Where the controller sends its requests: to Ray, or to runners in its own process."""

    def want(self, slots: int) -> None:
        """Start or release slots, so that there are as many as can be used."""

    def slots(self) -> list[str]:
        """The slots that are ready for a request."""

    def barred(self, slot: str) -> Collection[str]:
        """The trials that this slot should not take, since a crash of theirs would end others too."""

    def send(self, slot: str, request: Request) -> None: ...

    def halt(self, slot: str) -> None:
        """Have a slot that goes on unasked wait, as soon as it has a result."""

    def receive(self, timeout_seconds: float) -> list[tuple[str, WorkerResult | WorkerLost]]:
        """The answers that have come. A slot is busy until one that does not go on, or it is replaced."""

    def silences(self) -> dict[str, Silence]:
        """Of each slot that is working on a request."""

    def replace(self, slot: str) -> bool:
        """End the slot's workers, so that fresh ones take their place. False if that cannot be done."""

    def avoid(self, node: str) -> bool:
        """Give this node no more trials. False if there is no other."""

    def admit(self, node: str) -> None:
        """Undo `avoid`."""


class LocalPool:
    """Slots in this process, without Ray. They take turns, and never go on unasked."""

    def __init__(self, runners: list[Runner], store: FileStore) -> None:
        self._store = store
        self._runners = {f"local-{number}": runner for number, runner in enumerate(runners)}
        self._requests: dict[str, Request] = {}

    def want(self, slots: int) -> None:
        return

    def slots(self) -> list[str]:
        return [slot for slot in self._runners if slot not in self._requests]

    def barred(self, slot: str) -> Collection[str]:
        return ()

    def send(self, slot: str, request: Request) -> None:
        self._requests[slot] = request

    def halt(self, slot: str) -> None:
        return

    def receive(self, timeout_seconds: float) -> list[tuple[str, WorkerResult | WorkerLost]]:
        slot = next(iter(self._requests), None)
        return [(slot, self._run(self._runners[slot], self._requests.pop(slot)))] if slot else []

    def _run(self, runner: Runner, request: Request) -> WorkerResult:
        result = load_files(request, self._store) or runner.run(request)
        drop_contents(request)
        return store_files(result, request.trial_id, self._store)

    def silences(self) -> dict[str, Silence]:
        return {}

    def replace(self, slot: str) -> bool:
        return False

    def avoid(self, node: str) -> bool:
        return False

    def admit(self, node: str) -> None:
        return
