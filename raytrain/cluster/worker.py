"""What each `TorchTrainer` worker runs: it serves one trial after another, until told to return."""

import os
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
from raytrain.cluster.broker import deserialize, serialize
from raytrain.cluster.file_cache import NodeFileCache
from raytrain.cluster.gauges import Gauges
from raytrain.cluster.pool import FatalWorkerError, WorkerLost
from raytrain.cluster.stacks import reporting_stack
from raytrain.config.schema import ScalingConfig
from raytrain.state.messages import StartRequest, TestRequest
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


def serve(context: WorkerContext, slots: list[str]) -> None:
    size, broker = context.scaling.workers, context.broker
    index, rank = divmod(ray.train.get_context().get_world_rank(), size)
    slot = slots[index]
    with suppress(OSError):
        os.chdir(context.working_folder)
    device = _join_slot(context, slot, rank)
    runner = context.make_runner(
        Worker(rank, size, str(device), context.scaling.threads, NodeFileCache(broker))
    )
    gauges, result = Gauges(context.sweep), None
    while True:
        reply = broker.take.remote(slot, rank) if rank else broker.exchange.remote(slot, serialize(result))
        result = None
        if (request := deserialize(ray.get(reply))) is None:
            return
        if isinstance(request, StartRequest | TestRequest):
            task = f"{context.sweep}/{request.trial_id}" + (f"/rank{rank}" if size > 1 else "")
            ray_compat.set_process_title(f"ray::{task}".replace(" ", "_"))
            print(f"raytrain: on {task}")
        with reporting_stack(lambda stack: rank or broker.answer.remote(slot, serialize(stack))):
            result = runner.run(request)
        if result.failure and not _can_go_on(size, device):
            is_cut_off = size > 1 and _BROKEN_LINK.match(result.failure.message)
            lost = WorkerLost(f"its workers lost their connection ({result.failure.message:.200})", True)
            ray.get(broker.answer.remote(slot, serialize(FatalWorkerError(lost if is_cut_off else result))))
            # The driver ends the trainer once it has the result, which lives only as long as this worker.
            ray.get(broker.take.remote(slot, -1))
        if rank == 0 and not isinstance(request, TestRequest):
            gauges.update(request.trial_id, result)
        # A request may hold a checkpoint.
        del request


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
