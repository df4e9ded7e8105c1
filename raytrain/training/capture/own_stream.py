"""A trial's own CUDA stream, with its state of the GPU's generator and its graphs."""

import ctypes
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

# Streams are used again, since cuBLAS keeps a workspace for each one that it has ever seen.
_idle_streams: defaultdict[int, list[Any]] = defaultdict(list)


class OwnStream:
    """Separate streams let several trials run on one GPU at once, and capturing a graph needs one."""

    # After a failed capture, torch's allocators may still refer to that graph in any later capture.
    can_capture = True

    def __init__(self, device: torch.device) -> None:
        self._gpu = gpu = torch.get_device_module(device)
        self._index = index = gpu.current_device()
        self.stream = _idle_streams[index].pop() if _idle_streams[index] else _blocking_stream(gpu)
        # A replay reads its seed from the generator's state, which a neighbour would overwrite.
        self._generator = gpu.default_generators[index]
        self._state = self._generator.clone_state()
        self._graphs: list[Any] = []
        self._pool = gpu.graph_pool_handle()
        weakref.finalize(self, _give_back, self._graphs, _idle_streams[index], self.stream)

    def current(self) -> AbstractContextManager:
        self._generator.graphsafe_set_state(self._state)
        return self._gpu.stream(self.stream)

    def capture(self, function: Callable[[], Result]) -> tuple[Any, Result]:
        """Gives a graph that lives until `drop_graphs`, and the result that each replay writes into.

        `torch.cuda.graph` would wait for every stream, and empty the allocator's cache.
        """
        if not OwnStream.can_capture:
            raise RuntimeError("an earlier capture has failed in this process")
        graph, spare_state = self._gpu.CUDAGraph(), self._generator.clone_state()
        self._graphs.append(graph)
        with ExitStack() as stack:
            # The collector might free something of the GPU's, which would void the capture.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            # The graphs of a trial never run at once, so they share their memory. Other threads may go on.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            stack.callback(self._end_capture, graph, spare_state)
            result = function()
        return weakref.proxy(graph), result

    def _end_capture(self, graph: Any, spare_state: torch.Generator) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # torch 2.11 raises before it has taken the generator and the allocator out of the capture.
            OwnStream.can_capture, self._state = False, spare_state
            self._generator.graphsafe_set_state(spare_state)
            with suppress(AttributeError, RuntimeError):
                torch._C._cuda_endAllocateToPool(self._index, self._pool)
                torch._C._cuda_releasePool(self._index, self._pool)
            raise

    def drop_graphs(self) -> None:
        """All graphs go together, since destroying one frees the cuBLAS workspace that the others use."""
        self._graphs.clear()
        self._pool = self._gpu.graph_pool_handle()


def _blocking_stream(gpu: Any) -> Any:
    """Unlike torch's 32 streams, these are never shared, and keep in order with the default stream.

    Hand-written kernels often run on that one, and would otherwise race with the rest of their step.
    """
    pointer = ctypes.c_void_p()
    gpu.check_error(gpu.cudart().cudaStreamCreate(ctypes.addressof(pointer)))
    return gpu.ExternalStream(pointer.value)


def _give_back(graphs: list[Any], idle: list[Any], stream: Any) -> None:
    graphs.clear()
    idle.append(stream)
