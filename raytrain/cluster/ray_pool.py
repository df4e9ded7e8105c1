"""The slots of a Ray cluster: starts and releases groups to match the demand."""

import math
import queue
import time
from collections import Counter

from raytrain.cluster.backend import RayBackend
from raytrain.cluster.capacity import Capacity, describe
from raytrain.cluster.pool import Pool
from raytrain.cluster.worker import Ready
from raytrain.cluster.worker_group import NODE_GONE, WorkerGroup
from raytrain.errors import RunError, last_line
from raytrain.formatting import counted, duration
from raytrain.messages import Answer, Message, WorkerLost
from raytrain.output import logger

# Each group keeps a controller process on the driver's node. Beyond this many workers, groups grow instead.
WORKER_GROUPS = 8
_FAILED_STARTS = 3
_SURVEY_SECONDS = 5.0
_QUIET_SECONDS = 60.0
_EXIT_SECONDS = 20.0


class RayPool(Pool):
    """Spreads the workers over `groups` worker groups, and up to as many more if the cluster changes."""

    def __init__(
        self,
        backend: RayBackend,
        capacity: Capacity,
        concurrency: int | None,
        groups: int,
        wait_seconds: float,
        fills_packs: bool = True,
    ) -> None:
        """Without `fills_packs`, trials share a worker only once there is no room for more workers."""
        super().__init__(concurrency)
        self._fills_packs, self._wait_seconds = fills_packs, wait_seconds
        self._backend, self._capacity, self._usual_groups = backend, capacity, groups
        # Each group maps to the time at which it was started.
        self._groups: dict[WorkerGroup, float] = {}
        self._leaving: list[WorkerGroup] = []
        self._group_of: dict[str, WorkerGroup] = {}
        # A worker's node is known once the worker has started.
        self._node_of: dict[str, str] = {}
        self._avoided: set[str] = set()
        self._wanted = self._failed_starts = self._room = 0
        self._next_survey, self._has_released = -math.inf, False
        self._last_served = self._last_notice = time.monotonic()

    def want(self, slots: int, pack_size: int = 1) -> None:
        if time.monotonic() >= self._next_survey:
            self._survey()
        needed = math.ceil(min(slots, self._concurrency) / (pack_size if self._fills_packs else 1))
        is_first, wanted = not self._wanted, min(needed, self._room)
        self._wanted, self._pack_size = wanted, pack_size
        if is_first:
            self._announce()
        while (missing := wanted - self._size()) > 0 and len(self._groups) < 2 * self._usual_groups:
            self._start_group(math.ceil(missing / max(self._usual_groups - len(self._groups), 1)))
        # Groups that have not started yet are the first to go, and of those the newest.
        newest_first = list(self._groups)[::-1] if self._size() > wanted else []
        for group in sorted(newest_first, key=self._has_started):
            if self._size() - self._usable(group) >= wanted and not self._is_busy(group):
                self._release(group)

    def _announce(self) -> None:
        if self._wanted > self._capacity.slots_on(self._backend.nodes()):
            room = counted(self._wanted * self._pack_size, "trial")
            logger.info(f"Asking the autoscaler for room for {room}: {self._need()}")
        elif not self._capacity.slots_on(self._backend.free()):
            logger.info(f"Waiting for room on a busy cluster: {self._need()}")

    def _survey(self) -> None:
        """Nodes come and go. With none left, one worker is still waited for."""
        now = time.monotonic()
        self._next_survey = now + _SURVEY_SECONDS
        if self._avoided and not self._capacity.slots_on(self._backend.nodes(self._avoided)):
            self._avoided = set()
        self._room = max(self._capacity.slots_at_most(self._backend.nodes(self._avoided)), 1)
        if self._capacity.autoscaled_workers and self._has_released:
            self._backend.withdraw_request()
        for group in list(self._groups):
            if self._usable(group) < len(group.workers) and not self._is_busy(group):
                self._release(group)
        # A group starts whole or not at all. One that waits gives way to the part of it that would fit.
        for group, started in self._groups.items():
            is_stuck = now - started > _QUIET_SECONDS and not self._has_started(group)
            if is_stuck and 0 < (fitting := self._capacity.slots_on(self._backend.free())) < len(
                group.workers
            ):
                self._release(group)
                self._start_group(fitting)
                return

    def _size(self) -> int:
        return sum(map(self._usable, self._groups))

    def _usable(self, group: WorkerGroup) -> int:
        if not self._avoided:
            return len(group.workers)
        return sum(self._node_of.get(worker) not in self._avoided for worker in group.workers)

    def _is_busy(self, group: WorkerGroup) -> bool:
        return any(self._held.get(worker) for worker in group.workers)

    def _has_started(self, group: WorkerGroup) -> bool:
        return not self._node_of.keys().isdisjoint(group.workers)

    def _start_group(self, size: int) -> None:
        group = self._backend.start_group(size, self._avoided)
        self._groups[group] = time.monotonic()
        self._group_of |= dict.fromkeys(group.workers, group)

    def _release(self, group: WorkerGroup) -> None:
        """A group that is still waiting for nodes returns as soon as it has them, or gives up."""
        for worker in group.workers:
            self._backend.dismiss(worker)
        self._forget(group)
        self._leaving.append(group)
        self._has_released = True

    def _forget(self, group: WorkerGroup) -> None:
        del self._groups[group]
        for worker in group.workers:
            for known in (self._group_of, self._node_of, self._held):
                known.pop(worker, None)

    def _is_usable(self, worker: str) -> bool:
        return self._node_of[worker] not in self._avoided

    def _post(self, slot: str, message: Message) -> None:
        self._backend.post(slot, message)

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
        # The groups that still wait were asked for with other nodes in mind.
        for group in [group for group in self._groups if not self._has_started(group)]:
            self._release(group)

    def receive(self, timeout_seconds: float) -> list[tuple[str, Answer]]:
        try:
            event = self._backend.events.get(timeout=timeout_seconds)
        except queue.Empty:
            event = None
        self._watch_the_wait(may_give_up=event is None)
        if isinstance(event, Exception):
            raise RunError(f"the connection to the workers is lost: {last_line(event)}")
        if not isinstance(event, tuple):
            return self._on_group_exit(event) if event else []
        name, answer = event
        if not isinstance(answer, Ready):
            return [event]
        if name in self._group_of:
            self._node_of[name], self._held[name], self._failed_starts = answer.node, set(), 0
        return []

    def _on_group_exit(self, group: WorkerGroup) -> list[tuple[str, Answer]]:
        if group in self._leaving:
            self._leaving.remove(group)
            return []
        reason, failed = group.cause_of_exit(), group.failed_workers()
        if not (self._has_started(group) or group.has_given_up_waiting()):
            self._failed_starts += 1
        losses: list[tuple[str, Answer]] = []
        for worker in self._held.keys() & set(group.workers):
            slots, lost = self._held[worker], WorkerLost(reason, worker in failed, self._node_of[worker])
            if worker in failed and reason != NODE_GONE and len(slots) > 1:
                lost = WorkerLost.with_pack(reason, len(slots))
            losses += [(slot, lost) for slot in sorted(slots)]
        self._forget(group)
        # One bad node must not end a sweep that others are serving.
        if self._failed_starts >= _FAILED_STARTS * (len(self._groups) + 1) and not self._held:
            raise RunError(f"workers keep failing to start: {reason}")
        return losses

    def _watch_the_wait(self, may_give_up: bool) -> None:
        now, ready = time.monotonic(), len(self._held)
        if ready:
            self._last_served = now
        if ready >= self._wanted:
            self._last_notice = now
        elif may_give_up and now - self._last_served > self._wait_seconds:
            waited = duration(self._wait_seconds)
            raise RunError(f"no room for a trial after {waited} (scaling.wait_seconds): {self._need()}")
        elif now - self._last_notice > _QUIET_SECONDS:
            self._last_notice = now
            more = counted((self._wanted - ready) * self._pack_size, "more trial")
            logger.info(f"Waiting for room for {more}: {self._need()}")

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
