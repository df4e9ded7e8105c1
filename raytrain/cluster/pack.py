"""The requests that one worker has in hand, carried out in turns."""

from collections import deque

from raytrain.state.messages import WorkerResult
from raytrain.trainables.protocol import Turns


def slots_of(worker: str, size: int) -> list[str]:
    """The names of a worker's slots. The first is the worker's own."""
    return [worker, *(f"{worker}+{number}" for number in range(1, size))]


def worker_of(slot: str) -> str:
    worker, _, number = slot.rpartition("+")
    return worker if number.isdigit() else slot


class Pack:
    """Each slot gets one turn, a training step or so, before any gets another."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, Turns]] = deque()

    def slots(self) -> list[str]:
        return [slot for slot, _ in self._waiting]

    @property
    def next_slot(self) -> str | None:
        return self._waiting[0][0] if self._waiting else None

    def add(self, slot: str, turns: Turns) -> None:
        self._waiting.append((slot, turns))

    def advance(self) -> WorkerResult | None:
        """Give `next_slot` its turn. Gives its result if that was the last. Raises `PackFailure`."""
        try:
            next(self._waiting[0][1])
        except StopIteration as end:
            self._waiting.popleft()
            return end.value
        self._waiting.rotate(-1)
        return None

    def clear(self) -> None:
        while self._waiting:
            self._waiting.popleft()[1].close()
