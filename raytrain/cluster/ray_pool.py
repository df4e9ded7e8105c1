"""The slots of a Ray cluster: starts, replaces and releases groups to match the demand."""

import math
import queue
import time
from collections import Counter

from raytrain.cluster.backend import RayBackend
from raytrain.cluster.capacity import Capacity, describe
from raytrain.cluster.pool import FatalWorkerError, Silence, WorkerLost, last_line
from raytrain.cluster.worker_group import WorkerGroup
from raytrain.errors import RunError
from raytrain.formatting import counted, duration
from raytrain.output import logger
from raytrain.state.messages import Request, WorkerResult

# Each group keeps a controller process on the driver's node. Beyond this many slots, groups grow instead.
WORKER_GROUPS = 8
_FAILED_STARTS = 3
_SURVEY_SECONDS = 5.0
_QUIET_SECONDS = 60.0
_EXIT_SECONDS = 20.0


class RayPool:
    """Spreads the slots over `groups` worker groups, and up to as many more if the cluster changes."""

    def __init__(
        self,
        backend: RayBackend,
        capacity: Capacity,
        concurrency: int | None,
        groups: int,
        wait_seconds: float,
    ) -> None:
        self._backend, self._capacity, self._usual_groups = backend, capacity, groups
        self._concurrency, self._wait_seconds = concurrency or math.inf, wait_seconds
        # With the time at which each was started.
        self._groups: dict[WorkerGroup, float] = {}
        self._leaving: list[WorkerGroup] = []
        self._idle: list[str] = []
        # With the time of each one's request, and the latest stack that it has sent since.
        self._busy: dict[str, tuple[float, str]] = {}
        self._losses: list[tuple[str, WorkerResult | WorkerLost]] = []
        self._wanted = self._failed_starts = self._room = 0
        self._next_survey = -math.inf
        self._last_served = self._last_notice = self._caught_up = time.monotonic()

    def want(self, slots: int) -> None:
        if time.monotonic() >= self._next_survey:
            self._survey()
        is_first, wanted = not self._wanted, int(min(slots, self._concurrency, self._room))
        self._wanted = wanted
        if is_first:
            self._announce()
        while (missing := wanted - self._size()) > 0 and len(self._groups) < 2 * self._usual_groups:
            self._start_group(math.ceil(missing / max(self._usual_groups - len(self._groups), 1)))
        # Groups that have not started yet are the first to go, and of those the newest.
        newest_first = list(self._groups)[::-1] if self._size() > wanted else []
        for group in sorted(newest_first, key=self._has_started):
            if self._size() - len(group.slots) >= wanted and self._busy.keys().isdisjoint(group.slots):
                self._release(group)

    def _announce(self) -> None:
        if self._wanted > self._capacity.slots_on(self._backend.nodes()):
            room = counted(self._wanted, "trial")
            logger.info(f"Asking the autoscaler for room for {room}: {self._need()}")
        elif not self._capacity.slots_on(self._backend.free()):
            logger.info(f"Waiting for room on a busy cluster: {self._need()}")

    def _survey(self) -> None:
        """Nodes come and go. With none left, one slot is still waited for."""
        now = time.monotonic()
        self._next_survey = now + _SURVEY_SECONDS
        self._room = max(self._capacity.slots_at_most(self._backend.nodes()), 1)
        # A group starts whole or not at all. One that waits gives way to the part of it that would fit.
        for group, started in self._groups.items():
            is_stuck = now - started > _QUIET_SECONDS and not (self._has_started(group) or group.is_placed())
            if is_stuck and 0 < (fitting := self._capacity.slots_on(self._backend.free())) < len(group.slots):
                self._release(group)
                self._start_group(fitting)
                return

    def _size(self) -> int:
        return sum(len(group.slots) for group in self._groups)

    def _has_started(self, group: WorkerGroup) -> bool:
        return any(slot in self._busy or slot in self._idle for slot in group.slots)

    def _start_group(self, size: int) -> None:
        self._groups[self._backend.start_group(size)] = time.monotonic()

    def _release(self, group: WorkerGroup) -> None:
        for slot in group.slots:
            self._backend.post(slot, None)
        if not self._has_started(group):
            group.cancel()
        elif not all(slot in self._idle for slot in group.slots):
            group.kill()
        self._forget(group)
        self._leaving.append(group)

    def _forget(self, group: WorkerGroup) -> None:
        del self._groups[group]
        self._idle = [slot for slot in self._idle if slot not in group.slots]
        for slot in group.slots:
            self._busy.pop(slot, None)

    def slots(self) -> list[str]:
        return list(self._idle)

    def send(self, slot: str, request: Request) -> None:
        self._busy[slot] = time.monotonic(), ""
        self._idle.remove(slot)
        self._backend.post(slot, request)

    def silences(self) -> dict[str, Silence]:
        # While the driver lags, an answer may be waiting in the queue.
        if self._backend.events.empty():
            self._caught_up = time.monotonic()
        return {slot: Silence(max(self._caught_up - sent, 0), at) for slot, (sent, at) in self._busy.items()}

    def replace(self, slot: str) -> bool:
        if group := self._group_of(slot):
            lost = WorkerLost("another trial's worker in its group was replaced", counts_as_failure=False)
            self._losses += [(other, lost) for other in group.slots if other in self._busy and other != slot]
            self._release(group)
            self._usual_groups = max(self._usual_groups, WORKER_GROUPS)
        return True

    def _group_of(self, slot: str) -> WorkerGroup | None:
        return next((group for group in self._groups if slot in group.slots), None)

    def receive(self, timeout_seconds: float) -> list[tuple[str, WorkerResult | WorkerLost]]:
        if self._losses:
            return self._take_losses()
        try:
            event = self._backend.events.get(timeout=timeout_seconds)
        except queue.Empty:
            event = None
        self._watch_the_wait(may_give_up=event is None)
        if isinstance(event, Exception):
            raise RunError(f"the connection to the workers is lost: {last_line(event)}")
        if isinstance(event, tuple):
            return self._take(*event)
        return self._on_group_exit(event) if event else []

    def _take_losses(self) -> list[tuple[str, WorkerResult | WorkerLost]]:
        losses, self._losses = self._losses, []
        return losses

    def _take(
        self, slot: str, answer: WorkerResult | FatalWorkerError | str | None
    ) -> list[tuple[str, WorkerResult | WorkerLost]]:
        """A text is the stack of a worker that is still on its request. None says that the slot is ready."""
        if not self._group_of(slot):
            return []
        if isinstance(answer, str):
            if slot in self._busy:
                self._busy[slot] = self._busy[slot][0], answer
            return []
        if isinstance(answer, FatalWorkerError):
            answers = [(slot, answer.answer)] if slot in self._busy else []
            self.replace(slot)
            return answers + self._take_losses()
        self._busy.pop(slot, None)
        self._idle.append(slot)
        self._failed_starts = 0
        return [(slot, answer)] if answer else []

    def _on_group_exit(self, group: WorkerGroup) -> list[tuple[str, WorkerResult | WorkerLost]]:
        if group in self._leaving:
            self._leaving.remove(group)
            return []
        reason = group.cause_of_exit()
        if not (self._has_started(group) or group.has_given_up_waiting()):
            self._failed_starts += 1
        busy = [slot for slot in group.slots if slot in self._busy]
        self._forget(group)
        # What has crashed once may crash again, and should then take no neighbour with it.
        self._usual_groups = max(self._usual_groups, WORKER_GROUPS)
        # One bad node must not end a sweep that others are serving.
        if self._failed_starts >= _FAILED_STARTS * (len(self._groups) + 1) and not (self._busy or self._idle):
            raise RunError(f"workers keep failing to start: {reason}")
        return [(slot, WorkerLost(reason, slot in group.failed_slots())) for slot in busy]

    def _watch_the_wait(self, may_give_up: bool) -> None:
        now, ready = time.monotonic(), len(self._idle) + len(self._busy)
        if ready:
            self._last_served = now
        if ready >= self._wanted:
            self._last_notice = now
        elif may_give_up and now - self._last_served > self._wait_seconds:
            waited = duration(self._wait_seconds)
            raise RunError(f"no room for a trial after {waited} (scaling.wait_seconds): {self._need()}")
        elif now - self._last_notice > _QUIET_SECONDS:
            self._last_notice = now
            logger.info(f"Waiting for room for {counted(self._wanted - ready, 'more trial')}: {self._need()}")

    def _need(self) -> str:
        free = sum((Counter(node) for node in self._backend.free()), Counter[str]())
        return f"a trial needs {self._capacity}; free are {describe(dict(free))}"

    def close(self, at_once: bool) -> None:
        """`at_once` kills the trainers instead of letting them return, for a cluster that is about to end."""
        for group in list(self._groups):
            self._release(group)
        deadline = time.monotonic() + (0 if at_once else _EXIT_SECONDS)
        for group in self._leaving:
            group.join(max(deadline - time.monotonic(), 0))
            group.kill()
        # A thread that is still inside Ray when that shuts down would end the whole process.
        deadline = time.monotonic() + _EXIT_SECONDS
        for group in self._leaving:
            group.join(max(deadline - time.monotonic(), 0))
        self._backend.close()
