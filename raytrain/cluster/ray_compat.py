"""Every use of the internals of Ray Core, Ray Train and the autoscaler, with what it buys.

Each looks its name up when it is needed, and falls back or fails loudly if that is gone.
"""

import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any
from unittest import mock

import psutil
import ray
import yaml

from raytrain.errors import RunError

# The releases on which the tests have run the lean trainer. Any other gets the stock one.
LEAN_RELEASES = ("2.61.",)
_TRAIN = "ray.train.v2._internal"
INTERNALS = {
    "cluster mode": "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "uv": "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "print": "ray._private.worker:print_to_stdstream",
    "reset title": "ray._private.worker:_changeproctitle",
    "set title": "ray._raylet:setproctitle",
    "free": "ray._private.state:available_resources_per_node",
    "cluster config": "ray._private.state:state.get_cluster_config",
    "node": "ray._private.worker:_global_node",
    "live processes": "ray._private.node:Node.live_processes",
    "kubernetes": "ray.autoscaler._private.kuberay.node_provider:KubernetesHttpApiClient",
    "kuberay": "ray.autoscaler._private.kuberay.autoscaling_config:_derive_autoscaling_config_from_ray_cr",
}
LEAN_INTERNALS = {
    "accelerators": f"{_TRAIN}.callbacks.accelerators:AcceleratorSetupCallback",
    "run list": f"{_TRAIN}.callbacks.state_manager:StateManagerCallback",
    "environment": f"{_TRAIN}.constants:get_env_vars_to_propagate",
    "controller": f"{_TRAIN}.execution.controller:TrainController",
    "policy": f"{_TRAIN}.execution.scaling_policy:FixedScalingPolicy",
    "barrier": f"{_TRAIN}.execution.worker_group.worker_group:SynchronizationActor",
    "barrier's end": f"{_TRAIN}.execution.worker_group.state:_shutdown_sync_actor",
    "gcs": "ray._private.state:state._connect_and_get_accessor",
    "placement group": "ray.core.generated.gcs_pb2:PlacementGroupTableData",
}
HEAD_RESOURCE = "node:__internal_head__"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

# Ray ignores a variable that it does not know, which costs only time.
PRIVATE_CLUSTER_ENV = {
    # On a laptop, Ray's bookkeeping takes its time from the trials. Our only tasks are calls to the broker.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}
TRAIN_ENV = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # A lost node is handled like any other lost worker.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
    # It would put each printed line into the log twice.
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "1",
}
START_TIMEOUT_VARIABLE = "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"


def _get(name: str) -> Any:
    return resolve_name((INTERNALS | LEAN_INTERNALS)[name])


def exists(*names: str) -> bool:
    try:
        return bool([_get(name) for name in names])
    except (ImportError, AttributeError):
        return False


def _replaced(name: str, value: Any) -> Any:
    """A context in which the internal has another value. It does nothing if the name is gone."""
    return (
        mock.patch((INTERNALS | LEAN_INTERNALS)[name].replace(":", "."), value)
        if exists(name)
        else nullcontext()
    )


def loopback_only() -> AbstractContextManager:
    """Keeps a private Ray off the network. Ray has read its variable for that on import."""
    if not exists("cluster mode"):
        raise RunError(
            f"cannot keep Ray {ray.__version__} on loopback: start it yourself, and pass --address"
        )
    return _replaced("cluster mode", False)


def without_uv_environments() -> AbstractContextManager:
    """Under `uv run`, Ray would build a new environment for every worker."""
    return _replaced("uv", False)


def worker_output_to(write: Callable[[str, list[str]], None]) -> AbstractContextManager:
    """Keeps the lines of workers and of Ray's services off the terminal. `write` gets their source too."""

    def divert(data: dict[str, Any], ignore_prefix: bool) -> None:
        write(f"{data.get('actor_name') or ''} {data.get('pid')}".strip(), data["lines"])

    return _replaced("print", divert)


def set_process_title(title: str) -> None:
    """The dashboard lists a worker under the first word of this. Without it, it shows Ray's own title."""
    if exists("set title", "reset title"):
        # Ray would put its own title back at the controller's next poll.
        _replaced("reset title", lambda title, next_title: nullcontext()).start()
        _get("set title")(title)


def free_resources() -> list[dict[str, float]]:
    """By node, which tells what can really be placed. The fallback sums over the nodes."""
    return list(_get("free")().values()) if exists("free") else [ray.available_resources()]


