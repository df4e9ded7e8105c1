"""The state of the simulated GPU, and the part of `torch.cuda`'s interface that raytrain uses."""

import ctypes
import itertools
import warnings
from collections import Counter
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _DummyBackendModule

NAME = "simgpu"
# It has "kernels", "replays", "uploads", "waits" of the host for the device, and "downloaded bytes".
COUNTS = Counter()
_MEMORY_BYTES = 16 * 2**30


class _Generator:
    """As on CUDA, its state is an object that others can share."""

    def __init__(self, state=None):
        self.state = state or SimpleNamespace(source=torch.Generator(), is_capturing=False)

    def manual_seed(self, seed):
        self.state.source.manual_seed(seed)

    def clone_state(self):
        return _Generator(SimpleNamespace(source=self.state.source.clone_state(), is_capturing=False))

    def graphsafe_get_state(self):
        return _Generator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state

    def drawing(self, kernel):
        with torch.random.fork_rng([], device_type="cpu"):
            torch.set_rng_state(self.state.source.get_state())
            result = kernel()
            self.state.source.set_state(torch.get_rng_state())
        return result


class _Stream:
    """Every kernel has ended when its call returns, so nothing needs ordering."""

    def __init__(self, pointer=0, device=None):
        self.cuda_stream, self.destroyed_graphs = pointer, 0

    def synchronize(self):
        CARD.wait()

    def record_event(self):
        return object()

    def wait_event(self, event):
        return


class _Graph:
    """Replays the same kernels on the same memory, with none of the Python."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._stream, self._generator = CARD.current_stream(), CARD.generator.graphsafe_get_state()
        if not self._stream.cuda_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._calls, self._before, self.is_void = [], {}, False
        self._random_state, self._destroyed = CARD.get_rng_state(), self._stream.destroyed_graphs
        CARD.capturing, self._generator.state.is_capturing = self, True

    def record(self, kernel, tensors, is_random):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.nbytes() and storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()
        result = self._generator.drawing(kernel) if is_random else kernel()
        self._calls.append((kernel, is_random, tree_leaves(result)))
        return result

    def capture_end(self):
        # A real capture runs no kernel.
        for storage, before in self._before.values():
            storage.copy_(before)
        CARD.capturing, self._before = None, {}
        CARD.set_rng_state(self._random_state)
        if self.is_void:
            # In torch 2.11, the generator's state then stays in the capture.
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._generator.state.is_capturing = False

    def replay(self):
        # In torch 2.13, destroying a graph frees the cuBLAS workspace of its stream.
        assert self._destroyed == self._stream.destroyed_graphs, "another graph of this stream was destroyed"
        COUNTS["replays"] += 1
        for kernel, is_random, recorded in self._calls:
            result = self._generator.drawing(kernel) if is_random else kernel()
            for old, new in zip(recorded, tree_leaves(result), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def __del__(self):
        self._stream.destroyed_graphs += 1


class _Card(ModuleType, _DummyBackendModule):
    """What `torch.simgpu` is. It has no memory to manage, so tests set `used_bytes`."""

    CUDAGraph, ExternalStream = _Graph, _Stream

    def __init__(self):
        super().__init__(NAME)
        self.generator, self.capturing, self.used_bytes, self.is_broken = _Generator(), None, 0, False
        self.default_generators = (self.generator,)
        self._stream, self._sync_debug_mode, self._pointers = _Stream(), 0, itertools.count(1)

    def launch(self, kernel, tensors, is_random):
        self._raise_if_broken()
        COUNTS["kernels"] += 1
        if self.capturing:
            return self.capturing.record(kernel, tensors, is_random)
        if is_random and self.generator.state.is_capturing:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        try:
            return self.generator.drawing(kernel) if is_random else kernel()
        except IndexError as error:
            self.is_broken = True
            raise RuntimeError("CUDA error: device-side assert triggered") from error

    def wait(self):
        self._raise_if_broken()
        self._void_capture()
        COUNTS["waits"] += 1
        if self._sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def upload(self):
        self._void_capture()
        COUNTS["uploads"] += 1

    def _raise_if_broken(self):
        if self.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def _void_capture(self):
        if self.capturing:
            self.capturing.is_void = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def set_device(self, index):
        assert index == 0

    def synchronize(self, device=None):
        self.wait()

    def is_current_stream_capturing(self):
        return bool(self.capturing)

    def get_sync_debug_mode(self):
        return self._sync_debug_mode

    def set_sync_debug_mode(self, mode):
        self._sync_debug_mode = mode

    def current_stream(self, device=None):
        return self._stream

    @contextmanager
    def stream(self, stream):
        before, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = before

    def cudart(self):
        def create(address):
            ctypes.c_void_p.from_address(address).value = next(self._pointers)

        return SimpleNamespace(cudaStreamCreate=create)

    def check_error(self, status):
        assert not status

    def graph_pool_handle(self):
        return 0, next(self._pointers)

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return self.generator.state.source.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.state.source.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_device_name(self, device=None):
        return "simulated"

    def get_device_properties(self, device=None):
        return SimpleNamespace(total_memory=_MEMORY_BYTES)

    def mem_get_info(self, device=None):
        return _MEMORY_BYTES - self.used_bytes, _MEMORY_BYTES

    def memory_reserved(self, device=None):
        return self.used_bytes

    max_memory_allocated = max_memory_reserved = memory_reserved

    def empty_cache(self):
        self.wait()

    def reset_peak_memory_stats(self, device=None):
        return


CARD = _Card()
