"""What the processes of a family's trials do, from the first import to the runner."""

import os
import re
import socket
from dataclasses import dataclass
from functools import cache

import torch

from raytrain.config.trees import Tree
from raytrain.data.batch_schedule import EvaluationGrid
from raytrain.errors import Failure
from raytrain.model.user_code import UserCode
from raytrain.trainables.device import use_all_queues, why_no_cuda
from raytrain.trainables.family import PRELOAD
from raytrain.trainables.family.process import TrialProcess
from raytrain.trainables.family.runner import FamilyRunner
from raytrain.trainables.protocol import Runner, Worker, Workload
from raytrain.training.distributed import torch_threads

# torch divides an operation among its threads from 2**15 elements on.
_PARALLEL_ELEMENTS = 2**17
_FORK_ERROR = re.compile("fork|initialization")


@dataclass(frozen=True)
class FamilyWorkload(Workload):
    code: UserCode
    grid: EvaluationGrid | None = None
    # With several workers, `load_data` may ask torch's process group for its rank, and only a child has that.
    has_data: bool = True

    preload, runs_users_code, is_echoed = PRELOAD, True, True

    def load_code(self, worker: Worker, config: Tree) -> None:
        _this_process().config_of(config, self.code, worker.files)

    def load_data(self, worker: Worker, config: Tree) -> set[str]:
        process = _this_process()
        process.load(process.config_of(config, self.code, worker.files), worker.files)
        return process.data.keys | {"data.cache"}

    def probe(self) -> None:
        with torch_threads(2):
            torch.ones(_PARALLEL_ELEMENTS).exp().sum()
        torch.ones((), requires_grad=True).exp().backward()

    def start_device(self, worker: Worker) -> None:
        _this_process()
        if worker.has_gpu:
            gpu = torch.get_device_module(device := torch.device(worker.device))
            if not gpu.is_available():
                raise RuntimeError(
                    f"torch {torch.__version__} cannot use the GPU of {socket.gethostname()}: "
                    f"{why_no_cuda() or 'install a CUDA build there'}, or set scaling.gpus_per_worker=0"
                )
            gpu.set_device(device.index or 0)
            # A product makes the context, and cuBLAS's handle too.
            (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).cpu()

    def fork_error(self, failure: Failure) -> str | None:
        is_fork_error = _FORK_ERROR.search(failure.message)
        return "your code has started CUDA, which a forked process cannot use" if is_fork_error else None

    def can_share(self, worker: Worker) -> bool:
        """Only a GPU has captured steps."""
        return worker.has_gpu

    def runner(self, worker: Worker) -> Runner:
        torch.set_num_threads(worker.threads)
        return FamilyRunner(worker, self.code, _this_process(), self.grid)


@cache
def _this_process() -> TrialProcess:
    use_all_queues()
    # Without this, asking whether there is a GPU would start CUDA in a parent.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return TrialProcess()
