"""A crew is one long-lived `TorchTrainer` whose workers form one or more slots.

A trainer takes seconds to start, and memory on the driver's node, so a crew serves many trials.
"""

import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.core.generated.gcs_pb2 import PlacementGroupTableData
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.accelerators import AcceleratorSetupCallback
from ray.train.v2._internal.callbacks.state_manager import StateManagerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.util.placement_group import PlacementGroup

from raytrain.cluster.connecting import on_this_node
from raytrain.cluster.pool import last_line
from raytrain.cluster.train_parts import PlacementOnlyPolicy, SlotBackendConfig, SlotTrainController
from raytrain.cluster.worker import Posting, serve

_CONTROLLER_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # A lost node is handled like any other lost worker.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
    # It would put each printed line into the log twice.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    # The pool decides how long to wait. Train would withdraw its demand every minute and ask anew.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "1000000",
}


class _LeanTrainer(TorchTrainer):
    """Without the helper processes for datasets and reports, and with a controller that can be reached."""

    on_controller: Callable[[Any], None]

    def _create_default_callbacks(self) -> list[Any]:
        return [
            AcceleratorSetupCallback(self.backend_config, self.scaling_config),
            StateManagerCallback(datasets={}),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["scaling_policy"] = PlacementOnlyPolicy(self.scaling_config)
        settings = _CONTROLLER_SETTINGS | get_env_vars_to_propagate()
        controller = on_this_node(SlotTrainController).remote(settings, **arguments)
        self.on_controller(controller)
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())


class Crew:
    def __init__(
        self, name: str, slots: list[str], posting: Posting, on_end: Callable[["Crew"], None]
    ) -> None:
        self.name, self.slots = name, slots
        self._error: Exception | None = None
        self._posting, self._on_end = posting, on_end
        self._controller: Any = None
        self._is_killed = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        posting, slots, scaling = self._posting, self.slots, self._posting.scaling
        no_retries = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
        try:
            with tempfile.TemporaryDirectory(prefix="raytrain-") as unused_storage:
                trainer = _LeanTrainer(
                    lambda: serve(posting, slots),
                    torch_config=SlotBackendConfig(),
                    scaling_config=ScalingConfig(
                        num_workers=len(slots) * scaling.workers,
                        use_gpu=posting.gpus_per_worker > 0,
                        resources_per_worker={"CPU": scaling.cpus_per_worker, "GPU": posting.gpus_per_worker},
                        accelerator_type=scaling.accelerator_type,
                    ),
                    run_config=RunConfig(self.name, unused_storage, failure_config=no_retries),
                )
                trainer.on_controller = self._adopt
                trainer.fit()
        except Exception as error:
            self._error = error
        try:
            # A placement group outlives the controller that made it.
            with suppress(ray.exceptions.RayError):
                for group in self._reservations():
                    identity = ray.PlacementGroupID(group.placement_group_id)
                    ray.util.remove_placement_group(PlacementGroup(identity))
        finally:
            self._controller = None
            self._on_end(self)

    def _adopt(self, controller: Any) -> None:
        self._controller = controller
        if self._is_killed:
            ray.kill(controller)

    def kill(self) -> None:
        """End the trainer at once, also while it waits for nodes. Its workers die with it."""
        self._is_killed = True
        if controller := self._controller:
            ray.kill(controller)

    def join(self, timeout_seconds: float) -> None:
        self._thread.join(timeout_seconds)

    def failed_slots(self) -> set[str]:
        return {
            self.slots[rank // self._posting.scaling.workers]
            for rank in getattr(self._error, "worker_failures", {})
        }

    def cause_of_end(self) -> str:
        failures = list(getattr(self._error, "worker_failures", {}).values())
        cause = getattr(failures[0], "health_check_failure", failures[0]) if failures else self._error
        if isinstance(cause, ray.exceptions.OutOfMemoryError):
            return "its node ran out of memory"
        if isinstance(cause, ray.exceptions.RayActorError):
            return "its node is gone" if "node has died" in str(cause) else "the process died"
        return last_line(cause)

    def is_placed(self) -> bool:
        return any(group.state == group.CREATED for group in self._reservations())

    def _reservations(self) -> list[Any]:
        if (controller := self._controller) is None:
            return []
        rows = ray._private.state.state._connect_and_get_accessor().get_placement_group_table()
        return [
            group
            for group in map(PlacementGroupTableData.FromString, rows)
            if group.creator_actor_id == controller._actor_id.binary() and group.state != group.REMOVED
        ]
