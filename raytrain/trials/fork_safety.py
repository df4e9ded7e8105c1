"""What a forked process would lack, or would share with its siblings."""

import re
import stat
import sys
import threading
from pathlib import Path

import psutil

from raytrain.trials import forking

# tqdm's thread only redraws bars, fsspec and jemalloc start theirs again, and the GPU's probe judges CUDA's.
_HARMLESS_THREADS = ("tqdm", "fsspec", "jemalloc", "cuda")
# A lock of `multiprocessing`, which tqdm makes, holds no data. The probe of the GPU judges what is NVIDIA's.
_SHARED_MEMORY = re.compile(r" rw.s (?!.*/dev/(shm/sem\.|nvidia))")


def of_this_system() -> str | None:
    return None if sys.platform == "linux" else "only Linux can fork a process that has imported torch"


def of_this_process() -> str | None:
    for thread in threading.enumerate():
        origin = f"{type(thread).__module__} {thread.name}"
        if thread is not threading.current_thread() and not any(name in origin for name in _HARMLESS_THREADS):
            return f"your code has started the thread {thread.name}, which a forked process would lack"
    # Polars, JAX and TensorFlow name their threads. OpenBLAS and Arrow do not, and start theirs again.
    names = {file.read_text().strip() for file in Path("/proc/self/task").glob("*/comm")}
    for name in sorted(names - {Path("/proc/self/comm").read_text().strip()}):
        if not name.lower().startswith(_HARMLESS_THREADS):
            return f"a library has started the thread {name}, which a forked process would lack"
    if any("resource_tracker" not in " ".join(each.cmdline()) for each in psutil.Process().children()):
        return "your code has started a process, which all trials would share"
    if sum(stat.S_ISSOCK(mode) for _, mode in forking.descriptors()) > 1:
        return "your code has opened a connection, which all trials would share"
    if _SHARED_MEMORY.search(Path("/proc/self/maps").read_text(errors="replace")):
        return "your code has memory that other processes can write to, which all trials would share"
    return None
