"""The slots of a Ray cluster: starts, replaces and releases crews to match the demand."""

import itertools
import math
import queue
import time
from collections import Counter
from typing import TYPE_CHECKING

from raytrain.cluster.capacity import Capacity, describe
from raytrain.cluster.pool import Breakdown, Lost, last_line
from raytrain.errors import RunError
from raytrain.results.progress import say
from raytrain.results.wording import counted, duration
from raytrain.training.orders import Examination, Order, Outcome

if TYPE_CHECKING:
    from raytrain.cluster.crew import Crew
    from raytrain.cluster.site import Site

_FAILED_STARTS = 3
_SURVEY_SECONDS = 5.0
_QUIET_SECONDS = 60.0
_FAREWELL_SECONDS = 20.0


class RayPool:
    """Shares the slots out among `crews` crews, and up to as many more if the cluster changes."""

    def __init__(
        self,
        site: "Site",
        name: str,
        capacity: Capacity,
        concurrency: int | None,
        crews: int,
        wait_seconds: float,
    ) -> None:
        self._site, self._capacity, self._usual_crews = site, capacity, crews
        self._concurrency, self._wait_seconds = concurrency or math.inf, wait_seconds
        self._names = (f"{name}-{number}" for number in itertools.count(1))
        # With the time at which each was hired.
        self._crews: dict[Crew, float] = {}
        self._leaving: list[Crew] = []
        self._idle: list[str] = []
        self._busy: set[str] = set()
        self._wanted = self._failed_starts = self._room = 0
        self._next_survey = -math.inf
        self._last_served = self._last_notice = time.monotonic()

    def want(self, slots: int) -> None:
        if time.monotonic() >= self._next_survey:
            self._survey()
        is_first, wanted = not self._wanted, int(min(slots, self._concurrency, self._room))
        self._wanted = wanted
        if is_first:
            self._announce()
        while (missing := wanted - self._size()) > 0 and len(self._crews) < 2 * self._usual_crews:
            self._hire(math.ceil(missing / max(self._usual_crews - len(self._crews), 1)))
        # Crews that have not started yet are the first to go, and of those the newest.
        newest_first = list(self._crews)[::-1] if self._size() > wanted else []
        for crew in sorted(newest_first, key=self._has_started):
            if self._size() - len(crew.slots) >= wanted and self._busy.isdisjoint(crew.slots):
                self._release(crew)

    def _announce(self) -> None:
        if self._wanted > self._capacity.slots_on(self._site.nodes()):
            say(f"Asking the autoscaler for room for {counted(self._wanted, 'trial')}: {self._need()}")
        elif not self._capacity.slots_on(self._site.free()):
            say(f"Waiting for room on a busy cluster: {self._need()}")

    def _survey(self) -> None:
        """Nodes come and go. With none left, one slot is still waited for."""
        now = time.monotonic()
        self._next_survey = now + _SURVEY_SECONDS
        self._room = max(self._capacity.slots_at_most(self._site.nodes()), 1)
        # A crew starts whole or not at all. One that waits gives way to the part of it that would fit.
        for crew, hired in self._crews.items():
            is_stuck = now - hired > _QUIET_SECONDS and not self._has_started(crew) and not crew.is_placed()
            if is_stuck and 0 < (fitting := self._capacity.slots_on(self._site.free())) < len(crew.slots):
                self._release(crew)
                self._hire(fitting)
                return

    def _size(self) -> int:
        return sum(len(crew.slots) for crew in self._crews)

    def _has_started(self, crew: "Crew") -> bool:
        return any(slot in self._busy or slot in self._idle for slot in crew.slots)

    def _hire(self, size: int) -> None:
        self._crews[self._site.hire(next(self._names), size)] = time.monotonic()

    def _release(self, crew: "Crew") -> None:
        if all(slot in self._idle for slot in crew.slots):
            for slot in crew.slots:
                self._site.post(slot, None)
        else:
            crew.kill()
        self._forget(crew)
        self._leaving.append(crew)

    def _forget(self, crew: "Crew") -> None:
        del self._crews[crew]
        self._idle = [slot for slot in self._idle if slot not in crew.slots]
        self._busy -= set(crew.slots)

    def slots(self) -> list[str]:
        return list(self._idle)

    def send(self, slot: str, order: Order | Examination) -> None:
        self._busy.add(slot)
        self._idle.remove(slot)
        self._site.post(slot, order)

    def receive(self, timeout_seconds: float) -> list[tuple[str, Outcome | Lost]]:
        try:
            event = self._site.events.get(timeout=timeout_seconds)
        except queue.Empty:
            event = None
        self._watch_the_wait(may_give_up=event is None)
        if isinstance(event, Exception):
            raise RunError(f"the connection to the workers is lost: {last_line(event)}")
        if isinstance(event, tuple):
            return self._take(*event)
        return self._mourn(event) if event else []

    def _take(self, slot: str, answer: Outcome | Breakdown | None) -> list[tuple[str, Outcome | Lost]]:
        crew = next((crew for crew in self._crews if slot in crew.slots), None)
        if crew is None:
            return []
        if isinstance(answer, Breakdown):
            busy = [other for other in crew.slots if other in self._busy]
            crew.kill()
            self._forget(crew)
            self._leaving.append(crew)
            bystander = Lost("another trial's trouble ended their trainer", is_to_blame=False)
            return [(other, answer.answer if other == slot else bystander) for other in busy]
        self._busy.discard(slot)
        self._idle.append(slot)
        self._failed_starts = 0
        return [(slot, answer)] if answer else []

    def _mourn(self, crew: "Crew") -> list[tuple[str, Outcome | Lost]]:
        if crew in self._leaving:
            self._leaving.remove(crew)
            return []
        reason = crew.cause_of_end()
        self._failed_starts += not self._has_started(crew)
        busy = [slot for slot in crew.slots if slot in self._busy]
        self._forget(crew)
        # One bad node must not end a sweep that others are serving.
        if self._failed_starts >= _FAILED_STARTS * (len(self._crews) + 1) and not (self._busy or self._idle):
            raise RunError(f"workers keep failing to start: {reason}")
        return [(slot, Lost(reason, slot in crew.failed_slots())) for slot in busy]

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
            say(f"Waiting for room for {counted(self._wanted - ready, 'more trial')}: {self._need()}")

    def _need(self) -> str:
        free = sum((Counter(node) for node in self._site.free()), Counter[str]())
        return f"a trial needs {self._capacity}; free are {describe(dict(free))}"

    def close(self, is_in_haste: bool) -> None:
        """In haste, on a cluster that is about to end, trainers are killed rather than dismissed."""
        for crew in list(self._crews):
            self._release(crew)
        deadline = time.monotonic() + _FAREWELL_SECONDS * (not is_in_haste)
        for crew in self._leaving:
            crew.join(max(deadline - time.monotonic(), 0))
            crew.kill()
        # A thread that is still inside Ray when that shuts down would end the whole process.
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for crew in self._leaving:
            crew.join(max(deadline - time.monotonic(), 0))
        self._site.close()
