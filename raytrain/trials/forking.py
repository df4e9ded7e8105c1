"""The program of every process that a host starts. It calls the functions that it is sent, or forks.

The first such process imports only this, so a fork of that one is as good as a new interpreter.
"""

import atexit
import faulthandler
import gc
import importlib
import io
import os
import signal
import sys
import tempfile
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from raytrain.trainables.fork_safety import forget_finalizers, reopen_files
from raytrain.trials.channel import Channel

STACK_SIGNAL = signal.SIGUSR2


@dataclass(frozen=True)
class Surroundings:
    """What a host's processes take over from it."""

    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: Path = field(default_factory=Path.cwd)
    search_path: list[str] = field(default_factory=lambda: list(sys.path))
    arguments: list[str] = field(default_factory=lambda: list(sys.argv))
    # The host puts its copies of data there.
    temporary_folder: str = field(default_factory=tempfile.gettempdir)

    def enter(self) -> None:
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.folder)
        sys.path[:], sys.argv[:], tempfile.tempdir = self.search_path, self.arguments, self.temporary_folder
        importlib.invalidate_caches()


@dataclass(frozen=True)
class Question:
    """Has the host call this method of its node's files."""

    method: str
    arguments: tuple


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class Fork:
    """This message comes with the child's channel, and the file for the child's stack."""

    # Importing torch leaves the heap full of holes, in which glibc takes long to find aligned memory.
    # A fork that a new thread makes has a heap of its own, and its steps on a CPU are a tenth quicker.
    wants_new_heap: bool = False


class _Link:
    """This process's way to its host."""

    channel: Channel
    # The messages that have come while the process waited for a reply.
    _early: deque[tuple[Any, list[int]]]

    def open(self, descriptor: int) -> None:
        self.channel, self._early = Channel(descriptor), deque()

    def has_news(self) -> bool:
        return bool(self._early) or self.channel.has_news()

    def receive(self) -> tuple[Any, list[int]]:
        return self._early.popleft() if self._early else self.channel.receive()

    def ask(self, method: str, *arguments: Any) -> Any:
        self.channel.send(Question(method, arguments))
        while not isinstance(reply := (received := self.channel.receive())[0], Reply):
            self._early.append(received)
        if reply.error:
            raise reply.error
        return reply.value


host = _Link()
# The files that the user's code has opened for writing in a parent. The collector no longer lists them.
_inherited_files: list[Any] = []


def main(descriptor: int) -> NoReturn:
    host.open(descriptor)
    print_to([])
    # A fork that the user's code makes must not keep the channel open, which would hide a crash.
    os.register_at_fork(after_in_child=_leave_host)
    _outlast_signals()
    _serve()


def _serve() -> NoReturn:
    try:
        while True:
            message, descriptors = host.receive()
            if isinstance(message, Fork):
                (_fork_in_thread if message.wants_new_heap else _fork)(*descriptors)
                continue
            print_to(descriptors)
            _close(descriptors)
            function, arguments = message
            reply = Reply(function(*arguments))
            print_to([])
            host.channel.send(reply)
    except EOFError:
        _exit(0)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        _exit(1)


def _leave_host() -> None:
    host.channel.close()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _outlast_signals() -> None:
    """SLURM sends SIGTERM to all processes of a job, and the driver then has the trials save."""
    signal.signal(signal.SIGTERM, lambda number, frame: None)


def print_to(descriptors: Sequence[int]) -> None:
    """Make these stdout and stderr. Without any, nothing is shown."""
    _flush([sys.stdout, sys.stderr])
    nowhere = [] if descriptors else [os.open(os.devnull, os.O_WRONLY)]
    for number, descriptor in enumerate(descriptors or nowhere * 2, 1):
        os.dup2(descriptor, number)
    _close(nowhere)


def preload(module: str) -> str | None:
    """Gives the traceback if that fails.

    It comes before raytrain's other imports, since conda's torch needs its own libstdc++ and not Arrow's.
    """
    try:
        importlib.import_module(module)
    except Exception:
        return traceback.format_exc()
    return None


def freeze() -> None:
    """Call before this process is forked. A collection in a child would copy every page that has objects."""
    _inherited_files.extend(_open_files())
    _flush(_inherited_files)
    gc.freeze()


def _fork_in_thread(channel: int, stack_file: int) -> None:
    def fork() -> None:
        if _fork(channel, stack_file):
            threading.current_thread().name = "MainThread"
            _serve()

    (thread := threading.Thread(target=fork)).start()
    thread.join()


def _fork(channel: int, stack_file: int) -> bool:
    """True in the child."""
    if os.fork():
        _close([channel, stack_file])
        return False
    # With a session of its own, the child ends with all that it starts, and it can still read the terminal.
    os.setsid()
    _outlast_signals()
    reopen_files()
    _forget_exit_handlers()
    host.open(channel)
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stack_file, all_threads=False)
    host.channel.send(Reply(os.getpid()))
    return True


def reap(pid: int) -> int:
    """The exit code of a child that has ended. It is negative for a signal."""
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _forget_exit_handlers() -> None:
    atexit._clear()
    forget_finalizers()
    finalize: Any = weakref.finalize
    finalize._registered_with_atexit = False


def _open_files() -> list[Any]:
    return [each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter)]


def _flush(files: list[Any]) -> None:
    for file in files:
        with suppress(Exception):
            file.flush()


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _exit(status: int) -> NoReturn:
    """As an interpreter ends, without the second that it takes to unload torch."""
    try:
        atexit._run_exitfuncs()
        _flush([sys.stdout, sys.stderr, *_inherited_files, *_open_files()])
        _kill_descendants()
    finally:
        os._exit(status)


def _kill_descendants() -> None:
    """Descendants are left only if the host has died, which a trial that hangs would not notice."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return
    import psutil

    # The youngest go first, since an orphan is nobody's descendant.
    for process in reversed(psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            process.kill()
