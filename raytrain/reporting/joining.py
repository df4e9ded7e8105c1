"""Joins safetensors files as they are read, so that none has to fit into memory."""

import heapq
import json
import math
from collections.abc import Iterable, Iterator


class _Reader:
    """A safetensors file, read from front to back."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._rest = iter(pieces), memoryview(b"")
        length = int.from_bytes(b"".join(self.take(8)), "little")
        try:
            self.header = json.loads(b"".join(self.take(min(length, 2**27))))
        except ValueError:
            self.finish()
            raise
        self.metadata = self.header.pop("__metadata__", {})

    def take(self, count: int) -> Iterator[bytes]:
        while count:
            self._rest = self._rest or memoryview(next(self._pieces))
            piece, self._rest = self._rest[:count], self._rest[count:]
            count -= len(piece)
            yield bytes(piece)

    def finish(self) -> None:
        """Read to the end, since the file's checksum is verified there."""
        for _ in self._pieces:
            continue

    def entries(self) -> Iterator[tuple[float, str, int, "_Reader"]]:
        """Yield each tensor's bytes per element, name and size, in the order of the file's data."""
        for name, entry in sorted(self.header.items(), key=lambda item: item[1]["data_offsets"]):
            size = entry["data_offsets"][1] - entry["data_offsets"][0]
            yield size / math.prod(entry["shape"]) if size else math.inf, name, size, self


def joined(files: list[Iterator[bytes]]) -> Iterator[bytes]:
    """Yield one safetensors file with the tensors of several. If names clash, the later file wins."""
    sources = [_Reader(pieces) for pieces in files]
    owners = {name: source for source in sources for name in source.header}
    # Tensors with wide elements come first, as in each source, so that all are aligned.
    order = list(heapq.merge(*(source.entries() for source in sources), key=lambda entry: -entry[0]))
    header, offset = {"__metadata__": sources[-1].metadata}, 0
    for _, name, size, source in order:
        if owners[name] is source:
            header[name] = source.header[name] | {"data_offsets": [offset, offset + size]}
            offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, name, size, source in order:
        yield from (piece for piece in source.take(size) if owners[name] is source)
    for source in sources:
        source.finish()
