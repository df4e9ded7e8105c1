"""Runs a command, and ends every process that the command starts. It is a program of its own.

    python -I -S supervisor.py PSUTIL_HOME STATUS_FD SCRATCH GRACE_SECONDS COMMAND...

A byte on its input asks the command to stop. The end of its input means that raytrain is done or dead: then
the command gets little time. How the command ended goes to STATUS_FD.
It starts for every trial, so it imports little until the command runs.
"""

import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_LAST_SECONDS, _POLL_SECONDS = 3.0, 0.02
_INTERRUPTS = {signal.SIGTERM, signal.SIGINT}


def supervise(command: list[str], grace_seconds: float, scratch: str) -> dict:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_INTERRUPTS):
        signal.signal(number, lambda *_: None)
    try:
        # `os.posix_spawn` cannot start a session in conda's Python.
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        return {"error": error.strerror}
    main = process.pid
    # The folder's name tells the runner which group to end if the supervisor is killed.
    with suppress(OSError):
        os.mkdir(f"{scratch}/group-{main}")  # noqa: PTH102
    status: dict = {}
    is_interrupted = False
    watched, asked, deadline = [0, woken], set[int](), float("inf")
    while _reap(main, status):
        if status:
            deadline = min(deadline, time.monotonic() + grace_seconds)
        if deadline < float("inf"):
            _signal_children(asked, is_late=time.monotonic() > deadline)
        ready = select.select(watched, [], [], _POLL_SECONDS if asked else None)[0]
        if woken in ready and _INTERRUPTS.intersection(os.read(woken, 4096)):
            is_interrupted = is_interrupted or not status
            deadline = min(deadline, time.monotonic() + grace_seconds)
        if 0 in ready:
            is_open = os.read(0, 1)
            watched = watched if is_open else [woken]
            deadline = min(deadline, time.monotonic() + (grace_seconds if is_open else _LAST_SECONDS))
    # Outside Linux, orphans do not come here.
    with suppress(OSError):
        os.killpg(main, signal.SIGKILL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    status["is_interrupted"] = is_interrupted
    return status | {"memory_bytes": peak * (1 if sys.platform == "darwin" else 1024)}


def _reap(main: int, status: dict) -> bool:
    """False once no child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == main:
                status["code"] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _signal_children(asked: set[int], is_late: bool) -> None:
    """A process is asked once its parent has ended, so a script keeps its loader workers as it saves."""
    import psutil

    for child in psutil.Process().children(recursive=is_late):
        if is_late or child.pid not in asked:
            asked.add(child.pid)
            with suppress(psutil.Error):
                child.send_signal(signal.SIGKILL if is_late else signal.SIGTERM)


def main(psutil_home: str, status_fd: str, scratch: str, grace_seconds: str, *command: str) -> None:
    sys.path.append(psutil_home)
    # Ray kills the children of a worker that ends, which would leave the command without supervision.
    if os.fork():
        os._exit(0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(int(status_fd), False)
    status = supervise(list(command), float(grace_seconds), scratch)
    with suppress(OSError):
        os.write(int(status_fd), repr(status).encode())
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
