"""Slots that carry out requests. A slot is a place for one trial, and outlives the trial.

A worker has one slot, or several if it trains a pack. A pool counts the ranks of one trial as one worker.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from raytrain.cluster.pack import Pack
from raytrain.cluster.trial_output import with_output
from raytrain.errors import RunError
from raytrain.formatting import duration
from raytrain.state.messages import Request, WorkerResult
from raytrain.state.transfer import FileStore, drop_contents, load_files, store_files
from raytrain.trainables.protocol import PackFailure, Runner, Turns

# A slot is named, with its stack, once it has been silent for this long.
SILENT_SECONDS = 120.0
# How long the driver waits for an answer before it looks at its clocks again.
POLL_SECONDS = 0.2
_ONLY_A_NEW_PROCESS = "Only a new process can use it again, so run the same command to go on"


@dataclass(frozen=True)
class WorkerLost:
    """The slot is gone, and its request with it."""

    reason: str
    # False where it only went down with another slot.
    counts_as_failure: bool
    node: str = ""
    # Where any trial of a pack may be the cause: the size to try next, and whether that is for good.
    pack_limit: int | None = None
    is_lasting: bool = False

    @classmethod
    def with_pack(cls, reason: str, size: int, is_lasting: bool = False) -> "WorkerLost":
        return cls(reason, False, pack_limit=max(size // 2, 1), is_lasting=is_lasting)


@dataclass(frozen=True)
class Ready:
    """A worker has started on this node."""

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
    # Other trials of its pack, any of which may be the one that hangs.
    neighbours: int = 0

    def __str__(self) -> str:
        where = f", and was last seen at:\n{self.stack}" if self.stack else ""
        return f"has been silent for {duration(self.seconds)}{where}"


def last_line(error: BaseException | None) -> str:
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__


class Pool(Protocol):
    """Where the controller sends its requests: to Ray, or to runners in its own process."""

    def want(self, slots: int, pack_size: int = 1) -> None:
        """Start or release workers, so that there are as many as can be used in packs of this size."""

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
    """One pack in this process, without Ray. Its slots never go on unasked."""

    def __init__(self, make_runner: Callable[[], Runner], store: FileStore) -> None:
        self._make_runner, self._store, self._pack, self._size = make_runner, store, Pack(), 1
        self._has_broken_gpu = False
        self._runners = {"local-0": make_runner()}

    def want(self, slots: int, pack_size: int = 1) -> None:
        self._size = pack_size
        for number in range(len(self._runners), pack_size):
            self._runners[f"local-{number}"] = self._make_runner()

    def slots(self) -> list[str]:
        busy = set(self._pack.slots())
        return [slot for slot in self._runners if slot not in busy][: max(self._size - len(busy), 0)]

    def barred(self, slot: str) -> Collection[str]:
        return ()

    def send(self, slot: str, request: Request) -> None:
        if self._has_broken_gpu:
            raise RunError(f"a trial has left the GPU in error. {_ONLY_A_NEW_PROCESS}")
        self._pack.add(slot, with_output(request, self._turns(self._runners[slot], request), echo=False))

    def halt(self, slot: str) -> None:
        return

    def receive(self, timeout_seconds: float) -> list[tuple[str, WorkerResult | WorkerLost]]:
        deadline = time.monotonic() + timeout_seconds
        while slot := self._pack.next_slot:
            try:
                if result := self._pack.advance():
                    self._has_broken_gpu = result.has_broken_gpu
                    return [(slot, result)]
            except PackFailure as failure:
                if failure.has_broken_gpu:
                    raise RunError(
                        f"a pack has failed: {failure}. {_ONLY_A_NEW_PROCESS}. "
                        "With scaling.trials_per_worker=1, the trial that is to blame fails alone"
                    ) from None
                slots = self._pack.slots()
                self._pack.clear()
                lost = WorkerLost.with_pack(str(failure), len(slots), failure.is_lasting)
                return [(each, lost) for each in slots]
            if time.monotonic() > deadline:
                break
        return []

    def _turns(self, runner: Runner, request: Request) -> Turns:
        result = load_files(request, self._store) or (yield from runner.turns(request))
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

    def close(self) -> None:
        self._pack.clear()
        for runner in self._runners.values():
            runner.release()
