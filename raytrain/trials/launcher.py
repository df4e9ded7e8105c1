"""Which child serves a request: a new one, one that was started ahead of time, or that of a pack."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from raytrain.config.trees import Tree
from raytrain.errors import is_debugging
from raytrain.messages import FirstRequest, StartRequest, WorkerResult
from raytrain.storage.files import FileStore
from raytrain.trainables.protocol import NodeFiles, Worker, Workload
from raytrain.trials import child
from raytrain.trials.parents import Parents, Start, StartFailed
from raytrain.trials.process import Process

# A child that is done gets this long for its exit handlers, and then again for what it has started to end.
EXIT_SECONDS = 5.0


@dataclass(frozen=True)
class HostSpec:
    """What a host runs, and how."""

    workload: Workload
    worker: Worker
    files: NodeFiles
    # A check has no files to store.
    store: FileStore | None = None
    timeout_seconds: float = math.inf
    # A verbose host prints its account of each trial, as a Ray worker does for the dashboard.
    is_verbose: bool = False


@dataclass(eq=False)
class Child:
    process: Process
    # The child's data follows from these config values.
    data: Tree | None
    # Further trials may join a pack.
    is_pack: bool = False
    is_dead: bool = False
    # A large checkpoint blocks its sender until the child reads it.
    sender: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "sender"))

    def send(self, message: object, descriptors: list[int] | None = None) -> Future:
        return self.sender.submit(self.process.channel.send, message, descriptors or ())

    def end(self) -> None:
        self.process.end(EXIT_SECONDS)


class Launcher:
    """One thread calls its methods. `on_birth` gets each new child, and `is_busy` says if one has trials."""

    def __init__(
        self,
        spec: HostSpec,
        parents: Parents,
        on_birth: Callable[[Child], None],
        is_busy: Callable[[Child], bool],
    ) -> None:
        self._spec, self._parents, self._on_birth, self._is_busy = spec, parents, on_birth, is_busy
        self._packs: list[Child] = []
        # On a GPU, the next child makes its context ahead of time, as long as all trials leave room for that.
        self.spare: Child | None = None
        self.has_room: bool | None = None
        # With --pdb, a failure whose signature is among these is not opened again.
        self.debugged: set[str] | None = set() if is_debugging() else None

    def child_for(
        self,
        request: FirstRequest,
        output: list[int],
        watch: Callable[[Process | None], None],
        news: WorkerResult,
    ) -> Child:
        """The last three are those of a `Start`. Raises as `Parents.child` does."""
        spec, data = self._spec, self._parents.data_of(request.config)
        is_packed = isinstance(request, StartRequest) and request.is_packed
        is_packed = is_packed and spec.workload.can_share(spec.worker)
        self._end_unsuited(data, is_packed)
        if is_packed and (packs := [each for each in self._packs if not each.is_dead and each.data == data]):
            return packs[0]
        own, self.spare = self.spare, None
        own = own or self._new_child(replace(self._start(request), output=output, watch=watch, news=news))
        if is_packed:
            own.is_pack = True
            self._packs.append(own)
        return own

    def prepare_spare(self, request: FirstRequest) -> None:
        if self.has_room and isinstance(request, StartRequest) and not (self.spare or self._packs):
            try:
                self.spare = self._new_child(self._start(request))
            except (StartFailed, EOFError):
                # A GPU in exclusive mode has no second context to give.
                self.has_room = False

    def close(self) -> None:
        self.has_room = False
        self._end_unsuited(None, is_packed=False)

    def _end_unsuited(self, data: Tree | None, is_packed: bool) -> None:
        """The children that wait for a trial hold memory, and keep their parent's data loaded."""
        if (spare := self.spare) and (spare.is_dead or spare.data != data or not self.has_room or is_packed):
            self.spare = None
            spare.end()
        for pack in list(self._packs):
            if not self._is_busy(pack) and (pack.is_dead or pack.data != data or not is_packed):
                self._packs.remove(pack)
                pack.end()

    def _start(self, request: FirstRequest) -> Start:
        spec, debugged = self._spec, None if self.debugged is None else frozenset(self.debugged)
        setup = child.Setup(replace(spec.worker, files=child.HostsFiles()), debugged)
        return Start(spec.workload, setup, request.config, [], spec.files)

    def _new_child(self, start: Start) -> Child:
        own = Child(self._parents.child(start), self._parents.data_of(start.config))
        own.send((child.serve, (start.workload, start.setup)))
        self._on_birth(own)
        return own
