"""What each `TorchTrainer` worker runs: it serves one trial after another, until told to return."""

import os
import pickle
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist

from raytrain.cluster import ray_compat
from raytrain.cluster.file_cache import NodeFileCache
from raytrain.cluster.gauges import Gauges
from raytrain.cluster.outbox import Outbox
from raytrain.cluster.pool import FatalWorkerError, Halt, Ready, WorkerLost
from raytrain.cluster.stacks import reporting_stack
from raytrain.cluster.worker_store import FolderProbe, WorkerStore
from raytrain.config.schema import ScalingConfig
from raytrain.state.messages import Request, StartRequest, TestRequest, TrainRequest, WorkerResult
from raytrain.state.transfer import drop_contents, load_files
from raytrain.trainables.device import why_no_cuda
from raytrain.trainables.protocol import Runner, Worker

# Ranks wait for each other through evaluations and copies of data. A hang is for --trial-timeout to end.
_COLLECTIVE_TIMEOUT = timedelta(days=7)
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


def serve(context: WorkerContext, slots: list[str]) -> None:
    index, rank = divmod(ray.train.get_context().get_world_rank(), context.scaling.workers)
    with suppress(OSError):
        os.chdir(context.working_folder)
    _Server(context, slots[index], rank).serve()


class _Server:
    """One worker. The first of a slot speaks for it, and tells the others what to run."""

    def __init__(self, context: WorkerContext, slot: str, rank: int) -> None:
        self._broker, self._sweep, self._slot, self._rank = context.broker, context.sweep, slot, rank
        self._size, self._node = context.scaling.workers, ray.get_runtime_context().get_node_id()
        self._store = WorkerStore(context.broker, context.probe)
        self._outbox = Outbox(context.broker, slot, self._store)
        self._device = _join_slot(context, slot, rank)
        files, threads = NodeFileCache(context.broker), context.scaling.threads
        self._runner = context.make_runner(Worker(rank, self._size, str(self._device), threads, files))
        self._gauges = Gauges(context.sweep)

    def serve(self) -> None:
        if not self._rank:
            self._outbox.send_now(Ready(self._node))
        incoming = self._broker.take.remote(self._slot, self._rank)
        while (message := pickle.loads(ray.get(incoming))) is not None:
            incoming = self._broker.take.remote(self._slot, self._rank)
            request = None if isinstance(message, Halt) else message
            while request:
                with reporting_stack(lambda stack: None if self._rank else self._outbox.send_now(stack)):
                    request = self._answer(request, incoming)

    def _answer(self, request: Request, incoming: ray.ObjectRef) -> Request | None:
        """Gives the request to go on with, unless a message from the driver has come in."""
        result = self._run(request)
        result.node = self._node
        if result.failure and not _can_go_on(self._size, self._device):
            self._give_up(result, request.trial_id)
        if self._rank:
            return None
        following = None
        if isinstance(request, TrainRequest):
            self._gauges.update(request.trial_id, result)
            following = None if ray.wait([incoming], timeout=0)[0] else request.following(result)
        result.goes_on = following is not None
        self._outbox.send(result, request.trial_id)
        return following

    def _run(self, request: Request) -> WorkerResult:
        if isinstance(request, StartRequest | TestRequest):
            task = f"{self._sweep}/{request.trial_id}" + (f"/rank{self._rank}" if self._size > 1 else "")
            ray_compat.set_process_title(f"ray::{task}".replace(" ", "_"))
            print(f"raytrain: on {task}")
        without_contents = pickle.dumps(request)
        if refusal := load_files(request, self._store):
            if self._rank:
                self._give_up(WorkerLost("one of its workers could not read the checkpoint", True))
            return refusal
        if self._size > 1 and not self._rank:
            ray.get(self._broker.post.remote(self._slot, range(1, self._size), without_contents))
        result = self._runner.run(request)
        drop_contents(request)
        return result

    def _give_up(self, answer: WorkerResult | WorkerLost, trial_id: str = "") -> None:
        """Never returns: the driver ends the trainer once it has the answer."""
        if isinstance(answer, WorkerResult) and answer.failure and self._size > 1:
            if _BROKEN_LINK.match(answer.failure.message):
                answer = WorkerLost(
                    f"its workers lost their connection ({answer.failure.message:.200})", True
                )
            elif self._rank:
                # Its checkpoint and its weights are with the first worker.
                answer.evaluation = None
        if isinstance(answer, WorkerResult):
            self._outbox.send(answer, trial_id, is_fatal=True)
        else:
            self._outbox.send_now(FatalWorkerError(answer))
        ray.get(self._broker.take.remote(self._slot, -1))


def _can_go_on(size: int, device: torch.device) -> bool:
    """After an exception, other ranks may wait for ever in a collective, and a GPU may stay in error."""
    if size == 1 and device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return False
    return size == 1


def _join_slot(context: WorkerContext, slot: str, rank: int) -> torch.device:
    """Make torch's default process group hold this slot's workers, listening on the node's address only."""
    device, size = torch.device("cpu"), context.scaling.workers
    if context.gpus_per_worker:
        from ray.train.torch import get_device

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
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)
    return device


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(e.address == host for e in entries)), None)
