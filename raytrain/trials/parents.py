"""The warm processes that trials are forked from.

Each is a fork of the one before: the first process, one with the packages, one with the user's code, and one
with the data. They only save time, since a child does by itself whatever its parent has not done.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from raytrain.config.trees import Tree, flatten, within
from raytrain.errors import Failure
from raytrain.messages import WorkerResult
from raytrain.trainables import fork_safety
from raytrain.trainables.protocol import Workload
from raytrain.trials import child, forking
from raytrain.trials.process import Process, first_process

# After this long, a child that computes a sum with two threads counts as hung.
_PROBE_SECONDS = 5.0
# A parent's exit handlers may delete large temporary folders.
_EXIT_SECONDS = 10.0
# These parents go by the module that they have imported, and last as long as the first process.
_with_packages: dict[str, Process] = {}
_packages_lock = threading.RLock()


class Warmth(IntEnum):
    """What a parent has."""

    NOTHING, PACKAGES, CODE, DATA = range(4)


class StartFailed(Exception):
    """The user's code has raised before any trial could begin."""

    def __init__(self, result: WorkerResult) -> None:
        self.result = result


@dataclass
class Start:
    """One child that is wanted."""

    workload: Workload
    setup: child.Setup
    config: Tree
    # The descriptors that the user's code prints to, and what answers its questions about files.
    output: list[int]
    files: Any
    # The watcher is told of each process in which the user's code is about to run, so that a hang can be
    # ended.
    watch: Callable[[Process | None], None] = lambda process: None
    # The warnings and the notes go into this result.
    news: WorkerResult = field(default_factory=WorkerResult)


def with_packages(module: str) -> Process:
    with _packages_lock:
        if module not in _with_packages or not _with_packages[module].is_waiting():
            _with_packages[module] = _importing(module)
        return _with_packages[module]


def warm_up(module: str) -> None:
    """Import these packages on another core, while the caller goes on."""

    def work() -> None:
        with suppress(EOFError, StartFailed):
            with_packages(module)

    if not fork_safety.of_this_system():
        threading.Thread(target=work, daemon=True).start()


def cool_down() -> None:
    """Give back the memory of the packages, where no further child is needed."""

    def work() -> None:
        with _packages_lock:
            for module in [module for module, process in _with_packages.items() if not process.children]:
                _with_packages.pop(module).end()

    threading.Thread(target=work, daemon=True).start()


def _importing(module: str) -> Process:
    _set_up(process := first_process().fork(), module)
    process.call(forking.freeze)
    return process


def _set_up(process: Process, module: str) -> None:
    process.call(forking.Surroundings().enter)
    if trace := process.call(forking.preload, module):
        process.end()
        message = f"a trial's process cannot import its packages: {trace.splitlines()[-1]}"
        raise StartFailed(WorkerResult(failure=Failure(message, trace, message)))


