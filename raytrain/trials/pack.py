"""The requests that one child has in hand, carried out in turns."""

from collections import deque
from collections.abc import Generator

from raytrain.messages import WorkerResult

# A request under way. It pauses wherever another trial may take a turn.
Turns = Generator[None, None, WorkerResult]


class Pack:
    """Each slot gets one turn, a training step or so, before any gets another."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, Turns]] = deque()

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

    def remove(self, slot: str) -> None:
        for entry in [entry for entry in self._waiting if entry[0] == slot]:
            self._waiting.remove(entry)
            entry[1].close()

    def clear(self) -> None:
        while self._waiting:
            self._waiting.popleft()[1].close()
