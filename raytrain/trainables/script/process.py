"""A command under its supervisor: starting it, reading what it prints, and ending it."""

import ast
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from raytrain.trainables.script.environment import Place, with_startup

_SUPERVISOR = [
    sys.executable,
    "-I",
    "-S",
    str(Path(__file__).with_name("supervisor.py")),
    str(Path(psutil.__file__).parents[1]),
]
_CHUNK_BYTES = 2**16
_CLOSING_SECONDS = 10.0


@dataclass(frozen=True)
class Exit:
    # Negative for a signal.
    code: int = 0
    # Why the command could not be run.
    error: str | None = None
    memory_bytes: int = 0
    # The whole job has got SIGTERM or SIGINT before the command ended, so its code says nothing.
    is_interrupted: bool = False


class Process:
    """`on_output` gets the number of the stream and what has come, and `b""` at the end of each stream."""

    def __init__(
        self,
        command: list[str],
        place: Place,
        environment: Mapping[str, str],
        grace_seconds: float,
        on_output: Callable[[int, bytes], None],
        is_warm: bool = True,
    ) -> None:
        command, folder, scratch = with_startup(command), place.folder, place.scratch
        reading, writing = os.pipe()
        self._status = os.fdopen(reading, "rb", buffering=0)
        # The host takes a trial for ended once nothing holds its log, so the supervisor does.
        log = os.dup(sys.stdout.fileno())
        try:
            self._launcher = launcher = subprocess.Popen(
                [*_SUPERVISOR, str(writing), scratch, str(grace_seconds), *command],
                bufsize=0,
                stdin=subprocess.PIPE,
                # Apart, since a progress bar on one would otherwise cut into the lines of the other.
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env=environment,
                pass_fds=[writing, log],
                start_new_session=True,
            )
        finally:
            os.close(writing)
            os.close(log)
        assert launcher.stdin and launcher.stdout and launcher.stderr
        self._orders, self._streams = launcher.stdin, (launcher.stdout, launcher.stderr)
        self._on_output, self._scratch = on_output, scratch
        self._pipes = select.poll()
        for file in (*self._streams, self._status):
            self._pipes.register(file, select.POLLIN)
        # The exit is set once all of the script's processes have ended, and all of their output is read.
        self.exit: Exit | None = None

    def read(self, timeout_seconds: float) -> None:
        ready = dict(self._pipes.poll(1000 * timeout_seconds))
        chunks = [(n, s.read(_CHUNK_BYTES)) for n, s in enumerate(self._streams) if s.fileno() in ready]
        for number, chunk in chunks:
            if chunk:
                self._on_output(number, chunk)
        if self._status.fileno() in ready and not any(chunk for _, chunk in chunks):
            for number in range(len(self._streams)):
                self._on_output(number, b"")
            told = self._status.read(_CHUNK_BYTES)
            self.exit = Exit(**ast.literal_eval(told.decode())) if told else self._kill_unsupervised()

    def _kill_unsupervised(self) -> Exit:
        if pid := self.pid():
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        return Exit(-signal.SIGKILL)

    def pid(self) -> int | None:
        """Of the command, once the supervisor has started it."""
        return next((int(mark.name.removeprefix("group-")) for mark in self._scratch.glob("group-*")), None)

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self._orders.write(b"s")

    def close(self) -> None:
        """End what is still running, within seconds."""
        self._orders.close()
        if not self.exit:
            ending = select.poll()
            ending.register(self._status, select.POLLIN)
            ending.poll(1000 * _CLOSING_SECONDS)
        for file in (*self._streams, self._status):
            file.close()
        self._launcher.wait()
