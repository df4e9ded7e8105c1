"""Slots on a Ray cluster: starts, replaces and releases crews to match the demand."""

import itertools
import math
import queue
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray

from raytrain.cluster.capacity import Capacity, capacity_for, describe
from raytrain.cluster.connecting import connected, on_this_node
from raytrain.cluster.crew import Crew
from raytrain.cluster.mailbox import Mailbox
from raytrain.cluster.parcels import pack, unpack
from raytrain.cluster.pool import Lost
from raytrain.cluster.worker import Breakdown, Posting
from raytrain.config.schema import ScalingConfig
from raytrain.errors import RunError
from raytrain.families.own_code import OwnCode
from raytrain.results.progress import say
from raytrain.results.storage import Folder
from raytrain.results.wording import counted, duration
from raytrain.training.orders import Examination, Order, Outcome

# Each crew keeps two helper processes on the driver's node. Beyond this many slots, crews grow instead.
MAX_CREWS = 8
_FAILED_STARTS = 3
_QUIET_SECONDS = 60.0
_FAREWELL_SECONDS = 5.0


@contextmanager
def ray_pool(
    scaling: ScalingConfig, code: OwnCode, address: str | None, concurrency: int | None, folder: Folder
) -> Iterator["RayPool"]:
    with connected(address, folder) as is_private:
        capacity = capacity_for(scaling)
        if concurrency and concurrency > capacity.slots:
            say(f"Warning: --concurrency is {concurrency}, but only {capacity.slots} trials fit at once")
        mailbox = on_this_node(Mailbox, max_concurrency=100_000).remote()
        name = str(folder).partition("?")[0].rstrip("/").rpartition("/")[2]
        posting = Posting(mailbox, scaling, capacity.gpus_per_worker, code, Path.cwd(), name)
        # One machine starts sooner with one trainer. On many, a lost node should take few slots with it.
        pool = RayPool(
            posting, capacity, concurrency, 1 if is_private and scaling.workers == 1 else MAX_CREWS
        )
        try:
            yield pool
        finally:
            pool.close(is_in_haste=is_private)


