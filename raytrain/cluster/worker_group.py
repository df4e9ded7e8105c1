"""One long-lived `TorchTrainer`, whose workers serve one or more slots each."""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.util.placement_group import PlacementGroup

from raytrain.cluster import ray_compat
from raytrain.cluster.connecting import on_this_node
from raytrain.cluster.pool import last_line

NODE_GONE = "its node is gone"
# A stock trainer cannot be told to stop waiting for nodes. It gives up after this long, and is replaced.
_STOCK_WAIT_SECONDS = 120
# The pool replaces a group itself. Each release of Ray has other kinds of failure to count.
_FAILURE_LIMITS = {"max_failures", "controller_failure_limit", "max_preemption_failures"}
_NO_RETRIES = FailureConfig(**{f.name: 0 for f in fields(FailureConfig) if f.name in _FAILURE_LIMITS})


class _SlotBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class _SlotBackendConfig(BackendConfig):
    """Makes no process group over all of a trainer's workers: each slot makes its own."""

    backend: str = "one per slot"
    backend_cls = _SlotBackend


class _StockTrainer:
    """An actor that calls `fit`. Killing it ends Train's controller, and with that the workers."""

    def fit(self, arguments: dict[str, Any]) -> None:
        from ray.train.torch import TorchTrainer

        os.environ.update(ray_compat.train_env(_STOCK_WAIT_SECONDS))
        TorchTrainer(**arguments).fit()


class WorkerGroup:
    """A trainer takes seconds to start, and memory on the driver's node, so a group serves many trials.

    Each worker runs `serve` until that returns. Then `on_exit` gets the group, on another thread.
    """

    def __init__(
        self, name: str, workers: list[str], serve: Callable, scaling: ScalingConfig, on_exit: Callable
    ) -> None:
        self.name, self.workers, self._scaling = name, workers, scaling
        self._lean_trainer, self._started = ray_compat.lean_trainer(), time.monotonic()
        self._error: Exception | None = None
        self._actor: Any = None
        self._is_killed = False
        self._thread = threading.Thread(target=self._run, args=(serve, on_exit), name=name, daemon=True)
        self._thread.start()

    def _run(self, serve: Callable, on_exit: Callable) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="raytrain-") as unused_storage:
                arguments = {
                    "train_loop_per_worker": serve,
                    "torch_config": _SlotBackendConfig(),
                    "scaling_config": self._scaling,
                    "run_config": RunConfig(self.name, unused_storage, failure_config=_NO_RETRIES),
                }
                if self._lean_trainer:
                    trainer = self._lean_trainer(**arguments)
                    trainer.start_actor = self._start_actor
                    trainer.fit()
                else:
                    ray.get(self._start_actor(_StockTrainer).fit.remote(arguments))
        except Exception as error:
            self._error = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        try:
            with suppress(ray.exceptions.RayError):
                for identity in self._placement_groups():
                    ray.util.remove_placement_group(PlacementGroup(identity))
        finally:
            self._actor = None
            on_exit(self)

    def _start_actor(self, actor_class: type, **arguments: Any) -> Any:
        self._actor = actor = on_this_node(actor_class).remote(**arguments)
        if self._is_killed:
            ray.kill(actor)
        return actor

    def _placement_groups(self) -> dict[Any, bool]:
        """A stock trainer removes its own."""
        return ray_compat.placement_groups_of(actor) if self._lean_trainer and (actor := self._actor) else {}

    def kill(self) -> None:
        self._is_killed = True
        if actor := self._actor:
            ray.kill(actor)

    def cancel(self) -> None:
        """End a group that has not started. A stock trainer that is killed then would keep its nodes."""
        if self._lean_trainer:
            self.kill()

    def join(self, timeout_seconds: float) -> None:
        self._thread.join(timeout_seconds)

    def is_placed(self) -> bool:
        return any(self._placement_groups().values())

    def has_given_up_waiting(self) -> bool:
        return not self._lean_trainer and time.monotonic() - self._started > _STOCK_WAIT_SECONDS

    def failed_workers(self) -> set[str]:
        ranks = getattr(self._error, "worker_failures", {})
        return {self.workers[rank * len(self.workers) // self._scaling.num_workers] for rank in ranks}

    def cause_of_exit(self) -> str:
        failures = list(getattr(self._error, "worker_failures", {}).values())
        cause = ray_compat.root_cause(failures[0]) if failures else self._error
        if isinstance(cause, ray.exceptions.OutOfMemoryError):
            return "its node ran out of memory"
        if isinstance(cause, ray.exceptions.RayActorError):
            return NODE_GONE if "node has died" in str(cause) else "the process died"
        return last_line(cause)
