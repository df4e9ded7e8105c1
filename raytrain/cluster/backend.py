"""The driver's dealings with Ray while a pool runs: its worker groups, its messages and its nodes."""

import itertools
import pickle
import queue
import threading
import uuid
from collections.abc import Collection
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources
from ray.train import ScalingConfig

from raytrain.cluster import ray_compat
from raytrain.cluster.capacity import Resources
from raytrain.cluster.pool import worker_of
from raytrain.cluster.worker import WorkerContext, serve
from raytrain.cluster.worker_group import WorkerGroup
from raytrain.messages import Message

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
    def nodes(without: Collection[str] = ()) -> list[Resources]:
        return [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in without]

    @staticmethod
    def address_of(node_id: str) -> str:
        return next((node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == node_id), "?")

    @staticmethod
    def withdraw_request() -> None:
        """Each trainer also asks the autoscaler for its size, which may hold a node that is idle.

        Train asks again within 20 s. Until then, the placement groups alone are the demand.
        """
        request_resources(bundles=[])

    def _listen(self) -> None:
        try:
            while True:
                for slot, message in ray.get(self._context.broker.collect.remote()):
                    self.events.put((slot, pickle.loads(message)))
        except Exception as error:
            self.events.put(error)

    def start_group(self, size: int, without: Collection[str]) -> WorkerGroup:
        """`without` has the ids of the nodes that it must not use."""
        context, name = self._context, next(self._names)
        workers = [f"{name}/{number}" for number in range(size)]
        scaling = ScalingConfig(
            num_workers=size * context.scaling.workers,
            use_gpu=context.gpus_per_worker > 0,
            resources_per_worker={"CPU": context.scaling.cpus_per_worker, "GPU": context.gpus_per_worker},
            accelerator_type=context.scaling.accelerator_type,
            label_selector={"ray.io/node-id": f"!in({','.join(sorted(without))})"} if without else None,
        )
        return WorkerGroup(name, workers, lambda: serve(context, workers), scaling, self.events.put)

    def post(self, slot: str, message: Message) -> None:
        """The message goes to the worker's first rank."""
        self._context.broker.post.remote(worker_of(slot), range(1), pickle.dumps((slot, message)))

    def dismiss(self, worker: str) -> None:
        """All of its ranks kill what they are on, and return."""
        self._context.broker.post.remote(worker, range(self._context.scaling.workers), pickle.dumps(None))

    def close(self) -> None:
        ray.kill(self._context.broker)
        self._listener.join(_CLOSING_SECONDS)
