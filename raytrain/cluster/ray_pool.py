"""The slots of a Ray cluster: starts, replaces and releases groups to match the demand."""

import math
import queue
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from raytrain.cluster.backend import RayBackend
from raytrain.cluster.capacity import Capacity, describe
from raytrain.cluster.pool import FatalWorkerError, Halt, Ready, Silence, WorkerLost, last_line
from raytrain.cluster.worker_group import NODE_GONE, WorkerGroup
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


@dataclass
class _Task:
    """What a busy slot is on."""

    trial_id: str
    # Of its request or its latest result, and the stack that it has sent since.
    heard_at: float
    stack: str = ""
    is_halted: bool = False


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
        self._group_of: dict[str, WorkerGroup] = {}
        # Of each slot that has started.
        self._node_of: dict[str, str] = {}
        # In the order in which they became idle.
        self._idle: dict[str, None] = {}
        self._busy: dict[str, _Task] = {}
        self._avoided: set[str] = set()
        # The trials that have crashed since their last checkpoint.
        self._crashed: set[str] = set()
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
            if self._size() - self._usable(group) >= wanted and self._busy.keys().isdisjoint(group.slots):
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
        if self._avoided and not self._capacity.slots_on(self._backend.nodes(self._avoided)):
            self._avoided = set()
        self._room = max(self._capacity.slots_at_most(self._backend.nodes(self._avoided)), 1)
        for group in list(self._groups):
            if self._usable(group) < len(group.slots) and self._busy.keys().isdisjoint(group.slots):
                self._release(group)
        # A group starts whole or not at all. One that waits gives way to the part of it that would fit.
        for group, started in self._groups.items():
            is_stuck = now - started > _QUIET_SECONDS and not (self._has_started(group) or group.is_placed())
            if is_stuck and 0 < (fitting := self._capacity.slots_on(self._backend.free())) < len(group.slots):
                self._release(group)
                self._start_group(fitting)
                return

    def _size(self) -> int:
        return sum(map(self._usable, self._groups))

    def _usable(self, group: WorkerGroup) -> int:
        if not self._avoided:
            return len(group.slots)
        return sum(self._node_of.get(slot) not in self._avoided for slot in group.slots)

    def _has_started(self, group: WorkerGroup) -> bool:
        return not self._node_of.keys().isdisjoint(group.slots)

    def _start_group(self, size: int) -> None:
        group = self._backend.start_group(size, self._avoided)
        self._groups[group] = time.monotonic()
        self._group_of |= dict.fromkeys(group.slots, group)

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
        for slot in group.slots:
            for known in (self._group_of, self._node_of, self._idle, self._busy):
                known.pop(slot, None)

    def slots(self) -> list[str]:
        return [slot for slot in self._idle if self._node_of[slot] not in self._avoided]

    def barred(self, slot: str) -> Collection[str]:
        if not self._crashed or len(self._group_of[slot].slots) == 1:
            return ()
        has_lone_slot = any(len(group.slots) == self._usable(group) == 1 for group in self._groups)
        return self._crashed if has_lone_slot else ()

    def send(self, slot: str, request: Request) -> None:
        self._busy[slot] = _Task(request.trial_id, time.monotonic())
        del self._idle[slot]
        self._backend.post(slot, request)

    def halt(self, slot: str) -> None:
        if (task := self._busy.get(slot)) and not task.is_halted:
            task.is_halted = True
            self._backend.post(slot, Halt())

    def silences(self) -> dict[str, Silence]:
        # While the driver lags, an answer may be waiting in the queue.
        if self._backend.events.empty():
            self._caught_up = time.monotonic()
        return {s: Silence(max(self._caught_up - t.heard_at, 0), t.stack) for s, t in self._busy.items()}

    def replace(self, slot: str) -> bool:
        if group := self._group_of.get(slot):
            lost = WorkerLost("another trial's worker in its group was replaced", counts_as_failure=False)
            self._losses += [(other, lost) for other in group.slots if other in self._busy and other != slot]
            self._release(group)
            self._usual_groups = max(self._usual_groups, WORKER_GROUPS)
        return True

    def avoid(self, node: str) -> bool:
        if node in self._avoided:
            return True
        if not (node and self._capacity.slots_on(self._backend.nodes(self._avoided | {node}))):
            return False
        logger.info(f"The node at {self._backend.address_of(node)} gets no more trials for now")
        self._set_avoided(self._avoided | {node})
        return True

    def admit(self, node: str) -> None:
        if node in self._avoided:
            logger.info(f"The node at {self._backend.address_of(node)} was not to blame, and is used again")
            self._set_avoided(self._avoided - {node})

    def _set_avoided(self, nodes: set[str]) -> None:
        self._avoided, self._next_survey = nodes, -math.inf
        # They were asked for with other nodes in mind.
        for group in [group for group in self._groups if not self._has_started(group)]:
            self._release(group)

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
        self, slot: str, answer: WorkerResult | FatalWorkerError | Ready | str
    ) -> list[tuple[str, WorkerResult | WorkerLost]]:
        """A text is the stack of a worker that is still on its request."""
        if isinstance(answer, Ready) and slot in self._group_of:
            self._node_of[slot], self._idle[slot], self._failed_starts = answer.node, None, 0
        task = self._busy.get(slot)
        if isinstance(answer, FatalWorkerError):
            self.replace(slot)
            return ([(slot, answer.answer)] if task else []) + self._take_losses()
        if task and isinstance(answer, str):
            task.stack = answer
        if not (task and isinstance(answer, WorkerResult)):
            return []
        task.heard_at, task.stack = time.monotonic(), ""
        if answer.checkpoint:
            self._crashed.discard(task.trial_id)
        if not answer.goes_on:
            del self._busy[slot]
            self._idle[slot] = None
        return [(slot, answer)]

    def _on_group_exit(self, group: WorkerGroup) -> list[tuple[str, WorkerResult | WorkerLost]]:
        if group in self._leaving:
            self._leaving.remove(group)
            return []
        reason = group.cause_of_exit()
        if not (self._has_started(group) or group.has_given_up_waiting()):
            self._failed_starts += 1
        failed = group.failed_slots()
        losses: list[tuple[str, WorkerResult | WorkerLost]] = [
            (slot, WorkerLost(reason, slot in failed, self._node_of[slot]))
            for slot in group.slots
            if slot in self._busy
        ]
        crashed = [] if reason == NODE_GONE else [self._busy[s].trial_id for s in failed & self._busy.keys()]
        self._forget(group)
        # What has crashed once may crash again, and should then take no neighbour with it.
        self._usual_groups = max(self._usual_groups, WORKER_GROUPS)
        self._crashed.update(crashed)
        if self._wanted > self._usual_groups:
            for _ in crashed[: 2 * self._usual_groups - len(self._groups) - 1]:
                self._start_group(1)
        # One bad node must not end a sweep that others are serving.
        if self._failed_starts >= _FAILED_STARTS * (len(self._groups) + 1) and not (self._busy or self._idle):
            raise RunError(f"workers keep failing to start: {reason}")
        return losses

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
