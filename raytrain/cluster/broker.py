"""The one actor between the driver and its workers. It lives on the driver's node, and loads no torch."""

import asyncio
from collections import defaultdict
from pathlib import Path
from typing import Any

from raytrain.config.paths import Manifest, manifest_of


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
