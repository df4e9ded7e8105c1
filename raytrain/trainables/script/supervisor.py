"""Watches over a script, and ends every process that the script starts. For a cold start it is a program:

    python -I -S supervisor.py STATUS_FD GRACE_SECONDS COMMAND...

A byte on its input asks the script to stop. The end of its input means that raytrain is done or dead, and the
script then gets little time. The script's process id, and later how it ended, go to STATUS_FD as JSON lines.
A warm parent forks its own supervisors, so this file needs only the standard library of Python 3.9.
"""

# pathlib and typing are avoided, since importing them would slow every cold start.
# ruff: noqa: PTH123, PTH208
import ctypes
import json
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_LAST_SECONDS, _POLL_SECONDS = 3.0, 0.02
_INTERRUPTS = {signal.SIGTERM, signal.SIGINT}
# A signal to the whole job may reach the supervisor this much later than the script.
_SIGNAL_SECONDS = 1.0


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def tell(status_fd: int, **news: object) -> None:
    with suppress(OSError):
        os.write(status_fd, json.dumps(news).encode() + b"\n")


def supervise(main: int, grace_seconds: float, status_fd: int) -> None:
    """`main` is a child that leads a session of its own."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    interrupts: list[float] = []
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in _INTERRUPTS:
        signal.signal(number, lambda *_: interrupts.append(time.monotonic()))
    tell(status_fd, pid=main)
    codes: dict[int, int] = {}
    watched, asked, deadline, ended_at = [0, woken], set[int](), float("inf"), float("inf")
    while _reap(codes) or (time.monotonic() < deadline and _has_orphans(main)):
        if main in codes:
            ended_at = min(ended_at, time.monotonic())
        deadline = min(deadline, min([ended_at, *interrupts]) + grace_seconds)
        if is_ending := deadline < float("inf"):
            _signal_members(main, asked, is_late=time.monotonic() > deadline)
        ready = select.select(watched, [], [], _POLL_SECONDS if is_ending else None)[0]
        if woken in ready:
            os.read(woken, 4096)
        if 0 in ready:
            is_open = os.read(0, 1)
            watched = watched if is_open else [woken]
            deadline = min(deadline, time.monotonic() + (grace_seconds if is_open else _LAST_SECONDS))
    with suppress(OSError):
        os.killpg(main, signal.SIGKILL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    is_interrupted = any(at < ended_at + _SIGNAL_SECONDS for at in interrupts)
    tell(status_fd, exit={"code": codes[main], "memory_bytes": peak, "is_interrupted": is_interrupted})


def _reap(codes: dict[int, int]) -> bool:
    """False once no child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes.setdefault(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def _has_orphans(main: int) -> bool:
    """Outside Linux, orphans do not come here. Those in the script's process group can still be found."""
    try:
        os.killpg(main, 0)
    except OSError:
        return False
    return any(group == main for _, _, group in _living())


def _signal_members(main: int, asked: set[int], is_late: bool) -> None:
    """A process is asked once its parent has ended, so a script keeps its loader workers as it saves."""
    table, own = _living(), os.getpid()
    members: dict[int, int] = {}
    while new := {
        pid: parent
        for pid, parent, group in table
        if pid not in members and (group == main or parent == own or parent in members)
    }:
        members |= new
    for pid, parent in members.items():
        if is_late or not (parent in members or pid in asked):
            asked.add(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL if is_late else signal.SIGTERM)


def _living() -> list[tuple[int, ...]]:
    """The id, the parent and the group of each process."""
    rows = []
    if sys.platform == "linux":
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
                state, parent, group, *rest = file.read().rpartition(b")")[2].split()
                # A process whose first thread has ended shows as a zombie, though its other threads run.
                rows.append([b"R" if rest[14] != b"1" else state, pid.encode(), parent, group])
    else:
        import subprocess

        listed = subprocess.check_output(["/bin/ps", "-A", "-ostat=", "-opid=", "-oppid=", "-opgid="])
        rows = [line.split() for line in listed.splitlines()]
    return [tuple(map(int, numbers)) for state, *numbers in rows if not state.startswith(b"Z")]


def main(status_fd: str, grace_seconds: str, *command: str) -> None:
    import subprocess

    # Ray kills the children of a worker that ends, which would leave the command without supervision.
    if os.fork():
        os._exit(0)
    adopt_orphans()
    try:
        # `os.posix_spawn` cannot start a session in conda's Python.
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        tell(int(status_fd), exit={"error": error.strerror})
    else:
        supervise(process.pid, float(grace_seconds), int(status_fd))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
