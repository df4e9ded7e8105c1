"""What an autoscaling cluster can grow to. Ray has no call for this, so the head is asked for its config."""

import os
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

from raytrain.cluster.capacity import HEAD_RESOURCE, Resources

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# What a kind of node without a limit counts as.
_MOST_NODES = 1000
# What Ray takes when a config leaves it out.
_DEFAULT_MAX_WORKERS = 2


def growth() -> tuple[list[Resources], int]:
    """Every worker node that the autoscaler may start, and how many it may run at once."""
    # Some managed clusters report it.
    if reported := ray._private.state.state.get_cluster_config():
        nodes = [
            dict(group.resources)
            for group in reported.node_group_configs
            for _ in range(_MOST_NODES if group.max_count < 0 else group.max_count)
        ]
        return nodes, len(nodes)
    on_head = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(_read_config)
    return worker_nodes_of(ray.get(on_head.remote()))


def worker_nodes_of(config: dict[str, Any]) -> tuple[list[Resources], int]:
    limit = config.get("max_workers", _DEFAULT_MAX_WORKERS)
    nodes = [
        kind.get("resources") or {}
        for name, kind in config.get("available_node_types", {}).items()
        for _ in range(
            min(kind.get("max_workers", 0 if name == config["head_node_type"] else limit), _MOST_NODES)
        )
    ]
    return nodes, limit


def _read_config() -> dict[str, Any]:
    """Empty on a fixed cluster."""
    our_logs = f"--logs-dir={ray._private.worker._global_node.get_logs_dir_path()}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        for flag, _, file in (word.partition("=") for word in words if our_logs in words):
            if flag == "--autoscaling-config":
                return _needed(yaml.safe_load(Path(file).expanduser().read_text()))
    if (name := os.environ.get("RAY_CLUSTER_NAME")) and _POD_NAMESPACE.exists():
        return _needed(_read_from_kubernetes(name))
    return {}


def _needed(config: dict[str, Any]) -> dict[str, Any]:
    """The rest may hold a cloud's credentials."""
    return {
        key: config[key] for key in ("max_workers", "available_node_types", "head_node_type") if key in config
    }


def _read_from_kubernetes(name: str) -> dict[str, Any]:
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    try:
        cluster = KubernetesHttpApiClient(_POD_NAMESPACE.read_text().strip()).get(f"rayclusters/{name}")
    except OSError:
        # KubeRay lets the head read its own RayCluster only where that autoscales.
        return {}
    return config_of_ray_cluster(cluster)


def config_of_ray_cluster(cluster: dict[str, Any]) -> dict[str, Any]:
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    is_autoscaling = cluster["spec"].get("enableInTreeAutoscaling")
    return _derive_autoscaling_config_from_ray_cr(cluster) if is_autoscaling else {}
