"""Pickled messages between two processes, each with any open descriptors that go with it."""

import pickle
import select
import socket
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

_MOST_DESCRIPTORS = 4


class Channel:
    """One thread may send while another receives. Once the other side is gone, both raise `EOFError`."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        # The pickler hands over a checkpoint's bytes as they are, so the list holds no copy of them.
        chunks: list[bytes] = []
        pickle.dump(message, SimpleNamespace(write=chunks.append), pickle.HIGHEST_PROTOCOL)
        try:
            socket.send_fds(self._socket, [b"m"], descriptors)
            for chunk in chunks:
                self._socket.sendall(chunk)
        except OSError as error:
            raise EOFError from error

    def receive(self) -> tuple[Any, list[int]]:
        try:
            mark, descriptors, _, _ = socket.recv_fds(self._socket, 1, _MOST_DESCRIPTORS)
            if not mark:
                raise EOFError
            return pickle.load(self), descriptors
        except OSError as error:
            raise EOFError from error

    def has_news(self) -> bool:
        """Whether a message has begun, or the other side is gone."""
        return bool(self._poll.poll(0))

    def readinto(self, buffer: Any) -> int:
        """With `read` and `readline`, this is the file that `pickle` reads."""
        rest = memoryview(buffer)
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return len(buffer)

    def read(self, count: int) -> bytes:
        self.readinto(buffer := bytearray(count))
        return bytes(buffer)

    def readline(self) -> bytes:
        raise EOFError

    def hang_up(self) -> None:
        """The other side receives nothing more, and can still send."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def is_closed_within(self, seconds: float) -> bool:
        """Whether the other side has closed it, as it does when it exits."""
        closing = select.poll()
        closing.register(self._socket, select.POLLHUP)
        return bool(closing.poll(1000 * seconds))

    def close(self) -> None:
        self._socket.close()
