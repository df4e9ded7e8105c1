"""The GPU, through torch's device-neutral interface, so that tests can put a simulated one in its place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from raytrain import seeds
from raytrain.config.schema import ScalingConfig

# `torch.accelerator` would also choose Apple's and Intel's GPUs, on which nothing here has run.
GPU_TYPE = "cuda"
_SPARE_SHARE = 0.25


def available_gpu() -> torch.device | None:
    return torch.device(GPU_TYPE) if torch.get_device_module(GPU_TYPE).is_available() else None


def available_device(scaling: ScalingConfig) -> torch.device:
    """The device of a process outside Ray: a GPU if there is one and the config allows it."""
    return (scaling.gpus_per_worker != 0 and available_gpu()) or torch.device("cpu")


def memory_bytes(gpu: torch.device) -> int:
    return torch.get_device_module(gpu).get_device_properties(gpu).total_memory


def backup_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The copies stay on a GPU that has plenty of room, and else go to the CPU."""
    gpu = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    has_room = gpu and sum(tensor.nbytes for tensor in tensors) < _SPARE_SHARE * (
        memory_bytes(gpu) - torch.get_device_module(gpu).max_memory_allocated(gpu)
    )
    return [tensor.detach().to(tensor.device if has_room else "cpu", copy=True) for tensor in tensors]


def is_broken(device: torch.device) -> bool:
    """After a failed assertion in a kernel, a GPU stays in error until the process ends."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError:
        return True
    return False


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were, the device's too."""
    gpus = [] if device.type == "cpu" else [device]
    with seeds.globals_kept(), torch.random.fork_rng(gpus, device_type=GPU_TYPE):
        yield