class Parents:
    """The parents of one sweep, on one worker or in the driver. Several threads may ask for children."""

    def __init__(self, is_warm: bool = True) -> None:
        self._warmth = Warmth.DATA if is_warm else Warmth.NOTHING
        self._lock = threading.RLock()
        self._with_code: Process | None = None
        # Each parent with data maps to the values of the keys that its data depends on.
        self._with_data: dict[Process, Tree] = {}
        self._data_keys: set[str] | None = None

    def data_of(self, config: Tree) -> Tree | None:
        """The values that the data depends on. None while no data has been loaded."""
        keys = self._data_keys
        return None if keys is None else {k: v for k, v in flatten(config).items() if within(k, *keys)}

    def child(self, start: Start) -> Process:
        """A child that can use its device. Raises `StartFailed`, and `EOFError` if a watched process dies."""
        while True:
            with self._lock:
                parent, warmth = self._parent(start), self._warmth
                process = self._fork(parent, start)
            try:
                self._run(process, start, start.workload.start_device, start.setup.worker)
                return process
            except StartFailed as failure:
                if not (warmth and (reason := _why_forked_badly(start.workload, failure.result))):
                    raise
                with self._lock:
                    self._cool(warmth, reason, start)

    def _parent(self, start: Start) -> Process:
        workload = start.workload
        if reason := fork_safety.of_this_system():
            self._cool(Warmth.PACKAGES, reason, start)
        if self._warmth == Warmth.NOTHING:
            return first_process()
        if self._warmth == Warmth.PACKAGES:
            return with_packages(workload.preload)
        if not (self._with_code and self._with_code.is_waiting()):
            self._with_code = self._warmed(with_packages(workload.preload), Warmth.CODE, start)
            return self._parent(start)
        if self._warmth == Warmth.CODE or not workload.has_data:
            return self._with_code
        wanted = self.data_of(start.config)
        for process, values in list(self._with_data.items()):
            if values == wanted and process.is_waiting():
                return process
        # Two datasets may not fit into the memory.
        self._end_idle()
        if loaded := self._warmed(self._with_code, Warmth.DATA, start):
            self._with_data[loaded] = self.data_of(start.config) or {}
        return self._parent(start)

    def _warmed(self, parent: Process, warmth: Warmth, start: Start) -> Process | None:
        """None if it turns out that such a process cannot be forked."""
        workload, process = start.workload, self._fork(parent, start)
        work = workload.load_data if warmth == Warmth.DATA else workload.load_code
        if (keys := self._run(process, start, work, start.setup.worker, start.config)) is not None:
            # Other values may make `load_data` read further keys.
            self._data_keys = keys | (self._data_keys or set())
        process.call(forking.freeze)
        if reason := workload.runs_users_code and _why_unsafe(process, workload):
            process.end(_EXIT_SECONDS)
            self._cool(warmth, reason, start)
            return None
        return process

    def _fork(self, parent: Process, start: Start) -> Process:
        # The user's code may set what holds for one thread only, so later forks keep the thread.
        process = parent.fork(wants_new_heap=parent in _with_packages.values())
        # The later parents have the surroundings already, and what the user's code has made of them.
        if parent is not self._with_code and parent not in self._with_data:
            _set_up(process, start.workload.preload)
        return process

    def _run(self, process: Process, start: Start, work: Callable, *arguments: Any) -> Any:
        start.watch(process)
        result = process.call(
            child.attempt, start.setup, work, *arguments, output=start.output, files=start.files
        )
        start.watch(None)
        start.news.warnings += result.warnings
        start.news.notes += result.notes
        if result.failure or result.has_quit:
            process.end(_EXIT_SECONDS)
            raise StartFailed(replace(result, warnings=[], notes=[]))
        return result.found

    def _cool(self, unsafe: Warmth, reason: str, start: Start) -> None:
        """Use no parent from this warmth on."""
        if not Warmth.NOTHING < unsafe <= self._warmth:
            return
        self._warmth = Warmth(unsafe - 1)
        self._end_idle()
        if unsafe <= Warmth.CODE and self._with_code and not self._with_code.children:
            self._with_code.end(_EXIT_SECONDS)
        work = "loads the data" if unsafe == Warmth.DATA else "imports your code and loads the data"
        if start.workload.runs_users_code:
            start.news.notes.append(f"Trials start cold, so each {work} again: {reason}")

    def _end_idle(self) -> None:
        for process in [process for process in self._with_data if not process.children]:
            del self._with_data[process]
            process.end(_EXIT_SECONDS)

    def close(self) -> None:
        """Call once the children have ended."""
        for process in [*self._with_data, *filter(None, [self._with_code])]:
            process.end(_EXIT_SECONDS)
        self._with_data, self._with_code = {}, None


def _why_forked_badly(workload: Workload, result: WorkerResult) -> str | None:
    return workload.fork_error(result.failure) if result.failure else None


def _why_unsafe(parent: Process, workload: Workload) -> str | None:
    """A probe child does what every trial does, which shows what no list of threads and files can."""
    if reason := parent.call(fork_safety.of_this_process):
        return reason
    process = parent.fork()
    timer = threading.Timer(_PROBE_SECONDS, process.kill)
    timer.start()
    try:
        failure: Failure | None = process.call(child.attempt, child.Setup(), workload.probe).failure
    except EOFError:
        return "your code has computed with several threads, after which a forked process hangs"
    finally:
        timer.cancel()
        process.end()
    return f"a forked process fails with {failure.message:.200}" if failure else None
