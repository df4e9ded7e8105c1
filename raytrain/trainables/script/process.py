"""A command under its supervisor: starting it, reading what it prints, and ending it."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from raytrain.trainables.script import wandb_files
from raytrain.trainables.script.environment import Place, with_startup
from raytrain.trainables.script.warm.client import WarmStart

_SUPERVISOR = [sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py"))]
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
        self._command, self._environment = with_startup(command), environment
        self._place, self._grace_seconds, self._on_output = place, grace_seconds, on_output
        self._warm = WarmStart(self._command, place, environment, grace_seconds, is_warm)
        self._pid: int | None = None
        self._ending: Exit | None = None
        self._pipes, self._earlier_runs = ExitStack(), wandb_files.run_files(place)
        self._start()
        # The exit is set once all of the script's processes have ended, and all of their output is read.
        self.exit: Exit | None = None

    def _start(self) -> None:
        self._pipes.close()
        with ExitStack() as theirs:

            def pipe(mode: str) -> tuple[IO, int]:
                other, own = os.pipe() if mode == "wb" else reversed(os.pipe())
                theirs.callback(os.close, other)
                return self._pipes.enter_context(os.fdopen(own, mode, buffering=0)), other

            # The streams are apart, since a progress bar on one would cut into the lines of the other.
            ours, others = zip(*map(pipe, ["wb", "rb", "rb", "rb"]), strict=True)
            self._orders, *self._streams, self._status = ours
            # The host takes a trial for ended once nothing holds its log, so the supervisor does.
            theirs.callback(os.close, log := os.dup(sys.stdout.fileno()))
            self._is_forked = self._warm.request(descriptors := [*others, log])
            if not self._is_forked:
                self._start_cold(*descriptors)
        os.set_blocking(self._status.fileno(), False)
        self._ready = select.poll()
        for file in (*self._streams, self._status):
            self._ready.register(file, select.POLLIN)

    def _start_cold(self, orders: int, stdout: int, stderr: int, status: int, log: int) -> None:
        subprocess.run(
            [*_SUPERVISOR, str(status), str(self._grace_seconds), *self._command],
            stdin=orders,
            stdout=stdout,
            stderr=stderr,
            cwd=self._place.folder,
            env=self._environment,
            pass_fds=[status, log],
            start_new_session=True,
        )

    def read(self, timeout_seconds: float) -> None:
        if self.exit:
            return
        ready = dict(self._ready.poll(0 if self._ending else 1000 * timeout_seconds))
        chunks = [(n, s.read(_CHUNK_BYTES)) for n, s in enumerate(self._streams) if s.fileno() in ready]
        for number, chunk in chunks:
            if chunk:
                self._on_output(number, chunk)
        if self._ending and not any(chunk for _, chunk in chunks):
            for number in range(len(self._streams)):
                self._on_output(number, b"")
            wandb_files.report_runs(self._place, self._earlier_runs)
            self.exit = self._ending
        elif not self._ending and not self._hear():
            self._take_over()

    def _hear(self) -> bool:
        """False if the supervisor, or the parent that should fork it, has gone without a last word."""
        told = self._status.read(_CHUNK_BYTES)
        for news in map(json.loads, (told or b"").splitlines()):
            self._warm.hear(news)
            self._pid = news.get("pid", self._pid)
            self._ending = Exit(**news["exit"]) if "exit" in news else self._ending
        return told != b""

    def _take_over(self) -> None:
        if self._is_forked and not self._pid:
            return self._start()
        if self._pid:
            with suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)
        self._ending = Exit(-signal.SIGKILL)

    def pid(self) -> int | None:
        """Of the command, once the supervisor has started it."""
        return self._pid

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self._orders.write(b"s")
        self._leave_queue()

    def _leave_queue(self) -> None:
        """A parent may import for a long time yet, and then starts no script that was asked to stop."""
        self._hear()
        if self._is_forked and not (self._pid or self._ending):
            self._ending = Exit(-signal.SIGTERM)

    def close(self) -> None:
        """End what is still running, within seconds."""
        if self._orders.closed:
            return
        self._orders.close()
        self._leave_queue()
        ending = select.poll()
        ending.register(self._status, select.POLLIN)
        while not self._ending and ending.poll(1000 * _CLOSING_SECONDS):
            if not self._hear():
                self._take_over()
        self._pipes.close()
