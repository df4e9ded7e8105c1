"""What a forked process would lack, or would share with its siblings.

A script's parent uses this too, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import _thread
import fcntl
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_DESCRIPTORS, _THREADS = Path("/proc/self/fd"), Path("/proc/self/task")
# tqdm's thread only redraws bars, fsspec and jemalloc start theirs again, and the GPU's probe judges CUDA's.
_HARMLESS_THREADS = ("tqdm", "fsspec", "jemalloc", "cuda")
# A lock of `multiprocessing`, which tqdm makes, holds no data. The probe of the GPU judges what is NVIDIA's.
_SHARED_MEMORY = re.compile(r" rw.s (?!.*/dev/(shm/sem\.|nvidia))")


def of_this_system() -> str | None:
    return None if sys.platform == "linux" else "only Linux can fork a process that has imported its packages"


def of_this_process(culprit: str = "your code", has_unnamed: bool = False) -> str | None:
    """The process has one socket of raytrain's."""
    threading = sys.modules.get("threading")
    for thread in threading.enumerate() if threading else ():
        origin = f"{type(thread).__module__} {thread.name}"
        if thread.ident != _thread.get_ident() and not any(name in origin for name in _HARMLESS_THREADS):
            return f"{culprit} has started the thread {thread.name}, which a forked process would lack"
    for name in foreign_threads(has_unnamed):
        return f"a library has started the thread {name}, which a forked process would lack"
    for pid in " ".join(_text(file) for file in _THREADS.glob("*/children")).split():
        if "resource_tracker" not in _text(Path(f"/proc/{pid}/cmdline")):
            return f"{culprit} has started a process, which all trials would share"
    if sum(stat.S_ISSOCK(mode) for _, mode in _descriptors()) > 1:
        return f"{culprit} has opened a connection, which all trials would share"
    if _SHARED_MEMORY.search(_text(Path("/proc/self/maps"))):
        return f"{culprit} has memory that other processes can write to, which all trials would share"
    return None


def foreign_threads(has_unnamed: bool) -> list[str]:
    """Polars, JAX and TensorFlow name their threads. OpenBLAS, Arrow and OpenMP do not."""
    threading = sys.modules.get("threading")
    known = {os.getpid(), *(thread.native_id for thread in (threading.enumerate() if threading else ()))}
    names = {_text(task / "comm").strip() for task in _THREADS.iterdir() if int(task.name) not in known}
    names -= {"", "" if has_unnamed else _text(Path("/proc/self/comm")).strip()}
    return sorted(name for name in names if not name.lower().startswith(_HARMLESS_THREADS))


def _text(file: Path) -> str:
    """A thread or a process may end at any time."""
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""


def _descriptors() -> Iterator[tuple[int, int]]:
    """Each open one with its mode, beyond the standard three. Only Linux lists them."""
    for path in list(_DESCRIPTORS.glob("*")):
        with suppress(OSError):
            if int(path.name) > 2:
                yield int(path.name), os.fstat(int(path.name)).st_mode


def reopen_files() -> None:
    """Children would share their position in a file that the parent has opened for reading."""
    for descriptor, mode in _descriptors():
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if stat.S_ISREG(mode) and not flags & (os.O_WRONLY | os.O_APPEND):
            own = os.open(_DESCRIPTORS / str(descriptor), flags & os.O_ACCMODE)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=False)
            os.close(own)


def forget_finalizers() -> None:
    """A child would otherwise delete a temporary folder of its parent's as it ends."""
    if weakref := sys.modules.get("weakref"):
        for finalizer in list(weakref.finalize._registry):
            finalizer.atexit = False
