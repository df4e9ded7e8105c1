"""What the trials of one process share: the user's code, the data, and in a pack their captures."""

import inspect
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from raytrain.config.paths import input_paths, with_paths_moved
from raytrain.config.schema import Config
from raytrain.config.trees import Tree
from raytrain.model import user_modules
from raytrain.model.config import config_from
from raytrain.model.lookup import find_family
from raytrain.model.splits import DatasetCache, Splits
from raytrain.model.user_code import UserCode, relocate
from raytrain.trainables.device import use_all_queues, why_no_cuda
from raytrain.trainables.protocol import NodeFiles, PackFailure, Worker
from raytrain.training.capture.captured_step import SharedCaptures
from raytrain.training.capture.python_state import State, first_change, state_of
from raytrain.training.distributed import torch_threads
from raytrain.training.loop import Trainer

# torch divides an operation among its threads from 2**15 elements on.
_PARALLEL_ELEMENTS = 2**17


class TrialProcess:
    """The process that trains one trial, or a pack.

    A replayed step runs no Python. A constructor, `evaluate` and a dataset still do, so a pack lasts only as
    long as its process stays as its parent has left it.
    """

    def __init__(self) -> None:
        self.data, self.captures = DatasetCache(), SharedCaptures()
        # The loaded trials are keyed by their runner's identity. The count includes those that have ended.
        self.trainers: dict[int, Trainer] = {}
        self.trial_count = 0
        self._shared: dict[str, Any] = {}
        self._before: State = {}
        self._obstacle: str | None = None

    def probe(self) -> None:
        with torch_threads(2):
            torch.ones(_PARALLEL_ELEMENTS).exp().sum()
        torch.ones((), requires_grad=True).exp().backward()

    def start_device(self, worker: Worker) -> None:
        torch.set_num_threads(worker.threads)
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

    def config_of(self, values: Tree, code: UserCode, files: NodeFiles) -> Config:
        """The config with paths that are valid on this node, which may share no disk with the driver."""
        if root := code.root and files.code_root(code):
            user_modules.pin(root, code.files)
            values = values | {"family": relocate(values["family"], root)}
        return config_from(with_paths_moved(config_from(values), files.local_path))

    def load(self, config: Config, files: NodeFiles) -> Splits:
        files.download(input_paths(config).values())
        # A parent has one thread, and the data must come out the same where a child loads it.
        with torch_threads(1):
            return self.data.load(config)

    def begin_pack(self, config: Config, splits: Mapping[str, Any]) -> None:
        """Call before each trial of a pack is built."""
        if not self._before:
            modules = [*user_modules.loaded(), inspect.getmodule(find_family(config.family))]
            self._shared = {str(module.__file__): module for module in modules if module}
            self._shared |= {
                f"the split '{n}'": data for n, data in splits.items() if hasattr(data, "__dict__")
            }
            self._before = self._state()
        self.require_independence()

    def require_independence(self) -> None:
        """Call before any result leaves. Raises `PackFailure` if trials may have affected each other."""
        if not self._before:
            return
        if not all(each.is_captured and each.setup.loader.can_skip_steps for each in self.trainers.values()):
            self._obstacle = "a step is not captured, or its data comes from a stream or from loader workers"
        elif changed := first_change(self._before, self._state()):
            self._obstacle = f"a trial changes {changed}, which the others would see"
        if self._obstacle and self.trial_count > 1:
            raise PackFailure(self._obstacle, is_lasting=True)

    def _state(self) -> State:
        # Libraries set variables of their own when they are first used.
        variables = {name: value for name, value in os.environ.items() if user_modules.mention(name)}
        return (
            state_of(self._shared, _mark)
            | {f"the environment variable {name}": (value,) for name, value in variables.items()}
            | {"a global setting of torch": _torch_settings()}
        )


@cache
def this_process() -> TrialProcess:
    use_all_queues()
    # Without this variable, asking whether there is a GPU would start CUDA in a parent.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return TrialProcess()


def _mark(tensor: torch.Tensor) -> tuple:
    is_dense = tensor.layout == torch.strided and not tensor.is_inference()
    return tensor.requires_grad, is_dense and (tensor.data_ptr(), tensor._version)


def _torch_settings() -> tuple:
    cudnn, precision = torch.backends.cudnn, None
    # torch refuses to tell the precision once its two ways of setting that were mixed.
    with suppress(RuntimeError):
        precision = torch.get_float32_matmul_precision(), cudnn.allow_tf32
    defaults = torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()
    modes = torch.get_deterministic_debug_mode(), cudnn.enabled, cudnn.benchmark, cudnn.deterministic
    return precision, defaults, modes
