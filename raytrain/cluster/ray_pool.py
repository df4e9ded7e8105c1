"""The slots of a Ray cluster: starts, replaces and releases groups to match the demand."""

import math
import queue
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from raytrain.cluster.backend import RayBackend
from raytrain.cluster.capacity import Capacity, describe
from raytrain.cluster.pack import slots_of, worker_of
from raytrain.cluster.pool import FatalWorkerError, Halt, Ready, Silence, WorkerLost, last_line
from raytrain.cluster.worker_group import NODE_GONE, WorkerGroup
from raytrain.errors import RunError
from raytrain.formatting import counted, duration
from raytrain.output import logger
from raytrain.state.messages import Request, WorkerResult

# Each group keeps a controller process on the driver's node. Beyond this many workers, groups grow instead.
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
        self._fills_packs = fills_packs
        self._backend, self._capacity, self._usual_groups = backend, capacity, groups
        self._concurrency, self._wait_seconds = concurrency or math.inf, wait_seconds
        # With the time at which each was started.
        self._groups: dict[WorkerGroup, float] = {}
        self._leaving: list[WorkerGroup] = []
        self._group_of: dict[str, WorkerGroup] = {}
        # Of each worker that has started.
        self._node_of: dict[str, str] = {}
        # What each of those is on, by slot. The one that has had a free slot for longest comes first.
        self._packs: dict[str, dict[str, _Task]] = {}
        self._pack_size = 1
        self._avoided: set[str] = set()
        # The trials that have crashed since their last checkpoint.
        self._crashed: set[str] = set()
        self._losses: list[tuple[str, WorkerResult | WorkerLost]] = []
        self._wanted = self._failed_starts = self._room = 0
        self._next_survey = -math.inf
        self._last_served = self._last_notice = self._caught_up = time.monotonic()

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
            if self._size() - self._usable(group) >= wanted and not self._tasks_of(group.workers):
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
        for group in list(self._groups):
            if self._usable(group) < len(group.workers) and not self._tasks_of(group.workers):
                self._release(group)
        # A group starts whole or not at all. One that waits gives way to the part of it that would fit.
        for group, started in self._groups.items():
            is_stuck = now - started > _QUIET_SECONDS and not (self._has_started(group) or group.is_placed())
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

    def _tasks_of(self, workers: Iterable[str]) -> dict[str, _Task]:
        return {slot: task for worker in workers for slot, task in self._packs.get(worker, {}).items()}

    def _has_started(self, group: WorkerGroup) -> bool:
        return not self._node_of.keys().isdisjoint(group.workers)

    def _start_group(self, size: int) -> None:
        group = self._backend.start_group(size, self._avoided)
        self._groups[group] = time.monotonic()
        self._group_of |= dict.fromkeys(group.workers, group)

    def _release(self, group: WorkerGroup) -> None:
        for worker in group.workers:
            self._backend.post(worker, None)
        if not self._has_started(group):
            group.cancel()
        elif any(self._packs.get(worker, True) for worker in group.workers):
            group.kill()
        self._forget(group)
        self._leaving.append(group)

    def _forget(self, group: WorkerGroup) -> None:
        del self._groups[group]
        for worker in group.workers:
            for known in (self._group_of, self._node_of, self._packs):
                known.pop(worker, None)

    def slots(self) -> list[str]:
        size = self._pack_size
        places: list[tuple[int, str]] = []
        for worker, tasks in self._packs.items():
            if len(tasks) < size and self._node_of[worker] not in self._avoided:
                free = (slot for slot in slots_of(worker, size) if slot not in tasks)
                places += zip(range(len(tasks), size), free, strict=False)
        # The emptiest workers come first.
        places.sort(key=lambda place: place[0])
        room = self._concurrency - sum(map(len, self._packs.values())) if size > 1 else math.inf
        return [slot for number, (_, slot) in enumerate(places) if number < room]

    def barred(self, slot: str) -> Collection[str]:
        if not self._crashed or len(self._group_of[worker_of(slot)].workers) == 1:
            return ()
        has_lone_worker = any(len(group.workers) == self._usable(group) == 1 for group in self._groups)
        return self._crashed if has_lone_worker else ()

    def send(self, slot: str, request: Request) -> None:
        self._packs[worker_of(slot)][slot] = _Task(request.trial_id, time.monotonic())
        self._backend.post(slot, request)

    def halt(self, slot: str) -> None:
        if (task := self._packs.get(worker_of(slot), {}).get(slot)) and not task.is_halted:
            task.is_halted = True
            self._backend.post(slot, Halt())

    def silences(self) -> dict[str, Silence]:
        # While the driver lags, an answer may be waiting in the queue.
        if self._backend.events.empty():
            self._caught_up = time.monotonic()
        return {
            slot: Silence(max(self._caught_up - task.heard_at, 0), task.stack, len(tasks) - 1)
            for tasks in self._packs.values()
            for slot, task in tasks.items()
        }

    def replace(self, slot: str, pack_loss: WorkerLost | None = None) -> bool:
        """`pack_loss` is what the other trials of the slot's own worker are told."""
        if group := self._group_of.get(worker := worker_of(slot)):
            lost = WorkerLost("it was replaced because of another trial", counts_as_failure=False)
            for other in self._tasks_of(group.workers):
                if other != slot:
                    self._losses.append(
                        (other, pack_loss if pack_loss and worker_of(other) == worker else lost)
                    )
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
        worker = worker_of(slot)
        if isinstance(answer, Ready) and worker in self._group_of:
            self._node_of[worker], self._packs[worker], self._failed_starts = answer.node, {}, 0
        tasks = self._packs.get(worker, {})
        task = tasks.get(slot)
        if isinstance(answer, FatalWorkerError):
            loss = answer.answer
            self.replace(slot, loss if isinstance(loss, WorkerLost) and loss.pack_limit else None)
            return ([(slot, loss)] if task else []) + self._take_losses()
        # The others are not silent: they wait for their turn.
        for other in tasks.values():
            if other is not task or isinstance(answer, WorkerResult):
                other.heard_at, other.stack = time.monotonic(), ""
        if task and isinstance(answer, str):
            task.stack = answer
        if not (task and isinstance(answer, WorkerResult)):
            return []
        if answer.checkpoint:
            self._crashed.discard(task.trial_id)
        if not answer.goes_on:
            del tasks[slot]
            self._packs[worker] = self._packs.pop(worker)
        return [(slot, answer)]

    def _on_group_exit(self, group: WorkerGroup) -> list[tuple[str, WorkerResult | WorkerLost]]:
        if group in self._leaving:
            self._leaving.remove(group)
            return []
        reason = group.cause_of_exit()
        if not (self._has_started(group) or group.has_given_up_waiting()):
            self._failed_starts += 1
        failed, crashed = group.failed_workers(), []
        losses: list[tuple[str, WorkerResult | WorkerLost]] = []
        for worker in group.workers:
            for slot, task in (tasks := self._tasks_of([worker])).items():
                lost = WorkerLost(reason, worker in failed, self._node_of[worker])
                if worker in failed and reason != NODE_GONE and len(tasks) > 1:
                    lost = WorkerLost.with_pack(reason, len(tasks))
                elif worker in failed and reason != NODE_GONE:
                    crashed.append(task.trial_id)
                losses.append((slot, lost))
        self._forget(group)
        # What has crashed once may crash again, and should then take no neighbour with it.
        self._usual_groups = max(self._usual_groups, WORKER_GROUPS)
        self._crashed.update(crashed)
        if self._wanted > self._usual_groups:
            for _ in crashed[: 2 * self._usual_groups - len(self._groups) - 1]:
                self._start_group(1)
        # One bad node must not end a sweep that others are serving.
        if self._failed_starts >= _FAILED_STARTS * (len(self._groups) + 1) and not self._packs:
            raise RunError(f"workers keep failing to start: {reason}")
        return losses

    def _watch_the_wait(self, may_give_up: bool) -> None:
        now, ready = time.monotonic(), len(self._packs)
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
