"""Slots that carry out orders. A slot is the workers of one trial, and outlives the trial."""

from dataclasses import dataclass
from typing import Protocol

from raytrain.config.schema import ScalingConfig
from raytrain.errors import require
from raytrain.training.data import DataKeeper
from raytrain.training.orders import Examination, Order, Outcome
from raytrain.training.ranks import Ranks, available_device
from raytrain.training.runner import Runner


@dataclass(frozen=True)
class Lost:
    """The slot is gone, and its order with it."""

    reason: str
    # False where it only went down with another slot.
    is_to_blame: bool


@dataclass(frozen=True)
class Breakdown:
    """The answer of a worker that cannot go on, and takes its trainer down with it."""

    answer: Outcome | Lost


def last_line(error: BaseException | None) -> str:
    return str(error).strip().rpartition("\n")[2][:300] or type(error).__name__


class Pool(Protocol):
    def want(self, slots: int) -> None:
        """Start or release slots, so that there are as many as can be used."""

    def slots(self) -> list[str]:
        """The slots that are ready for an order."""

    def send(self, slot: str, order: Order | Examination) -> None: ...

    def receive(self, timeout_seconds: float) -> list[tuple[str, Outcome | Lost]]:
        """The answers that have come. Each order gets exactly one."""


class LocalPool:
    """Slots in this process, without Ray. They take turns."""

    def __init__(self, scaling: ScalingConfig, data: DataKeeper, count: int = 1) -> None:
        ranks = Ranks(device=available_device(scaling))
        require(
            ranks.device.type == "cuda" or not scaling.gpus_per_worker,
            f"scaling.gpus_per_worker is {scaling.gpus_per_worker}, but this machine has no GPU",
        )
        self._runners = {f"local-{number}": Runner(ranks, data) for number in range(count)}
        self._orders: dict[str, Order | Examination] = {}

    def want(self, slots: int) -> None:
        return

    def slots(self) -> list[str]:
        return [slot for slot in self._runners if slot not in self._orders]

    def send(self, slot: str, order: Order | Examination) -> None:
        self._orders[slot] = order

    def receive(self, timeout_seconds: float) -> list[tuple[str, Outcome | Lost]]:
        return [(slot, self._runners[slot].run(self._orders.pop(slot))) for slot in list(self._orders)[:1]]
