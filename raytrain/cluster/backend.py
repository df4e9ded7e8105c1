"""The driver's dealings with Ray while a pool runs: its worker groups, its messages and its nodes."""

import itertools
import queue
import threading
import uuid
from typing import Any

import ray
from ray.train import ScalingConfig

from raytrain.cluster import ray_compat
from raytrain.cluster.broker import SerializedMessage, deserialize, serialize
from raytrain.cluster.capacity import Resources
from raytrain.cluster.pool import FatalWorkerError, WorkerLost
from raytrain.cluster.worker import WorkerContext, serve
from raytrain.cluster.worker_group import WorkerGroup
from raytrain.state.messages import Request

_CLOSING_SECONDS = 5.0


class RayBackend:
    """`events` gets each slot's answer with the slot's name, each group that has ended, or a fatal error."""

    free = staticmethod(ray_compat.free_resources)

    def __init__(self, context: WorkerContext) -> None:
        self._context, run_name = context, f"{context.sweep}-{uuid.uuid4().hex[:6]}"
        self._names = (f"{run_name}-{number}" for number in itertools.count(1))
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    @staticmethod
    def nodes() -> list[Resources]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def _listen(self) -> None:
        """Fetches results, which may be large, without holding up the other slots' requests."""
        try:
            while True:
                answers = ray.get(self._context.broker.collect.remote())
                # A message that is kept would keep its checkpoint in the object store.
                while answers:
                    self.events.put(self._opened(*answers.pop(0)))
        except Exception as error:
            self.events.put(error)

    @staticmethod
    def _opened(slot: str, message: SerializedMessage) -> tuple[str, Any]:
        try:
            return slot, deserialize(message)
        except ray.exceptions.ObjectLostError:
            return slot, FatalWorkerError(WorkerLost("its answer was lost", counts_as_failure=True))

    def start_group(self, size: int) -> WorkerGroup:
        context, name = self._context, next(self._names)
        slots = [f"{name}/{number}" for number in range(size)]
        scaling = ScalingConfig(
            num_workers=size * context.scaling.workers,
            use_gpu=context.gpus_per_worker > 0,
            resources_per_worker={"CPU": context.scaling.cpus_per_worker, "GPU": context.gpus_per_worker},
            accelerator_type=context.scaling.accelerator_type,
        )
        return WorkerGroup(name, slots, lambda: serve(context, slots), scaling, self.events.put)

    def post(self, slot: str, request: Request | None) -> None:
        """None tells the slot's workers to return."""
        self._context.broker.post.remote(slot, range(self._context.scaling.workers), serialize(request))

    def close(self) -> None:
        ray.kill(self._context.broker)
        self._listener.join(_CLOSING_SECONDS)
