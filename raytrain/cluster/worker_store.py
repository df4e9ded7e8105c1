"""How a worker reaches the sweep's files: directly where it can, and otherwise through the broker."""

import pickle
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray

from raytrain.state.storage import PIECE_BYTES, Folder, Pieces

_PROBE_FILE = ".probe"
_PROBE_SECONDS = 30.0


@dataclass(frozen=True)
class FolderProbe:
    """Tells the sweep's folder from another one at the same path on a worker's node."""

    # Pickled, since a worker may lack the library for this filesystem.
    folder: bytes
    token: bytes

    def open(self) -> Folder | None:
        with suppress(Exception):
            folder = pickle.loads(self.folder)
            return folder if folder.read_once(_PROBE_FILE) == self.token else None
        return None


@contextmanager
def folder_probe(folder: Folder) -> Iterator[FolderProbe]:
    token = uuid.uuid4().hex.encode()
    # Without the file, everything goes through the broker.
    with suppress(OSError):
        folder.write(_PROBE_FILE, token)
    try:
        yield FolderProbe(pickle.dumps(folder), token)
    finally:
        with suppress(OSError):
            if not folder.refusal:
                folder.delete(_PROBE_FILE)


class WorkerStore:
    """A `FileStore`. It probes on a thread of its own, as storage that is out of reach fails slowly."""

    def __init__(self, broker: Any, probe: FolderProbe) -> None:
        self._broker, self._probe, self._thread = broker, probe, ThreadPoolExecutor(1, "probe")
        self._folder: Folder | None = None
        self._next_probe = 0.0
        self._direct()

    def _direct(self) -> Folder | None:
        if not self._folder and time.monotonic() > self._next_probe:
            self._next_probe = float("inf")
            self._thread.submit(self._look)
        return self._folder

    def _look(self) -> None:
        if not (folder := self._probe.open()):
            self._turn_to_broker("this worker cannot read it")
        self._folder = folder

    def _turn_to_broker(self, reason: object) -> None:
        print(f"raytrain: files go to the output folder through the driver's node for now: {reason}")
        self._folder, self._next_probe = None, time.monotonic() + _PROBE_SECONDS

    def has(self, name: str) -> bool:
        if folder := self._direct():
            try:
                return folder.has_once(name)
            except OSError as error:
                self._turn_to_broker(error)
        return self._call("has_file", name)

    def pieces(self, name: str) -> Iterable[bytes]:
        if folder := self._direct():
            # The file may still be waiting on the driver's node. The broker also tries again.
            with suppress(OSError):
                return [folder.read_once(name)]
        return Pieces(lambda name, start: self._call("read_piece", name, start), name)

    def write(self, name: str, content: bytes) -> None:
        if folder := self._direct():
            try:
                return folder.write(name, content)
            except OSError as error:
                self._turn_to_broker(error)
        # The pieces stay on this node until the broker asks for them.
        pieces = [ray.put(content[at : at + PIECE_BYTES]) for at in range(0, len(content), PIECE_BYTES)]
        return self._call("write_file", name, pieces)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(self._broker, method).remote(*arguments))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
