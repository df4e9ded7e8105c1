"""How many trials a cluster can hold, now or once it has scaled up."""

import math
from collections import Counter
from dataclasses import dataclass

import ray

from raytrain.config.schema import ScalingConfig
from raytrain.errors import InputError
from raytrain.results.wording import counted

Resources = dict[str, float]

# What an autoscaler without a limit counts as.
_UNLIMITED_NODES = 1000
_ACCELERATOR = "accelerator_type:"


@dataclass(frozen=True)
class Capacity:
    gpus_per_worker: float
    slots: int
    can_grow: bool
    # One slot's needs, in words.
    need: str


def capacity_for(scaling: ScalingConfig) -> Capacity:
    present = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    config = ray._private.state.state.get_cluster_config()
    possible = [
        dict(group.resources)
        for group in (config.node_group_configs if config else [])
        for _ in range(_UNLIMITED_NODES if group.max_count < 0 else group.max_count)
    ]
    return fit(scaling, present, possible)


def fit(scaling: ScalingConfig, present: list[Resources], possible: list[Resources]) -> Capacity:
    """`possible` has the nodes of an autoscaling cluster at its largest. Refuses what can never be met."""
    gpus = scaling.gpus_per_worker
    if gpus is None:
        gpus = float(any(node.get("GPU") for node in present + possible))
    need = {"CPU": scaling.cpus_per_worker, "GPU": gpus}
    if scaling.accelerator_type:
        need[_ACCELERATOR + scaling.accelerator_type] = 0.001
    now, at_most = (
        sum(_workers_on(node, need) for node in nodes) // scaling.workers for nodes in (present, possible)
    )
    words = f"{counted(scaling.workers, 'worker')} with {describe(need)}{' each' * (scaling.workers > 1)}"
    if not (now or at_most):
        kinds = Counter(describe(node) for node in possible or present)
        available = " and ".join(f"{counted(count, 'node')} with {kind}" for kind, count in kinds.items())
        raise InputError(
            f"a trial needs {words}, but the cluster {'can grow to' if possible else 'has'} {available}"
        )
    return Capacity(gpus, max(now, at_most), at_most > now, words)


def _workers_on(node: Resources, need: Resources) -> int:
    # A share of a GPU cannot span two of them.
    return min(
        math.floor(node.get(name, 0)) * math.floor(1 / amount + 1e-9)
        if name == "GPU"
        else math.floor(node.get(name, 0) / amount + 1e-9)
        for name, amount in need.items()
        if amount
    )


def describe(resources: Resources) -> str:
    parts = [f"{resources.get('CPU', 0):g} CPU", f"{resources.get('GPU', 0):g} GPU"]
    kinds = [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]
    return ", ".join(parts) + "".join(f" ({kind})" for kind in kinds)
