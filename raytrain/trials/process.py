"""A host's handle on one process that runs `forking.main`."""

import linecache
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from raytrain.errors import from_users_code
from raytrain.trials import forking
from raytrain.trials.channel import Channel

_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from raytrain.trials.forking import main; "
_PROGRAM += "main(int(sys.argv[1]))"
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_DUMP_SECONDS = 0.1
# A process that waits for a disk or a GPU's driver outlasts a kill.
_DYING_SECONDS = 30.0


class Process:
    """Whatever waits for it raises `EOFError` once it has died or was killed."""

    def __init__(self, channel: Channel, pid: int, parent: "Process | None", stack_file: Any = None) -> None:
        self.channel, self.pid, self.parent, self._stack_file = channel, pid, parent, stack_file
        self.children: set[Process] = set()
        self._lock, self._ending = threading.RLock(), threading.Lock()
        self._exit_code: int | None = None
        self._has_ended = False

    def fork(self, wants_new_heap: bool = False) -> "Process":
        ours, theirs = socket.socketpair()
        channel, stack_file = Channel(ours.detach()), tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        with theirs, self._lock:
            self.channel.send(forking.Fork(wants_new_heap), [theirs.fileno(), stack_file.fileno()])
        child = Process(channel, channel.receive()[0].value, self, stack_file)
        self.children.add(child)
        return child

    def call(self, function: Callable, *arguments: Any, output: Sequence[int] = (), files: Any = None) -> Any:
        """`output` has the descriptors that it prints to meanwhile, and `files` answers its questions."""
        with self._lock:
            self.channel.send((function, arguments), output)
            while isinstance(message := self.channel.receive()[0], forking.Question):
                self.channel.send(reply_to(message, files))
            return message.value

    def is_waiting(self) -> bool:
        """False if a process that has no call to answer has died."""
        with self._lock:
            return not (self._has_ended or self.channel.has_news())

    def stack(self) -> str:
        """Where it is, or where it was as it crashed. That also works while it holds Python's lock."""
        if self._ending.locked():
            return ""
        with self._ending:
            if self._has_ended:
                return ""
            with suppress(OSError):
                os.kill(self.pid, forking.STACK_SIGNAL)
            self.channel.is_closed_within(_DUMP_SECONDS)
            self._stack_file.seek(0)
            dump = self._stack_file.read().decode(errors="replace").rpartition("most recent call first")[2]
            self._stack_file.truncate(0)
        frames = [
            traceback.FrameSummary(file, int(line), name, line=linecache.getline(file, int(line)))
            for file, line, name in reversed(_FRAME.findall(dump))
        ]
        return "".join(traceback.format_list(from_users_code(frames))).rstrip()

    def kill(self) -> None:
        """With every process of its group, such as loader workers."""
        if not self._has_ended:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def end(self, grace_seconds: float = 0) -> int | None:
        """Gives its exit code, unless that went with its parent. Within the grace it may end by itself."""
        with self._ending:
            if not self._has_ended and self.parent:
                self.channel.hang_up()
                self.channel.is_closed_within(grace_seconds)
                self.kill()
                self._has_ended = True
                with suppress(EOFError):
                    if self.channel.is_closed_within(_DYING_SECONDS):
                        self._exit_code = self.parent.call(forking.reap, self.pid)
                self.channel.close()
                self._stack_file.close()
                self.parent.children.discard(self)
            return self._exit_code


def reply_to(question: forking.Question, files: Any) -> forking.Reply:
    try:
        return forking.Reply(getattr(files, question.method)(*question.arguments))
    except Exception as error:
        return forking.Reply(error=error)


def first_process() -> Process:
    """The ancestor of all others. It lasts as long as this process, so a second sweep starts warm."""
    if not _started(os.getpid()).is_waiting():
        _started.cache_clear()
    return _started(os.getpid())


@cache
def _started(owner: int) -> Process:
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-u", "-c", _PROGRAM, str(theirs.fileno()), *map(str, sys.path)]
        started = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
    threading.Thread(target=started.wait, daemon=True).start()
    return Process(Channel(ours.detach()), started.pid, None)
