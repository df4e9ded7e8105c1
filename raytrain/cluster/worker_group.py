"""One long-lived `TorchTrainer`, whose workers serve one or more slots each."""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig

from raytrain.cluster import ray_compat
from raytrain.cluster.connecting import on_this_node
from raytrain.errors import last_line

NODE_GONE = "its node is gone"
# A trainer cannot be told to stop waiting for nodes. It gives up after this long, and is replaced.
_WAIT_SECONDS = 120
# The pool replaces a group itself. Each release of Ray has other kinds of failure to count.
_FAILURE_LIMITS = {"max_failures", "controller_failure_limit", "max_preemption_failures"}
_NO_RETRIES = FailureConfig(**{f.name: 0 for f in fields(FailureConfig) if f.name in _FAILURE_LIMITS})


class _SlotBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class _SlotBackendConfig(BackendConfig):
    """Makes no process group over all of a trainer's workers: each trial makes its own."""

    backend: str = "one per slot"
    backend_cls = _SlotBackend


class _Fitter:
    """An actor that calls `fit`. Killing it ends Train's controller, and with that the workers."""

    def fit(self, arguments: dict[str, Any]) -> None:
        from ray.train.torch import TorchTrainer

        os.environ.update(ray_compat.train_env(_WAIT_SECONDS))
        TorchTrainer(**arguments).fit()


class WorkerGroup:
    """A trainer takes seconds to start, and memory on the driver's node, so a group serves many trials.

    Each worker runs `serve` until that returns. Then `on_exit` gets the group, on another thread.
    """

    def __init__(
        self, name: str, workers: list[str], serve: Callable, scaling: ScalingConfig, on_exit: Callable
    ) -> None:
        self.name, self.workers, self._scaling = name, workers, scaling
        self._started = time.monotonic()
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
                self._actor = actor = on_this_node(_Fitter).remote()
                if self._is_killed:
                    ray.kill(actor)
                ray.get(actor.fit.remote(arguments))
        except Exception as error:
            self._error = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        finally:
            self._actor = None
            on_exit(self)

    def kill(self) -> None:
        """For the end of a command, since a trainer that is killed as it waits keeps its nodes a while."""
        self._is_killed = True
        if actor := self._actor:
            ray.kill(actor)

    def join(self, timeout_seconds: float) -> None:
        self._thread.join(timeout_seconds)

    def has_given_up_waiting(self) -> bool:
        return time.monotonic() - self._started > _WAIT_SECONDS

    def failed_workers(self) -> set[str]:
        ranks = getattr(self._error, "worker_failures", {})
        return {self.workers[rank * len(self.workers) // self._scaling.num_workers] for rank in ranks}

    def cause_of_exit(self) -> str:
        failures = list(getattr(self._error, "worker_failures", {}).values())
        cause = ray_compat.root_cause(failures[0]) if failures else self._error
        if isinstance(cause, ray.exceptions.OutOfMemoryError):
            return "its node ran out of memory"
        if isinstance(cause, ray.exceptions.RayActorError):
            return NODE_GONE if "node has died" in str(cause) else "its worker died"
        return last_line(cause)
