"""What a parent is told of a script that it should fork."""

import json
import os
import socket
import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    python: str
    flags: list[str]
    # One of these two is empty.
    file: str
    module: str
    arguments: list[str]
    # The command, from its Python on.
    words: list[str]
    variables: dict[str, str]
    # These variables differ for each trial, so a parent does without them.
    own: list[str]
    folder: str
    origin: str
    base: str
    grace_seconds: float
    # The parent ends once all of its owners have.
    owner: int

    @staticmethod
    def read(descriptor: int) -> "Launch":
        with os.fdopen(descriptor, "rb") as file:
            return Launch(**json.load(file))

    def common_variables(self) -> dict[str, str]:
        return {name: self.in_origin(value) for name, value in self.variables.items() if name not in self.own}

    def in_origin(self, text: str) -> str:
        return text.replace(self.folder, self.origin)

    def path(self) -> str:
        """The script's `__file__`, which Python does not normalize."""
        return os.path.join(self.folder, self.file)  # noqa: PTH118

    def first_entry(self) -> str:
        """What Python puts first on `sys.path`."""
        return os.path.dirname(os.path.realpath(self.path())) if self.file else self.folder  # noqa: PTH120

    def python_path(self) -> list[str]:
        entries = self.variables["PYTHONPATH"].split(os.pathsep)
        return [os.path.normpath(os.path.join(self.folder, entry)) for entry in entries]  # noqa: PTH118


def is_same_user(connection: socket.socket) -> bool:
    """Any user of the machine can reach an abstract socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)[1] == os.geteuid()
