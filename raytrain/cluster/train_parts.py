"""The parts of a trainer that run in Ray Train's controller, which then needs no torch."""

from dataclasses import dataclass
from typing import Any

from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy


class _SlotBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class SlotBackendConfig(BackendConfig):
    """Makes no process group over all of a trainer's workers: each slot makes its own."""

    backend: str = "one per slot"

    @property
    def backend_cls(self) -> type[Backend]:
        return _SlotBackend


class PlacementOnlyPolicy(FixedScalingPolicy):
    """The waiting placement group is all the demand that an autoscaler needs.

    Train's own policy also files a request with a detached actor, which holds nodes after a trainer has died.
    """

    def after_controller_start(self, train_run_context: Any) -> None:
        return

    def _maybe_send_resource_request(self) -> None:
        return
