"""How many trials a cluster can hold, now or once it has scaled up."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.config.schema import ScalingConfig
from raytrain.errors import InputError
from raytrain.results.wording import counted

Resources = dict[str, float]

_ACCELERATOR = "accelerator_type:"
HEAD_RESOURCE = "node:__internal_head__"


@dataclass(frozen=True)
class Capacity:
    """What one slot needs, and how many workers the autoscaler can add to the head."""

    workers: int
    per_worker: Resources
    autoscaled_workers: int = 0

    def slots_on(self, nodes: Sequence[Resources]) -> int:
        return self._workers_on(nodes) // self.workers

    def slots_at_most(self, present: Sequence[Resources]) -> int:
        grown = (
            self._workers_on([node for node in present if HEAD_RESOURCE in node]) + self.autoscaled_workers
        )
        return max(self.slots_on(present), grown // self.workers)

    def _workers_on(self, nodes: Sequence[Resources]) -> int:
        return sum(_workers_on(node, self.per_worker) for node in nodes)

    def __str__(self) -> str:
        each = " each" * (self.workers > 1)
        return f"{counted(self.workers, 'worker')} with {describe(self.per_worker)}{each}"


def fit(
    scaling: ScalingConfig,
    present: Sequence[Resources],
    possible: Sequence[Resources] = (),
    max_nodes: int = 0,
) -> Capacity:
    """An autoscaler may run any `max_nodes` of the `possible` nodes. Refuses what can never be met."""
    gpus = scaling.gpus_per_worker
    if gpus is None:
        gpus = float(any(node.get("GPU") for node in [*present, *possible]))
    need = {"CPU": scaling.cpus_per_worker, "GPU": gpus}
    if scaling.accelerator_type:
        need[_ACCELERATOR + scaling.accelerator_type] = 0.001
    best_first = sorted((_workers_on(node, need) for node in possible), reverse=True)
    capacity = Capacity(scaling.workers, need, sum(best_first[:max_nodes]))
    if not capacity.slots_at_most(present):
        offer = f"has {_listed(present)}"
        if possible:
            offer += f", and can grow to {counted(min(max_nodes, len(possible)), 'worker node')} out of "
            offer += _listed(possible)
        raise InputError(f"a trial needs {capacity}, but the cluster {offer}")
    return capacity


def _listed(nodes: Sequence[Resources]) -> str:
    kinds = Counter(describe(node) for node in nodes)
    return " and ".join(f"{counted(count, 'node')} with {kind}" for kind, count in kinds.items())


def _workers_on(node: Resources, need: Resources) -> int:
    # A share of a GPU cannot span two of them.
    def fitting(free: float, amount: float) -> int:
        return math.floor(free / amount + 1e-9)

    return min(
        int(node.get(name, 0)) * fitting(1, amount) + fitting(node.get(name, 0) % 1, amount)
        if name == "GPU"
        else fitting(node.get(name, 0), amount)
        for name, amount in need.items()
        if amount
    )


def describe(resources: Resources) -> str:
    parts = [f"{resources.get('CPU', 0):g} CPU", f"{resources.get('GPU', 0):g} GPU"]
    kinds = [name.removeprefix(_ACCELERATOR) for name in resources if name.startswith(_ACCELERATOR)]
    # What a placement group holds is listed under further names.
    return ", ".join(parts) + "".join(f" ({kind})" for kind in kinds if "_group_" not in kind)
