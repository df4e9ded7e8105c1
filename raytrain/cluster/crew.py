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
from ray.train.v2._internal.execution.controller import TrainController
from ray.util.placement_group import PlacementGroup

from raytrain.cluster.connecting import on_this_node
from raytrain.cluster.train_parts import PlacementOnlyPolicy, SlotBackendConfig
from raytrain.cluster.worker import Posting, serve

_CONTROLLER_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # A lost node is handled like any other lost worker.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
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
        environment = {"env_vars": _CONTROLLER_SETTINGS | get_env_vars_to_propagate()}
        controller = on_this_node(TrainController, runtime_env=environment).remote(**arguments)
        self.on_controller(controller)
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())


class Crew:
    def __init__(
        self, name: str, slots: list[str], posting: Posting, on_end: Callable[["Crew"], None]
    ) -> None:
        self.name, self.slots = name, slots
        self.error: Exception | None = None
        self._posting, self._on_end = posting, on_end
        self._controller: Any = None
        self._is_killed = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        posting, slots, scaling = self._posting, self.slots, self._posting.scaling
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
                    run_config=RunConfig(
                        self.name, unused_storage, failure_config=FailureConfig(max_preemption_failures=0)
                    ),
                )
                trainer.on_controller = self._adopt
                trainer.fit()
        except Exception as error:
            self.error = error
        self._remove_reservations()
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
            for rank in getattr(self.error, "worker_failures", {})
        }

    def _remove_reservations(self) -> None:
        """A placement group outlives the controller that made it."""
        if self._controller is None:
            return
        with suppress(ray.exceptions.RayError):
            for row in ray._private.state.state._connect_and_get_accessor().get_placement_group_table():
                group = PlacementGroupTableData.FromString(row)
                if (
                    group.creator_actor_id == self._controller._actor_id.binary()
                    and group.state != group.REMOVED
                ):
                    ray.util.remove_placement_group(
                        PlacementGroup(ray.PlacementGroupID(group.placement_group_id))
                    )
