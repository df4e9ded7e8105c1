"""What each `TorchTrainer` worker runs: trial after trial in each of its slots, until told to return."""

import os
import pickle
import queue
import re
import socket
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist

from raytrain.cluster import ray_compat
from raytrain.cluster.file_cache import NodeFileCache
from raytrain.cluster.gauges import Gauges, process_title
from raytrain.cluster.outbox import Outbox
from raytrain.cluster.pack import Pack, slots_of
from raytrain.cluster.pool import FatalWorkerError, Halt, Ready, WorkerLost
from raytrain.cluster.stacks import StackReporter
from raytrain.cluster.trial_output import with_output
from raytrain.cluster.worker_store import FolderProbe, WorkerStore
from raytrain.config.schema import COLLECTIVE_TIMEOUT, ScalingConfig
from raytrain.state.messages import Request, TrainRequest, WorkerResult
from raytrain.state.transfer import drop_contents, load_files
from raytrain.trainables.device import use_all_queues, why_no_cuda
from raytrain.trainables.protocol import PackFailure, Runner, Turns, Worker

# How torch's collectives fail when another rank has died.
_BROKEN_LINK = re.compile(r"Dist(Backend|Network)Error|RuntimeError: .*(gloo/transport|NCCL communicator)")


@dataclass(frozen=True)
class WorkerContext:
    """What all workers of a sweep are told at their start."""

    broker: Any
    scaling: ScalingConfig
    gpus_per_worker: float
    make_runner: Callable[[Worker], Runner]
    working_folder: Path
    sweep: str
    probe: FolderProbe
    drivers_node: str
    # A script finds its GPUs by itself, and the worker must not hold any of their memory.
    is_script: bool


def serve(context: WorkerContext, workers: list[str]) -> None:
    index, rank = divmod(ray.train.get_context().get_world_rank(), context.scaling.workers)
    with suppress(OSError):
        os.chdir(context.working_folder)
    _Server(context, workers[index], rank).serve()


