"""Sends a worker's results, each after its files, while the worker trains on."""

import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray

from raytrain.cluster.pool import FatalWorkerError, WorkerLost, last_line
from raytrain.state.messages import WorkerResult
from raytrain.state.transfer import FileStore, store_files


class Outbox:
    """Results keep their order. A trial waits only if it has new files before its last ones are stored."""

    def __init__(self, broker: Any, store: FileStore) -> None:
        self._broker, self._store = broker, store
        self._thread = ThreadPoolExecutor(1, "outbox")
        self._storing: dict[str, Future] = {}

    def send_now(self, slot: str, message: object) -> None:
        ray.get(self._broker.answer.remote(slot, pickle.dumps(message)))

    def send(self, slot: str, result: WorkerResult, trial_id: str, is_fatal: bool = False) -> None:
        has_files = bool(result.files())
        if has_files and slot in self._storing:
            self._storing[slot].result()
        sending = self._thread.submit(self._deliver, slot, result, trial_id, is_fatal)
        if has_files:
            self._storing[slot] = sending

    def _deliver(self, slot: str, result: WorkerResult, trial_id: str, is_fatal: bool) -> None:
        try:
            result = store_files(result, trial_id, self._store)
            self.send_now(slot, FatalWorkerError(result) if is_fatal else result)
        except Exception as error:
            self.send_now(
                slot, FatalWorkerError(WorkerLost(f"its result was lost ({last_line(error)})", True))
            )
