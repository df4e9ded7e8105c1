"""How many trials a cluster can hold, now or once it has scaled up."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.cluster.ray_compat import HEAD_RESOURCE
from raytrain.config.schema import ScalingConfig
from raytrain.errors import InputError
from raytrain.formatting import counted

Resources = dict[str, float]
Nodes = Sequence[Resources]

_ACCELERATOR = "accelerator_type:"
# A kind of node without a limit counts as this many nodes.
_MOST_NODES = 1000
# Ray takes this limit when a config leaves it out.
_DEFAULT_MAX_WORKERS = 2


@dataclass(frozen=True)
class Capacity:
    """What one slot needs, and how many workers the autoscaler can add to the head."""

    workers: int
    per_worker: Resources
    autoscaled_workers: int = 0

    def slots_on(self, nodes: Nodes) -> int:
        return self._workers_on(nodes) // self.workers

    def slots_at_most(self, present: Nodes) -> int:
        head = [node for node in present if HEAD_RESOURCE in node]
        grown = self._workers_on(head) + self.autoscaled_workers
        return max(self.slots_on(present), grown // self.workers)

    def _workers_on(self, nodes: Nodes) -> int:
        return sum(_workers_on(node, self.per_worker) for node in nodes)

    def __str__(self) -> str:
        each = " each" if self.workers > 1 else ""
        return f"{counted(self.workers, 'worker')} with {describe(self.per_worker)}{each}"


def worker_nodes_of(config: dict[str, Any]) -> tuple[list[Resources], int]:
    """Every worker node that an autoscaler's config allows, and how many at once. -1 means no limit."""
    limit, nodes = config.get("max_workers", _DEFAULT_MAX_WORKERS), []
    for name, kind in config.get("available_node_types", {}).items():
        count = kind.get("max_workers", 0 if name == config["head_node_type"] else limit)
        nodes += [kind.get("resources") or {}] * (count if 0 <= count < _MOST_NODES else _MOST_NODES)
    return nodes, len(nodes) if limit < 0 else limit


def needs_of(scaling: ScalingConfig, nodes: Nodes) -> Resources:
    gpus = scaling.gpus_per_worker
    if gpus is None:
        gpus = float(any(node.get("GPU") for node in nodes))
    need = {"CPU": scaling.cpus_per_worker, "GPU": gpus}
    if scaling.accelerator_type:
        need[_ACCELERATOR + scaling.accelerator_type] = 0.001
    return need


def fit(scaling: ScalingConfig, present: Nodes, possible: Nodes = (), max_nodes: int = 0) -> Capacity:
    """An autoscaler may run any `max_nodes` of the `possible` nodes. Refuses what can never be met."""
    need = needs_of(scaling, [*present, *possible])
    best_first = sorted((_workers_on(node, need) for node in possible), reverse=True)
    capacity = Capacity(scaling.workers, need, sum(best_first[:max_nodes]))
    if not capacity.slots_at_most(present):
        offer = f"has {_listed(present)}"
        if possible:
            offer += f", and can grow to {counted(min(max_nodes, len(possible)), 'worker node')} out of "
            offer += _listed(possible)
        raise InputError(f"a trial needs {capacity}, but the cluster {offer}")
    return capacity


def _listed(nodes: Nodes) -> str:
    kinds = Counter(describe(node) for node in nodes)
    return " and ".join(f"{counted(count, 'node')} with {kind}" for kind, count in kinds.items())


def _workers_on(node: Resources, need: Resources) -> int:
    # A share of a GPU cannot span two of them.
    def fitting(free: float, amount: float) -> int:
        return math.floor(free / amount + 1e-9)

    return min(
        int(node.get(name, 0)) * fitting(1, amount) + fitting(node.get(name, 0) % 1, amount)
        if name == "GPU" and amount < 1
        else fitting(node.get(name, 0), amount)
        for name, amount in need.items()
        if amount
    )


def describe(resources: Resources) -> str:
    parts = [f"{resources.get('CPU', 0):g} CPU", f"{resources.get('GPU', 0):g} GPU"]
    kinds = [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]
    # Ray lists the resources of a placement group under further names.
    return ", ".join(parts) + "".join(f" ({kind})" for kind in kinds if "_group_" not in kind)
