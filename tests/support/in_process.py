"""A pool whose trials train in the test's own process, which spares a tiny sweep its dozen forks.

It suits tests of what a sweep does with results. A test of the trials' processes needs the real pool.
"""

import pickle
from collections import deque
from contextlib import contextmanager

import pytest

from raytrain.cluster.pool import Pool
from raytrain.messages import End, FirstRequest, Halt, WorkerResult
from raytrain.output import messages_into
from raytrain.trainables.family.runner import FamilyRunner
from raytrain.trainables.family.workload import FamilyWorkload
from raytrain.trials.transfer import load_files, name_files, store_files


class InProcessPool(Pool):
    def __init__(self, spec, parents, concurrency=None):
        super().__init__(concurrency)
        self._spec, self._runners, self._asked = spec, {}, deque()
        self._held = {f"local-{number}": set() for number in range(concurrency or 1)}

    def _post(self, slot, message):
        if isinstance(message, FirstRequest):
            workload, worker = self._spec.workload, self._spec.worker
            # A family's own runner would keep its data for as long as the process lasts.
            is_family = isinstance(workload, FamilyWorkload)
            runner = FamilyRunner(worker, grid=workload.grid) if is_family else workload.runner(worker)
            self._runners[slot] = runner
        if isinstance(message, End):
            self._runners.pop(slot).release()
            self._asked = deque(each for each in self._asked if each[0] != slot)
        elif not isinstance(message, Halt):
            self._asked.append((slot, pickle.loads(pickle.dumps(message))))

    def receive(self, timeout_seconds):
        if not self._asked:
            return []
        (slot, request), store, result = self._asked.popleft(), self._spec.store, WorkerResult()
        if unreadable := store and load_files(request, store):
            return [(slot, unreadable)]
        with messages_into(result.warnings, result.notes):
            for _ in self._runners[slot].work(request, result):
                continue
        name_files(result, request.trial_id)
        return [(slot, store_files(result, store) if store else result)]

    def close(self):
        self._runners.clear()


@contextmanager
def trials_in_this_process():
    """What the mark `in_process` does, for a part of a test or for a fixture that several tests share."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("run", "checks"):
            patch.setattr(f"raytrain.driver.{module}.LocalPool", InProcessPool)
        yield