def started_pids() -> list[int]:
    """Tells Ray's processes from the caller's. Without it, Ray's agents outlive the command by a minute."""
    node = _get("node") if exists("node", "live processes") else None
    return [process.pid for _, process in node.live_processes()] if node else []


def job_has_py_modules() -> bool:
    """A submitted job's own list cannot be added to: `ray.init` would refuse."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return bool((job.get("runtime_env") or {}).get("py_modules"))


def autoscaler_config() -> dict[str, Any]:
    """Tells what a cluster can grow to, so a hopeless request is refused. The caller handles any error."""
    # Some managed clusters report it.
    if reported := _get("cluster config")():
        kinds = {
            number: {"resources": dict(group.resources), "max_workers": group.max_count}
            for number, group in enumerate(reported.node_group_configs)
        }
        return {"available_node_types": kinds, "max_workers": -1, "head_node_type": None}
    return ray.get(ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(_config_on_head).remote())


def _config_on_head() -> dict[str, Any]:
    """Empty on a fixed cluster."""
    config, our_logs = {}, f"--logs-dir={_get('node').get_logs_dir_path()}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        for flag, _, file in (word.partition("=") for word in words if our_logs in words):
            if flag == "--autoscaling-config":
                config = yaml.safe_load(Path(file).expanduser().read_bytes())
    if not config and (name := os.environ.get("RAY_CLUSTER_NAME")) and _POD_NAMESPACE.exists():
        # KubeRay lets the head read its own RayCluster only where that autoscales.
        with suppress(OSError):
            client = _get("kubernetes")(_POD_NAMESPACE.read_text().strip())
            config = config_of_ray_cluster(client.get(f"rayclusters/{name}"))
    # The rest may hold a cloud's credentials.
    return {
        key: config[key] for key in ("max_workers", "available_node_types", "head_node_type") if key in config
    }


def config_of_ray_cluster(cluster: dict[str, Any]) -> dict[str, Any]:
    return _get("kuberay")(cluster) if cluster["spec"].get("enableInTreeAutoscaling") else {}


def root_cause(worker_failure: Exception) -> Exception:
    """Tells a dead process from a lost node or a lack of memory. The fallback is Train's own wording."""
    return getattr(worker_failure, "health_check_failure", worker_failure)


def has_lean_trainer() -> bool:
    return ray.__version__.startswith(LEAN_RELEASES) and exists(*LEAN_INTERNALS)


def lean_trainer(start_controller: Callable[..., Any]) -> Any:
    """A `TorchTrainer` class without five helper processes, which can be ended while it waits for nodes.

    `start_controller(actor_class, **arguments)` gives the handle of Train's controller.
    """
    from ray.train.torch import TorchTrainer

    # The pool decides how long to wait. Train would withdraw its demand every minute and ask anew.
    settings = TRAIN_ENV | {START_TIMEOUT_VARIABLE: "1000000"} | _get("environment")()

    class Controller(_get("controller")):  # type: ignore[misc]
        def __init__(self, **arguments: Any) -> None:
            # As a runtime environment, these would keep Ray from using a process that it has started already.
            os.environ.update(settings)
            # Our workers never meet in `ray.train.report`, so the process for that is left out.
            no_barrier = SimpleNamespace(remote=lambda **options: "no barrier")
            _replaced("barrier", SimpleNamespace(options=lambda **options: no_barrier)).start()
            _replaced("barrier's end", lambda actor: None).start()
            super().__init__(**arguments)

    class Policy(_get("policy")):  # type: ignore[misc]
        # The placement group is demand enough. Train's further request holds nodes after a trainer has died.
        after_controller_start = _maybe_send_resource_request = lambda self, *arguments: None

    class LeanTrainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            return [
                _get("accelerators")(self.backend_config, self.scaling_config),
                _get("run list")(datasets={}),
            ]

        def _initialize_and_run_controller(self, **arguments: Any) -> Any:
            controller = start_controller(
                Controller, **arguments | {"scaling_policy": Policy(self.scaling_config)}
            )
            ray.get(controller.run.remote())
            return ray.get(controller.get_result.remote())

    return LeanTrainer


def placement_groups_of(controller: Any) -> dict[Any, bool]:
    """A lean trainer's, which outlive it, and whether each is placed. Ray's table omits the creator."""
    rows = map(_get("placement group").FromString, _get("gcs")().get_placement_group_table())
    return {
        ray.PlacementGroupID(row.placement_group_id): row.state == row.CREATED
        for row in rows
        if row.creator_actor_id == controller._actor_id.binary() and row.state != row.REMOVED
    }
