"""A warm parent: it imports what the trials of a script import, and forks a supervisor for each trial.

An import cannot be undone. So a fork makes it, and takes the parent's place only if it is still safe to fork.
"""

from __future__ import annotations

import gc
import os
import select
import shutil
import signal
import socket
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

from raytrain.trainables import fork_safety
from raytrain.trainables.script import supervisor
from raytrain.trainables.script.warm.child import Child
from raytrain.trainables.script.warm.imports import Installed, Notes, Step, leading_steps
from raytrain.trainables.script.warm.launch import Launch, is_same_user
from raytrain.trainables.script.warm.preloading import Preloader

_TICK_SECONDS, _IMPORT_SECONDS = 0.05, 300.0
_MOST_FILES, _MOST_FILE_BYTES = 500, 2**16


def serve(listener: int, launch_file: int, home: str) -> Child:
    """Returns only in a script's process."""
    parent = _Parent(socket.socket(fileno=listener), Launch.read(launch_file), Path(home))
    # Ray and a trial's child each kill their descendants as they end.
    if os.fork():
        os._exit(0)
    return parent.serve()


class _Parent:
    def __init__(self, listener: socket.socket, first: Launch, home: Path) -> None:
        self._listener, self._home, self._owners = listener, home, {first.owner: _birth_of(first.owner)}
        listener.set_inheritable(False)
        # The notes of an earlier parent may be those of a script that has since been edited.
        shutil.rmtree(home, ignore_errors=True)
        _make_working_folder(home / "folder", Path(first.folder))
        installed, self._notes = Installed(first), Notes(home / "imports")
        self._preloader = Preloader(first, installed)
        self._child = Child(first, self._preloader, installed, self._notes)
        self._steps = leading_steps(first, installed, self._child.search_path(first))
        # Once an import has proved unsafe, this says so, and the parent imports nothing further.
        self._limit: str | None = None

    def serve(self) -> Child:
        # What the imports print is shown by each trial, as in a cold start.
        for number in (1, 2):
            with (self._home / f"printed-{number}").open("w+b") as file:
                os.dup2(file.fileno(), number)
        while self._is_wanted():
            is_asked = select.select([self._listener], [], [], 0 if self._steps else _TICK_SECONDS)[0]
            self._steps += [] if self._limit else self._notes.new_steps()
            self._steps = [step for step in self._steps if step.is_needed()]
            if self._steps:
                self._steps = self._import(self._steps)
            elif is_asked and (child := self._answer()):
                return child
        os._exit(0)

    def _is_wanted(self) -> bool:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                continue
        self._owners = {
            pid: birth for pid, birth in self._owners.items() if birth and _birth_of(pid) == birth
        }
        return bool(self._owners) and self._home.exists()

    def _import(self, steps: list[Step]) -> list[Step]:
        """Returns in the successor with nothing left to do, or else here, with the steps that were safe."""
        reading, writing = os.pipe()
        printed = {number: os.lseek(number, 0, os.SEEK_CUR) for number in (1, 2)}
        if not (successor := os.fork()):
            os.setsid()
            os.close(reading)
            self._succeed(steps, writing)
            return []
        os.close(writing)
        told = self._wait_for(reading)
        os.close(reading)
        done, reason = len(told) - len(told.lstrip(".")), told.lstrip(".").strip()
        if done == len(steps):
            os._exit(0)
        with suppress(OSError):
            os.killpg(successor, signal.SIGKILL)
        for number, size in printed.items():
            os.ftruncate(number, os.lseek(number, size, os.SEEK_SET))
        self._limit = (
            f"Each trial imports {steps[done].module} by itself, and what it imports after that: "
            f"{reason or 'the import has crashed or hung in the process that trials are forked from'}"
        )
        return steps[:done]

    def _succeed(self, steps: list[Step], pipe: int) -> None:
        """Tells the predecessor of each safe step with a dot, and of an unsafe one with the reason."""
        # Collections take a fifth of an import's time, and one in a child would copy every page.
        gc.disable()
        for step in steps:
            if reason := self._preloader.take(step):
                os.write(pipe, f" {reason:.500}\n".encode(errors="replace"))
                os._exit(0)
            os.write(pipe, b".")
        os.close(pipe)
        fork_safety.forget_finalizers()
        gc.freeze()
        gc.enable()

    def _wait_for(self, pipe: int) -> str:
        told, deadline = b"", time.monotonic() + _IMPORT_SECONDS
        while not told.endswith(b"\n") and time.monotonic() < deadline and self._is_wanted():
            if select.select([pipe], [], [], _TICK_SECONDS)[0]:
                told += os.read(pipe, 4096) or b"\n"
        return told.decode(errors="replace")

    def _answer(self) -> Child | None:
        connection, _ = self._listener.accept()
        with connection:
            descriptors = socket.recv_fds(connection, 1, 6)[1] if is_same_user(connection) else []
        if not descriptors:
            return None
        launch, (orders, stdout, stderr, status, log) = Launch.read(descriptors[0]), descriptors[1:]
        self._owners[launch.owner] = _birth_of(launch.owner)
        if name := self._preloader.conflict(launch):
            supervisor.tell(status, differs=name)
        # A trial that was stopped while it waited has an order there already.
        elif not select.select([orders], [], [], 0)[0] and not os.fork():
            return self._supervise(launch, [orders, stdout, stderr], status, log)
        for descriptor in descriptors[1:]:
            os.close(descriptor)
        return None

    def _supervise(self, launch: Launch, streams: list[int], status: int, log: int) -> Child:
        """Returns only in the script's process."""
        self._listener.close()
        os.setsid()
        printed = {number: os.pread(number, os.fstat(number).st_size, 0) for number in (1, 2)}
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
            os.close(descriptor)
        if self._limit:
            supervisor.tell(status, note=self._limit)
        supervisor.adopt_orphans()
        if script := os.fork():
            try:
                supervisor.supervise(script, launch.grace_seconds, status)
            finally:
                os._exit(0)
        os.setsid()
        with Path(os.devnull).open("r+b") as nothing:
            os.dup2(nothing.fileno(), 0)
        # The supervisor says so too, but the script must not begin while it still counts as waiting.
        supervisor.tell(status, pid=os.getpid())
        os.close(status)
        os.close(log)
        for number, text in printed.items():
            os.write(number, text)
        self._child.become(launch)
        return self._child


def _make_working_folder(folder: Path, project: Path) -> None:
    """A package may read its settings from the working folder, as Matplotlib does, or write there."""
    folder.mkdir(parents=True)
    for file in islice(project.iterdir(), _MOST_FILES):
        with suppress(OSError):
            if file.is_file() and file.stat().st_size < _MOST_FILE_BYTES:
                shutil.copy(file, folder)
    os.chdir(folder)


def _birth_of(pid: int) -> bytes | None:
    """When a process began, which tells it from a later one with its id. None once it has ended."""
    with suppress(OSError, ValueError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if state == b"Z" else fields[18]
    return None
