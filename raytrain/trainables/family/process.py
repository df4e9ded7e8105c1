"""What the trials of one process share, and keeping them from affecting each other through it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Protocol
from weakref import WeakSet

from raytrain.data.mutations import ArrayWatch
from raytrain.model.splits import DatasetCache
from raytrain.trainables.family.process_state import ProcessState
from raytrain.trainables.protocol import PackFailure
from raytrain.training.capture.batches import SharedBatches
from raytrain.training.capture.captured_step import SharedCaptures
from raytrain.training.distributed import torch_threads
from raytrain.training.loop import Trainer


class Member(Protocol):
    trainer: Trainer | None

    def release(self) -> None: ...


class SharedProcess:
    """Trials that follow each other each start from a clean state. Those of a pack cannot, so there
    nothing shared may change. That is checked before any result leaves, and a change fails the pack.
    """

    def __init__(self, data: DatasetCache | None = None) -> None:
        self.data = data or DatasetCache()
        # What every trial starts from, and what those that are loaded now were built in.
        self.clean: ProcessState | None = None
        self._built_in: ProcessState | None = None
        # One runner for each slot. Without a cycle, a trial's loader workers end with its runner.
        self.members: WeakSet[Member] = WeakSet()
        self._at_work, self._threads = 0, ExitStack()

    @cached_property
    def captures(self) -> SharedCaptures:
        """Made on first use, since this object is pickled for the workers."""
        return SharedCaptures()

    @property
    def is_pack(self) -> bool:
        return len(self.members) > 1

    @property
    def loaded_trials(self) -> int:
        return sum(bool(member.trainer) for member in self.members)

    def has_neighbours(self, member: Member) -> bool:
        return any(other.trainer for other in self.members if other is not member)

    def release_all(self) -> None:
        self.captures.batches = SharedBatches()
        for member in self.members:
            if member.trainer:
                member.release()

    def require_unchanged(self, member: Member, watch: ArrayWatch) -> None:
        if not (self._built_in and self.has_neighbours(member)):
            return
        if changed := "the data" if watch.has_changed() else self._built_in.change():
            raise PackFailure(f"a trial changes {changed}, which all trials of a pack share", True)

    def note_built(self, member: Member, trainer: Trainer) -> None:
        """The constructor of a family may set what it likes, if that of each neighbour has set the same."""
        self.require_unchanged(member, self.data.watch)
        # A captured trial may get neighbours later.
        if self.is_pack or trainer.is_captured:
            self._built_in = ProcessState(type(trainer.state.family), trainer.data)

    @contextmanager
    def using_threads(self, count: int) -> Iterator[None]:
        """While any request is under way. Setting the count at each turn would empty torch's caches."""
        if not self._at_work:
            self._threads.enter_context(torch_threads(count))
        self._at_work += 1
        try:
            yield
        finally:
            self._at_work -= 1
            if not self._at_work:
                self._threads.close()
