"""Slots that carry out requests. A slot is the workers of one trial, and outlives the trial."""

from dataclasses import dataclass
from typing import Protocol

from raytrain.state.messages import Request, WorkerResult
from raytrain.trainables.protocol import Runner


@dataclass(frozen=True)
class WorkerLost:
    """The slot is gone, and its request with it."""

    reason: str
    # False where it only went down with another slot.
    counts_as_failure: bool


@dataclass(frozen=True)
class FatalWorkerError:
    """The answer of a worker that cannot go on, and takes its group down with it."""

    answer: WorkerResult | WorkerLost


@dataclass(frozen=True)
class Silence:
    """How long a slot has been on its request, and where its first worker was last seen."""

    seconds: float
    stack: str = ""


def last_line(error: BaseException | None) -> str:
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__


class Pool(Protocol):
    """Where the controller sends its requests: to Ray, or to runners in its own process."""

    def want(self, slots: int) -> None:
        """Start or release slots, so that there are as many as can be used."""

    def slots(self) -> list[str]:
        """The slots that are ready for a request."""

    def send(self, slot: str, request: Request) -> None: ...

    def receive(self, timeout_seconds: float) -> list[tuple[str, WorkerResult | WorkerLost]]:
        """The answers that have come. Each request gets exactly one, unless its slot is replaced."""

    def silences(self) -> dict[str, Silence]:
        """Of each slot that is working on a request."""

    def replace(self, slot: str) -> bool:
        """End the slot's workers, so that fresh ones take their place. False if that cannot be done."""


class LocalPool:
    """Slots in this process, without Ray. They take turns."""

    def __init__(self, runners: list[Runner]) -> None:
        self._runners = {f"local-{number}": runner for number, runner in enumerate(runners)}
        self._requests: dict[str, Request] = {}

    def want(self, slots: int) -> None:
        return

    def slots(self) -> list[str]:
        return [slot for slot in self._runners if slot not in self._requests]

    def send(self, slot: str, request: Request) -> None:
        self._requests[slot] = request

    def receive(self, timeout_seconds: float) -> list[tuple[str, WorkerResult | WorkerLost]]:
        slot = next(iter(self._requests), None)
        return [(slot, self._runners[slot].run(self._requests.pop(slot)))] if slot else []

    def silences(self) -> dict[str, Silence]:
        return {}

    def replace(self, slot: str) -> bool:
        return False
