"""The function that each `TorchTrainer` worker runs: it serves one trial after another until dismissed."""

import os
import re
import socket
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist

from raytrain.cluster.gauges import Gauges
from raytrain.cluster.parcels import pack, unpack
from raytrain.cluster.pool import Breakdown, Lost
from raytrain.cluster.shipping import Depot
from raytrain.config.schema import ScalingConfig
from raytrain.errors import Failure
from raytrain.families.own_code import OwnCode
from raytrain.training.orders import Examination, Order, Outcome
from raytrain.training.ranks import Ranks
from raytrain.training.runner import Runner

# How torch's collectives fail when another rank has died.
_BROKEN_LINK = re.compile(r"Dist(Backend|Network)Error|RuntimeError: .*(gloo/transport|NCCL communicator)")


@dataclass(frozen=True)
class Posting:
    """What all workers of a sweep are told at their start."""

    mailbox: Any
    scaling: ScalingConfig
    gpus_per_worker: float
    code: OwnCode
    working_folder: Path
    sweep: str


def serve(posting: Posting, slots: list[str]) -> None:
    index, rank = divmod(ray.train.get_context().get_world_rank(), posting.scaling.workers)
    slot, mailbox = slots[index], posting.mailbox
    with suppress(OSError):
        os.chdir(posting.working_folder)
    torch.set_num_threads(posting.scaling.threads)
    ranks = _join_slot(posting, slot, rank)
    runner, depot, gauges = Runner(ranks), Depot(mailbox, posting.code), Gauges(posting.sweep)
    outcome = None
    while True:
        reply = mailbox.take.remote(slot, rank) if rank else mailbox.exchange.remote(slot, pack(outcome))
        outcome = None
        order: Order | Examination | None = unpack(ray.get(reply))
        if order is None:
            return
        try:
            if order.config:
                _show(f"{posting.sweep}/{order.trial_id}" + f"/rank{rank}" * (ranks.size > 1))
                order.config = depot.localised(order.config)
        except Exception as error:
            outcome = Outcome(failure=Failure.of(error))
        outcome = outcome or runner.run(order)
        if outcome.failure and not _can_go_on(ranks):
            is_cut_off = ranks.size > 1 and _BROKEN_LINK.match(outcome.failure.message)
            cut_off = Lost(f"its workers were cut off from each other ({outcome.failure.message:.200})", True)
            parcel = pack(Breakdown(cut_off if is_cut_off else outcome))
            ray.get(mailbox.answer.remote(slot, parcel))
            # The driver ends the trainer once it has the outcome, which lives only as long as this worker.
            ray.get(mailbox.take.remote(slot, -1))
        if rank == 0 and isinstance(order, Order):
            gauges.update(order.trial_id, outcome)
        # An order may hold a checkpoint.
        del order


def _show(task: str) -> None:
    """The dashboard lists a worker under its process title, of which it shows the first word."""
    # Ray would put its own title back at the controller's next poll.
    ray._private.worker._changeproctitle = lambda title, next_title: nullcontext()
    ray._raylet.setproctitle(f"ray::{task}".replace(" ", "_"))
    print(f"raytrain: on {task}")


def _can_go_on(ranks: Ranks) -> bool:
    """After an exception, other ranks may wait for ever in a collective, and a GPU may stay in error."""
    if ranks.size == 1 and ranks.device.type == "cuda":
        try:
            torch.cuda.synchronize(ranks.device)
        except RuntimeError:
            return False
    return ranks.size == 1


def _join_slot(posting: Posting, slot: str, rank: int) -> Ranks:
    """Make torch's default process group hold this slot's workers, listening on the node's address only."""
    device, size = torch.device("cpu"), posting.scaling.workers
    if posting.gpus_per_worker:
        from ray.train.torch import get_device

        if not torch.cuda.is_available():
            raise RuntimeError(
                f"torch {torch.__version__} cannot use the GPU of {socket.gethostname()}: "
                "install a CUDA build there, or set scaling.gpus_per_worker=0"
            )
        device = get_device()
        torch.cuda.set_device(device)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if size > 1:
        host = ray.util.get_node_ip_address()
        if rank == 0:
            listener = socket.create_server(
                (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
            port = listener.getsockname()[1]
            posting.mailbox.post.remote(slot, range(1, size), (host, port))
            store = dist.TCPStore(host, port, size, is_master=True, master_listen_fd=listener.detach())
        else:
            first_host, port = ray.get(posting.mailbox.take.remote(slot, rank))
            store = dist.TCPStore(first_host, port, size)
        if interface := _interface_of(host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        # NCCL refuses two ranks on one GPU.
        backend = "nccl" if posting.gpus_per_worker >= 1 else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return Ranks(rank, size, device)


def _interface_of(host: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(e.address == host for e in entries)), None)
