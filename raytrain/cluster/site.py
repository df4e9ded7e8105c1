"""The driver's dealings with Ray while a pool runs: its crews, its mail, and the room that there is."""

import queue
import threading
from typing import Any

import ray

from raytrain.cluster.capacity import Resources
from raytrain.cluster.crew import Crew
from raytrain.cluster.parcels import Parcel, pack, unpack
from raytrain.cluster.pool import Breakdown, Lost
from raytrain.cluster.worker import Posting
from raytrain.training.orders import Examination, Order

_CLOSING_SECONDS = 5.0


class Site:
    """`events` gets each slot's answer with the slot's name, each crew that has ended, or a fatal error."""

    def __init__(self, posting: Posting) -> None:
        self._posting = posting
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        """Fetches outcomes, which may be large, without holding up the other slots' orders."""
        try:
            while True:
                answers = ray.get(self._posting.mailbox.collect.remote())
                # A parcel that is kept would keep its checkpoint in the object store.
                while answers:
                    self.events.put(self._opened(*answers.pop(0)))
        except Exception as error:
            self.events.put(error)

    @staticmethod
    def _opened(slot: str, parcel: Parcel) -> tuple[str, Any]:
        try:
            return slot, unpack(parcel)
        except ray.exceptions.ObjectLostError:
            return slot, Breakdown(Lost("its answer was lost on the way", is_to_blame=True))

    def hire(self, name: str, size: int) -> Crew:
        return Crew(name, [f"{name}/{number}" for number in range(size)], self._posting, self.events.put)

    def post(self, slot: str, order: Order | Examination | None) -> None:
        self._posting.mailbox.post.remote(slot, range(self._posting.scaling.workers), pack(order))

    def nodes(self) -> list[Resources]:
        return present_nodes()

    def free(self) -> list[Resources]:
        return list(ray._private.state.available_resources_per_node().values())

    def close(self) -> None:
        ray.kill(self._posting.mailbox)
        self._listener.join(_CLOSING_SECONDS)


def present_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]
