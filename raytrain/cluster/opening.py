"""Opening a pool of slots on a Ray cluster."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from ray.train.v2._internal.state.state_actor import get_or_create_state_actor

from raytrain.cluster.autoscaler import growth
from raytrain.cluster.capacity import Capacity, fit
from raytrain.cluster.connecting import connected, on_this_node
from raytrain.cluster.mailbox import Mailbox
from raytrain.cluster.ray_pool import RayPool
from raytrain.cluster.site import Site, present_nodes
from raytrain.cluster.worker import Posting
from raytrain.config.schema import ScalingConfig
from raytrain.errors import require
from raytrain.families.own_code import OwnCode
from raytrain.results.progress import say
from raytrain.results.storage import Folder

# Each crew keeps a controller process on the driver's node. Beyond this many slots, crews grow instead.
CREWS = 8


@contextmanager
def ray_pool(
    scaling: ScalingConfig, code: OwnCode, address: str | None, concurrency: int | None, folder: Folder
) -> Iterator[RayPool]:
    with connected(address, folder) as is_private:
        capacity = _capacity(scaling, is_private)
        if concurrency and concurrency > (slots := capacity.slots_at_most(present_nodes())):
            say(f"Warning: --concurrency is {concurrency}, but only {slots} fit at once")
        # A controller waits for the actor that lists Train's runs. This way the two start side by side.
        get_or_create_state_actor()
        mailbox = on_this_node(Mailbox, max_concurrency=100_000).remote()
        site = Site(Posting(mailbox, scaling, capacity.per_worker["GPU"], code, Path.cwd(), folder.name))
        # One machine starts sooner with one trainer. On many, a lost node should take few slots with it.
        crews = 1 if is_private and scaling.workers == 1 else CREWS
        name = f"{folder.name}-{uuid.uuid4().hex[:6]}"
        pool = RayPool(site, name, capacity, concurrency, crews, scaling.wait_seconds)
        try:
            yield pool
        finally:
            pool.close(is_in_haste=is_private)


def _capacity(scaling: ScalingConfig, is_private: bool) -> Capacity:
    if not is_private:
        return fit(scaling, present_nodes(), *growth())
    # Ray also counts GPUs that this torch cannot use: Apple's, or any beside a CPU build.
    has_cuda = torch.cuda.is_available()
    if scaling.gpus_per_worker is None and not has_cuda:
        scaling = replace(scaling, gpus_per_worker=0.0)
    capacity = fit(scaling, present_nodes())
    require(
        has_cuda or not scaling.gpus_per_worker,
        f"scaling.gpus_per_worker is {scaling.gpus_per_worker}, but torch {torch.__version__} can use no GPU",
    )
    return capacity
