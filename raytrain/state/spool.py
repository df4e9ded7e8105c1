"""Where a sweep's files wait, on the driver's disk, while its folder cannot be written."""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain.state.files import FROZEN, OUR_NAME
from raytrain.state.storage import Content, Folder, Pieces, retried

# A write that fails can take seconds, which not every file should cost.
_PAUSE_SECONDS = 10.0


class Spool:
    """A sweep's folder together with what waits in `waiting`. Several processes may hold a copy."""

    def __init__(self, folder: Folder, waiting: Folder) -> None:
        self.folder, self._waiting = folder, waiting
        self._failed_at = -math.inf

    def has(self, name: str) -> bool:
        """False also where the folder does not answer."""
        if self._waiting.has(name):
            return True
        with suppress(OSError):
            return self._may_try() and self.folder.has_once(name)
        self._failed_at = time.monotonic()
        return False

    def write(self, name: str, content: Content) -> None:
        """`content` may be read more than once."""
        retried(lambda: self._write_once(name, content), f"cannot write to {self.folder} or {self._waiting}")

    def _write_once(self, name: str, content: Content) -> None:
        # Pieces that break off would take with them the same file that another worker has written.
        may_break_shared = name.startswith(f"{FROZEN}/") and not isinstance(content, bytes)
        if self._may_try() and not may_break_shared:
            with suppress(OSError):
                return self.folder.write(name, content)
            self._failed_at = time.monotonic()
        return self._waiting.write(name, content)

    def _may_try(self) -> bool:
        return time.monotonic() > self._failed_at + _PAUSE_SECONDS

    def read_piece(self, name: str, start: int) -> bytes:
        with suppress(FileNotFoundError):
            return self._waiting.read_piece(name, start)
        return self.folder.read_piece(name, start)

    def pieces(self, name: str) -> Pieces:
        return Pieces(self.read_piece, name)

    def waiting(self) -> set[str]:
        return set(filter(OUR_NAME.search, self._waiting.names(recursive=True)))

    def upload(self, name: str) -> None:
        """Copy a waiting file to the folder. It waits on until `release`."""
        self.folder.write(name, self._waiting.pieces(name))

    def release(self, name: str) -> None:
        self._waiting.delete(name)


@contextmanager
def open_spool(folder: Folder) -> Iterator[Spool]:
    with tempfile.TemporaryDirectory(prefix="raytrain-spool-", ignore_cleanup_errors=True) as waiting:
        yield Spool(folder, Folder(waiting))
