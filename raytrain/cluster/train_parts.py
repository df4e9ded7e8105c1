"""The parts of a trainer that run in Ray Train's controller, which then needs no torch."""

import os
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import state, worker_group


class _SlotBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class SlotBackendConfig(BackendConfig):
    """Makes no process group over all of a trainer's workers: each slot makes its own."""

    backend: str = "one per slot"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SlotBackend


class SlotTrainController(TrainController):
    def __init__(self, settings: dict[str, str], **arguments: Any) -> None:
        # As a runtime environment, these would keep Ray from using a process that it has started already.
        os.environ.update(settings)
        # Our workers never meet in `ray.train.report`, so the process for that is left out.
        no_barrier = SimpleNamespace(remote=lambda **options: "no barrier")
        worker_group.SynchronizationActor = SimpleNamespace(options=lambda **options: no_barrier)
        state._shutdown_sync_actor = lambda actor: None
        super().__init__(**arguments)


class PlacementOnlyPolicy(FixedScalingPolicy):
    """The waiting placement group is all the demand that an autoscaler needs.

    Train's own policy also files a request with a detached actor, which holds nodes after a trainer has died.
    """

    def after_controller_start(self, train_run_context: Any) -> None:
        return

    def _maybe_send_resource_request(self) -> None:
        return