class _Server:
    """One process. Where a trial has several ranks, the first speaks for all, and passes requests on."""

    def __init__(self, context: WorkerContext, name: str, rank: int) -> None:
        self._broker, self._sweep, self._name, self._rank = context.broker, context.sweep, name, rank
        self._size, self._node = context.scaling.workers, ray.get_runtime_context().get_node_id()
        self._store = WorkerStore(context.broker, context.probe)
        self._outbox, self._gauges = Outbox(context.broker, self._store), Gauges(context.sweep)
        self._device = torch.device("cpu") if context.is_script else _join_slot(context, name, rank)
        files = NodeFileCache(context.broker, self._node == context.drivers_node)
        gpu_ids = list(map(str, ray.get_gpu_ids()))
        worker = Worker(rank, self._size, str(self._device), context.scaling.threads, files, gpu_ids)
        # A pack may grow beyond the slots that it starts with.
        self._runners = defaultdict[str, Runner](lambda: context.make_runner(worker))
        self._runners |= {
            slot: context.make_runner(worker) for slot in slots_of(name, context.scaling.pack_size)
        }
        self._pack, self._stacks = Pack(), StackReporter(self._outbox.send_now)
        self._incoming: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # What each slot is on or was on last, and the slots that must not go on unasked.
        self._requests: dict[str, Request] = {}
        self._halted: set[str] = set()

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        if not self._rank:
            self._outbox.send_now(self._name, Ready(self._node))
        while self._take_messages():
            if slot := self._pack.next_slot:
                self._take_turn(slot)

    def _listen(self) -> None:
        try:
            while True:
                self._incoming.put(pickle.loads(ray.get(self._broker.take.remote(self._name, self._rank))))
        except Exception as error:
            self._incoming.put(error)

    def _take_messages(self) -> bool:
        """Waits for one if there is nothing else to do. False if told to return."""
        # A further rank may be sent its next request while it is still on the last.
        while not (self._pack.next_slot and (self._rank or self._incoming.empty())):
            if isinstance(received := self._incoming.get(), Exception):
                raise received
            slot, message = received
            if message is None:
                self._pack.clear()
                return False
            if isinstance(message, Halt):
                self._halted.add(slot)
            else:
                self._halted.discard(slot)
                self._begin(slot, message)
        return True

    def _begin(self, slot: str, request: Request) -> None:
        self._requests[slot] = request
        self._pack.add(slot, with_output(request, self._turns(slot, request), echo=True))
        self._show_trials()

    def _show_trials(self) -> None:
        trials = sorted(self._requests[slot].trial_id for slot in self._pack.slots())
        rank = self._rank if self._size > 1 else None
        ray_compat.set_process_title(process_title(self._sweep, trials, rank))

    def _take_turn(self, slot: str) -> None:
        self._stacks.begin_turn(None if self._rank else slot)
        try:
            result = self._pack.advance()
            # After an exception, other ranks may wait for ever in a collective.
            if result and (result.has_broken_gpu or (result.failure and self._size > 1)):
                self._give_up(slot, result)
        except PackFailure as failure:
            size = len({slot, *self._pack.slots()})
            self._give_up(slot, WorkerLost.with_pack(str(failure), size, failure.is_lasting))
        if result and not self._rank:
            self._answer(slot, result)
        self._stacks.begin_turn(None)

    def _answer(self, slot: str, result: WorkerResult) -> None:
        request, following = self._requests[slot], None
        if isinstance(request, TrainRequest):
            self._gauges.update(slot, request.trial_id, result)
            following = None if slot in self._halted else request.following(result)
        result.goes_on = following is not None
        self._outbox.send(slot, result, request.trial_id)
        if following:
            self._begin(slot, following)
        elif self._pack.next_slot:
            self._show_trials()

    def _turns(self, slot: str, request: Request) -> Turns:
        without_contents = pickle.dumps((slot, request))
        if result := load_files(request, self._store):
            if self._rank:
                self._give_up(slot, WorkerLost("one of its workers could not read the checkpoint", True))
        else:
            if self._size > 1 and not self._rank:
                ray.get(self._broker.post.remote(self._name, range(1, self._size), without_contents))
            result = yield from self._runners[slot].turns(request)
            drop_contents(request)
        result.node = self._node
        return result

    def _give_up(self, slot: str, answer: WorkerResult | WorkerLost) -> None:
        """Never returns: the driver ends the trainer once it has the answer."""
        self._stacks.begin_turn(None)
        if isinstance(answer, WorkerResult) and answer.failure and self._size > 1:
            if _BROKEN_LINK.match(answer.failure.message):
                answer = WorkerLost(
                    f"its workers lost their connection ({answer.failure.message:.200})", True
                )
            elif self._rank:
                # Its checkpoint and its weights are with the first worker.
                answer.evaluation = None
        if isinstance(answer, WorkerResult):
            self._outbox.send(slot, answer, self._requests[slot].trial_id, is_fatal=True)
        else:
            self._outbox.send_now(slot, FatalWorkerError(answer))
        ray.get(self._broker.take.remote(self._name, -1))


def _join_slot(context: WorkerContext, slot: str, rank: int) -> torch.device:
    """Make torch's default process group hold this slot's workers, listening on the node's address only."""
    device, size = torch.device("cpu"), context.scaling.workers
    if context.gpus_per_worker:
        from ray.train.torch import get_device

        use_all_queues()
        if not torch.cuda.is_available():
            raise RuntimeError(
                f"torch {torch.__version__} cannot use the GPU of {socket.gethostname()}: "
                f"{why_no_cuda() or 'install a CUDA build there'}, or set scaling.gpus_per_worker=0"
            )
        device = get_device()
        torch.cuda.set_device(device)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if size > 1:
        host = ray.util.get_node_ip_address()
        if rank == 0:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, 0), family=family)
            port = listener.getsockname()[1]
            context.broker.post.remote(slot, range(1, size), (host, port))
            # In torch 2.6, libuv's server cannot take over a socket.
            store = dist.TCPStore(host, port, size, True, master_listen_fd=listener.detach(), use_libuv=False)
        else:
            first_host, port = ray.get(context.broker.take.remote(slot, rank))
            store = dist.TCPStore(first_host, port, size)
        if interface := _interface_of(host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        # NCCL refuses two ranks on one GPU.
        backend = "nccl" if context.gpus_per_worker >= 1 else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
    return device


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(e.address == host for e in entries)), None)
