"""What `auto` decides: whether a step is worth capturing, and how many such trials share a GPU."""

import time
from typing import Any

import torch
from torch import Tensor

from raytrain.config.schema import ScalingConfig
from raytrain.data.batch_schedule import BatchSchedule

# The proof keeps two copies of the state on the CPU, and a step of a larger model is not held up by launches.
_LARGEST_STATE_BYTES = 2**30
# Between two evaluations, fewer steps would not repay the trace before each.
_FEWEST_STEPS = 20
# Kernels that end sooner than this leave most of a GPU idle, so those of other trials can run beside them.
_SMALL_KERNEL_SECONDS = 10e-6
# A larger pack gains little more, and leaves the search fewer results to learn from.
_PACK_SIZE = 16
_MEMORY_SHARE = 0.5
_TIMED_REPLAYS = 3


def is_worth_capturing(state: list[Tensor], schedule: BatchSchedule, scaling: ScalingConfig) -> bool:
    """Call after a step. A graph keeps that step's memory, beside what evaluations and checks need."""
    is_small = sum(t.nbytes for t in state) <= _LARGEST_STATE_BYTES and leaves_room(state[0].device, scaling)
    return is_small and schedule.total_steps >= _FEWEST_STEPS * schedule.evaluation_number(
        schedule.total_steps
    )


def has_small_kernels(graph: Any, kernels: int, device: torch.device, scaling: ScalingConfig) -> bool:
    """Times replays of the graph, so the caller must put the state back."""
    gpu, times = torch.get_device_module(device), []
    for _ in range(_TIMED_REPLAYS):
        gpu.synchronize(device)
        started = time.perf_counter()
        graph.replay()
        gpu.synchronize(device)
        times.append(time.perf_counter() - started)
    # Workers that share a GPU take turns on it.
    return min(times) * (scaling.gpus_per_worker or 1) < kernels * _SMALL_KERNEL_SECONDS


def fitting_pack_size(loaded_trials: int, device: torch.device, scaling: ScalingConfig) -> int:
    return max(int(min(loaded_trials * _room(device, scaling), _PACK_SIZE)), 1)


def leaves_room(device: torch.device, scaling: ScalingConfig) -> bool:
    return _room(device, scaling) >= 1


def _room(device: torch.device, scaling: ScalingConfig) -> float:
    """How often what this process holds fits into its part of the GPU."""
    gpu = torch.get_device_module(device)
    (free, _), held = gpu.mem_get_info(device), gpu.memory_reserved(device)
    return _MEMORY_SHARE * (scaling.gpus_per_worker or 1) * (free + held) / max(held, 1)
