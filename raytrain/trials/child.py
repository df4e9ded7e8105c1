"""What a child does: it carries out one trial's requests, or a pack's in turns, and sends their results."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from raytrain.errors import Failure, debugging
from raytrain.messages import End, Halt, TrainRequest, WorkerRequest, WorkerResult
from raytrain.model.user_code import UserCode
from raytrain.output import messages_into
from raytrain.storage import downloads
from raytrain.trainables.protocol import NodeFiles, PackFailure, Runner, Worker, Workload
from raytrain.trials.forking import host, print_to
from raytrain.trials.pack import Pack, Turns
from raytrain.trials.transfer import drop_contents, name_files, unstored_files


class HostsFiles(NodeFiles):
    """By way of the host, which has the connections that a parent must not have."""

    def local_path(self, path: Path) -> Path | None:
        return _asked("local_path", path)

    def project_folder(self, original: Path, snapshot: Path) -> Path | None:
        return host.ask("project_folder", original, snapshot)

    def work_folder(self, name: str) -> Path:
        return host.ask("work_folder", name)

    def with_store(self, action: Callable, waits: bool = True) -> Any:
        return host.ask("with_store", action, waits)

    def code_root(self, code: UserCode) -> Path:
        return host.ask("code_root", code)

    def download(self, paths: Iterable[Path]) -> None:
        if missing := downloads.missing(paths):
            host.ask("download", missing)
            downloads.mark_current(missing)


@cache
def _asked(method: str, path: Path) -> Any:
    return host.ask(method, path)


@dataclass(frozen=True)
class Setup:
    worker: Worker = field(default_factory=Worker)
    # With --pdb, a failure whose signature is among these is not opened again.
    debugged: frozenset[str] | None = None


class PackFailed(NamedTuple):
    reason: str
    is_lasting: bool


@contextmanager
def _reporting(setup: Setup, result: WorkerResult) -> Iterator[None]:
    """Whatever is raised or logged becomes part of the result."""
    with ExitStack() as stack:
        stack.enter_context(messages_into(result.warnings, result.notes))
        if setup.debugged is not None:
            stack.enter_context(debugging(set(setup.debugged)))
        try:
            try:
                yield
            except PackFailure:
                raise
            except (Exception, SystemExit) as error:
                result.fail(Failure.of(error), error)
        except KeyboardInterrupt:
            result.has_quit = True


def attempt(setup: Setup, work: Callable, *arguments: Any) -> WorkerResult:
    with _reporting(setup, result := WorkerResult()):
        result.found = work(*arguments)
    return result


def serve(workload: Workload, setup: Setup) -> None:
    """Raises `EOFError` once the host has hung up."""
    server = _Server(workload, setup)
    try:
        while True:
            server.take_messages()
            server.take_turn()
    except PackFailure as failure:
        host.channel.send(PackFailed(str(failure), failure.is_lasting))
        raise EOFError from None
    finally:
        server.close()


@dataclass
class _Slot:
    runner: Runner
    output: list[int]
    request: WorkerRequest
    is_halted: bool = False


class _Server:
    def __init__(self, workload: Workload, setup: Setup) -> None:
        self._workload, self._setup, self._pack = workload, setup, Pack()
        self._slots: dict[str, _Slot] = {}
        # The slot whose log is this process's stdout and stderr.
        self._printing: _Slot | None = None

    def take_messages(self) -> None:
        """Waits for them while there is nothing else to do."""
        while not self._pack.next_slot or host.has_news():
            (name, message), output = host.receive()
            if output:
                self._slots[name] = _Slot(self._workload.runner(self._setup.worker), output, message)
            if isinstance(message, Halt):
                self._slots[name].is_halted = True
            elif isinstance(message, End):
                self._end(name)
            else:
                self._slots[name].is_halted = False
                self._begin(name, message)

    def _begin(self, name: str, request: WorkerRequest) -> None:
        self._slots[name].request = request
        self._pack.add(name, self._turns(self._slots[name].runner, request))

    def _turns(self, runner: Runner, request: WorkerRequest) -> Turns:
        result = WorkerResult()
        work = runner.work(request, result)
        while self._advance(work, result):
            yield
        drop_contents(request)
        return result

    def _advance(self, work: Iterator[None], result: WorkerResult) -> bool:
        """False if that was the last turn."""
        with _reporting(self._setup, result):
            return next(work, False) is None
        return False

    def take_turn(self) -> None:
        name = self._pack.next_slot
        assert name
        if (slot := self._slots[name]) is not self._printing:
            print_to(slot.output)
            self._printing = slot
        if result := self._pack.advance():
            request, following = slot.request, None
            if isinstance(request, TrainRequest) and not slot.is_halted:
                following = request.following(result)
            name_files(result, request.trial_id)
            host.channel.send((name, replace(result, goes_on=bool(following))))
            for file in unstored_files(result):
                file.content = None
            if following:
                self._begin(name, following)

    def _end(self, name: str) -> None:
        self._pack.remove(name)
        (slot := self._slots.pop(name)).runner.release()
        if slot is self._printing:
            print_to([])
        for descriptor in slot.output:
            os.close(descriptor)

    def close(self) -> None:
        self._pack.clear()
        for slot in self._slots.values():
            slot.runner.release()
