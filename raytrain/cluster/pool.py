"""Workers that carry out requests. A slot is a worker's place for one stretch of one trial.

A worker has one slot at a time, or several if it trains a pack. The ranks of one trial count as one worker.
"""

import itertools
import math
import queue
import time
from collections.abc import Collection

from raytrain.messages import Answer, End, FirstRequest, Message, WorkerLost, WorkerResult
from raytrain.trials.host import Host
from raytrain.trials.launcher import HostSpec
from raytrain.trials.parents import Parents

# The driver waits this long for an answer before it looks at its clocks again.
POLL_SECONDS = 0.2


def worker_of(slot: str) -> str:
    return slot.rpartition("+")[0]


# A host gets this long to say where the trials were that it has killed.
_LAST_WORDS_SECONDS = 2.0


class Pool:
    """Where the driver sends its requests. No name of a slot is used twice, so a late answer does no harm."""

    def __init__(self, concurrency: int | None) -> None:
        self._concurrency, self._pack_size = concurrency or math.inf, 1
        # The slots of each worker that is ready. The one that has had room for longest comes first.
        self._held: dict[str, set[str]] = {}
        self._numbers = itertools.count()

    def want(self, slots: int, pack_size: int = 1) -> None:
        """Start or release workers, so that there are as many as can be used in packs of this size."""
        self._pack_size = pack_size

    def slots(self) -> list[str]:
        """New ones, as many as there is room for. Those of the emptiest workers come first."""
        places = [
            (count, worker)
            for worker, held in self._held.items()
            if self._is_usable(worker)
            for count in range(len(held), self._pack_size)
        ]
        places.sort(key=lambda place: place[0])
        room = self._concurrency - sum(map(len, self._held.values()))
        return [f"{worker}+{next(self._numbers)}" for n, (_, worker) in enumerate(places) if n < room]

    def send(self, slot: str, message: Message) -> None:
        """A request that opens a stretch takes the slot, and `End` frees it."""
        worker = worker_of(slot)
        if isinstance(message, FirstRequest):
            self._held[worker].add(slot)
        if slot in self._held.get(worker, ()):
            self._post(slot, message)
            if isinstance(message, End):
                self._held[worker] = self._held.pop(worker) - {slot}

    def receive(self, timeout_seconds: float) -> list[tuple[str, Answer]]:
        """The answers that have come, by slot."""
        raise NotImplementedError

    def avoid(self, node: str) -> bool:
        """Give this node no more trials. False if there is no other."""
        return False

    def admit(self, node: str) -> None:
        """Undo `avoid`."""

    def _is_usable(self, worker: str) -> bool:
        return True

    def _post(self, slot: str, message: Message) -> None:
        raise NotImplementedError

    def abandon(self, slots: Collection[str]) -> dict[str, str]:
        """Kill what these slots are on. Gives, where it can be had, how long each was silent and where."""
        reasons: dict[str, str] = {}
        for slot in slots:
            self.send(slot, End())
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        while len(reasons) < len(slots) and time.monotonic() < deadline:
            answers = self.receive(POLL_SECONDS)
            reasons |= {slot: a.reason for slot, a in answers if slot in slots and isinstance(a, WorkerLost)}
        return {slot: reasons.get(slot, "its worker does not answer") for slot in slots}


class LocalPool(Pool):
    """Workers on this machine, without Ray. They share their parents, and so their data."""

    def __init__(self, spec: HostSpec, parents: Parents, concurrency: int | None = None) -> None:
        super().__init__(concurrency)
        self._spec, self._parents = spec, parents
        self._hosts: dict[str, Host] = {}
        self._answers: queue.SimpleQueue[tuple[str, Answer]] = queue.SimpleQueue()
        # The trials on a GPU form one pack.
        self._most_slots = 1 if spec.worker.has_gpu else concurrency or 1

    def want(self, slots: int, pack_size: int = 1) -> None:
        super().want(slots, pack_size)
        for number in range(len(self._hosts), math.ceil(min(slots, self._most_slots) / pack_size)):
            self._hosts[name := f"local-{number}"] = Host(self._spec, self._parents, self._put)
            self._held[name] = set()

    def receive(self, timeout_seconds: float) -> list[tuple[str, Answer]]:
        # The driver stands still with a debugger, since what it prints would cover the prompt.
        while any(host.is_debugging() for host in self._hosts.values()):
            time.sleep(POLL_SECONDS)
        try:
            slot, answer = self._answers.get(timeout=timeout_seconds)
        except queue.Empty:
            return self.receive(0) if any(host.is_debugging() for host in self._hosts.values()) else []
        if isinstance(answer, WorkerResult) and answer.has_quit:
            raise KeyboardInterrupt
        return [(slot, answer)]

    def close(self) -> None:
        # One host may be waiting for a parent in which another's trial hangs.
        for slot in [slot for held in self._held.values() for slot in held]:
            self.send(slot, End())
        for host in self._hosts.values():
            host.close()

    def _put(self, slot: str, answer: Answer) -> None:
        self._answers.put((slot, answer))

    def _post(self, slot: str, message: Message) -> None:
        self._hosts[worker_of(slot)].send(slot, message)