class RayPool:
    def __init__(self, posting: Posting, capacity: Capacity, concurrency: int | None, max_crews: int) -> None:
        self._posting, self._capacity, self._max_crews = posting, capacity, max_crews
        self._concurrency = concurrency or math.inf
        self._numbers, self._id = itertools.count(1), uuid.uuid4().hex[:6]
        self._crews: list[Crew] = []
        self._leaving: list[Crew] = []
        self._idle: list[str] = []
        self._busy: set[str] = set()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wanted = self._failed_starts = 0
        self._last_served = self._last_notice = time.monotonic()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        """Fetches outcomes, which may be large, without holding up the other slots' orders."""
        try:
            while True:
                for slot, parcel in ray.get(self._posting.mailbox.collect.remote()):
                    # An outcome is lost with its worker, whose crew is then reported.
                    with suppress(ray.exceptions.ObjectLostError):
                        self._events.put((slot, unpack(parcel)))
        except ray.exceptions.RayError as error:
            self._events.put(error)

    def want(self, slots: int) -> None:
        self._wanted = wanted = int(min(slots, self._concurrency, self._capacity.slots))
        while (missing := wanted - self._size()) > 0 and len(self._crews) < self._max_crews:
            if not self._crews and self._capacity.can_grow:
                say(f"Asking the autoscaler for {counted(wanted, 'slot')} of {self._capacity.need}")
            self._start(math.ceil(missing / (self._max_crews - len(self._crews))))
        # Crews that have not started yet are the first to go.
        for crew in sorted(self._crews, key=self._has_started) if self._size() > wanted else []:
            if self._size() - len(crew.slots) >= wanted and self._busy.isdisjoint(crew.slots):
                self._release(crew)

    def _size(self) -> int:
        return sum(len(crew.slots) for crew in self._crews)

    def _has_started(self, crew: Crew) -> bool:
        return any(slot in self._busy or slot in self._idle for slot in crew.slots)

    def _start(self, size: int) -> None:
        name = f"{self._posting.sweep}-{self._id}-{next(self._numbers)}"
        self._crews.append(Crew(name, [f"{name}/{n}" for n in range(size)], self._posting, self._events.put))

    def _release(self, crew: Crew) -> None:
        if all(slot in self._idle for slot in crew.slots):
            for slot in crew.slots:
                self._post(slot, None)
        else:
            crew.kill()
        self._forget(crew)
        self._leaving.append(crew)

    def _forget(self, crew: Crew) -> None:
        self._crews.remove(crew)
        self._idle = [slot for slot in self._idle if slot not in crew.slots]
        self._busy -= set(crew.slots)

    def slots(self) -> list[str]:
        return list(self._idle)

    def send(self, slot: str, order: Order | Examination) -> None:
        self._busy.add(slot)
        self._idle.remove(slot)
        self._post(slot, order)

    def _post(self, slot: str, order: Order | Examination | None) -> None:
        self._posting.mailbox.post.remote(slot, range(self._posting.scaling.workers), pack(order))

    def receive(self, timeout_seconds: float) -> list[tuple[str, Outcome | Lost]]:
        self._watch_the_wait()
        try:
            event = self._events.get(timeout=timeout_seconds)
        except queue.Empty:
            return []
        if isinstance(event, Exception):
            raise RunError(f"the connection to the workers is lost: {_last_line(event)}")
        if isinstance(event, Crew):
            return self._mourn(event)
        slot, answer = event
        crew = next((crew for crew in self._crews if slot in crew.slots), None)
        if crew is None:
            return []
        if isinstance(answer, Breakdown):
            others = self._busy & set(crew.slots) - {slot}
            was_busy = slot in self._busy
            self._release(crew)
            crew.kill()
            lost = Lost("another trial's error ended their trainer", is_to_blame=False)
            return [(slot, answer.outcome)] * was_busy + [(other, lost) for other in others]
        self._busy.discard(slot)
        self._idle.append(slot)
        self._failed_starts = 0
        return [(slot, answer)] if answer else []

    def _mourn(self, crew: Crew) -> list[tuple[str, Outcome | Lost]]:
        if crew in self._leaving:
            self._leaving.remove(crew)
            return []
        reason = _cause(crew.error)
        self._failed_starts += not self._has_started(crew)
        if self._failed_starts >= _FAILED_STARTS * self._max_crews:
            raise RunError(f"workers keep failing to start: {reason}")
        lost = self._busy & set(crew.slots)
        self._forget(crew)
        return [(slot, Lost(reason, slot in crew.failed_slots())) for slot in lost]

    def _watch_the_wait(self) -> None:
        now, ready = time.monotonic(), len(self._idle) + len(self._busy)
        if ready:
            self._last_served = now
        if ready >= self._wanted:
            self._last_notice = now
            return
        is_too_long = now - self._last_served > self._posting.scaling.wait_seconds
        if is_too_long or now - self._last_notice > _QUIET_SECONDS:
            self._last_notice, free = now, ray.available_resources()
            state = f"each needs {self._capacity.need}; free are {describe(free)}"
            if is_too_long:
                waited = duration(self._posting.scaling.wait_seconds)
                raise RunError(f"no room for a trial after {waited} (scaling.wait_seconds): {state}")
            say(f"Waiting for room for {counted(self._wanted - ready, 'more trial')}: {state}")

    def close(self, is_in_haste: bool) -> None:
        """In haste, on a cluster that is about to end, trainers are killed rather than dismissed."""
        for crew in list(self._crews):
            self._release(crew)
        deadline = time.monotonic() + _FAREWELL_SECONDS * (not is_in_haste)
        for crew in self._leaving:
            crew.join(max(deadline - time.monotonic(), 0))
            crew.kill()
        ray.kill(self._posting.mailbox)
        # A thread that is still inside Ray when that shuts down would end the whole process.
        for crew in self._leaving:
            crew.join(_FAREWELL_SECONDS)
        self._listener.join(_FAREWELL_SECONDS)


def _cause(error: Exception | None) -> str:
    failures = list(getattr(error, "worker_failures", {}).values())
    cause = getattr(failures[0], "health_check_failure", failures[0]) if failures else error
    if isinstance(cause, ray.exceptions.OutOfMemoryError):
        return "its node ran out of memory"
    if isinstance(cause, ray.exceptions.RayActorError):
        return "its node is gone" if "node has died" in str(cause) else "the process died"
    return _last_line(cause)


def _last_line(error: BaseException | None) -> str:
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__
