"""The one actor between the driver and its workers. It lives on the driver's node, and loads no torch."""

import asyncio
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import ray

from raytrain.config.paths import Manifest, manifest_of

# A reference in a list is passed on as it is, where Ray would otherwise fetch its value.
SerializedMessage = bytes | list[ray.ObjectRef]
_INLINE_BYTES = 64 * 2**10


def serialize(message: Any) -> SerializedMessage:
    """The broker never opens a message. A large one lives in the object store, as long as its sender."""
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return content if len(content) <= _INLINE_BYTES else [ray.put(content)]


def deserialize(message: SerializedMessage) -> Any:
    return pickle.loads(message if isinstance(message, bytes) else ray.get(message[0]))


class MessageBroker:
    """Queues requests by worker and results for the driver, and serves the driver's files."""

    def __init__(self) -> None:
        self._requests: defaultdict[tuple[str, int], asyncio.Queue] = defaultdict(asyncio.Queue)
        self._answers: asyncio.Queue = asyncio.Queue()
        self._manifests: dict[str, Manifest] = {}

    async def post(self, slot: str, ranks: range, message: Any) -> None:
        for rank in ranks:
            self._requests[slot, rank].put_nowait(message)

    async def take(self, slot: str, rank: int) -> Any:
        return await self._requests[slot, rank].get()

    async def answer(self, slot: str, message: Any) -> None:
        self._answers.put_nowait((slot, message))

    async def exchange(self, slot: str, message: Any) -> Any:
        """A slot's first rank answers, and waits for its next request, in one call."""
        await self.answer(slot, message)
        return await self.take(slot, 0)

    async def collect(self) -> list[tuple[str, Any]]:
        answers = [await self._answers.get()]
        while not self._answers.empty():
            answers.append(self._answers.get_nowait())
        return answers

    async def manifest(self, path: str) -> Manifest:
        if path not in self._manifests:
            self._manifests[path] = await asyncio.to_thread(manifest_of, Path(path))
        return self._manifests[path]

    async def read(self, path: str, offset: int, length: int) -> bytes:
        def read_piece() -> bytes:
            with Path(path).open("rb") as file:
                file.seek(offset)
                return file.read(length)

        return await asyncio.to_thread(read_piece)
