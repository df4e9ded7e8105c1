"""The operations that a step runs, in a form that tells whether another step runs the very same."""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from raytrain.data.containers import leaves

_NOT_THE_MODEL = (
    *torch.__path__,
    str(Path(__file__).parents[1]),
    f"{sysconfig.get_path('stdlib')}/contextlib",
)
_WAITS = "reads a value from the device"


@dataclass
class Trace:
    # Each operation with its arguments, and the line of the model that called it.
    operations: list[tuple[str, str]] = field(default_factory=list)
    # The first thing that a graph cannot hold, with its line.
    obstacle: str | None = None

    def difference(self, other: "Trace") -> str | None:
        for ours, theirs in zip_longest(self.operations, other.operations, fillvalue=("", "")):
            if ours[0] != theirs[0]:
                return f"{ours[1] or theirs[1] or 'the step'} does not run the same operations in each step"
        return None

    def note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or f"{_models_line() or 'the step'} {obstacle}"


def _models_line() -> str:
    frame: Any = sys._getframe(1)
    # What lies above the step is its caller.
    while frame and not frame.f_code.co_filename.endswith("training/step.py"):
        if not frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
            return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
        frame = frame.f_back
    return ""


class _Operations(TorchDispatchMode):
    def __init__(self, trace: Trace, device: torch.device) -> None:
        super().__init__()
        self._trace, self._device = trace, device
        # By address, which operation has made a storage. Any other must be the same in each step.
        self._made: dict[int, int] = {}

    def __torch_dispatch__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        result = function(*positional, **named or {})
        # torch detaches a tensor or not depending on who else holds it, which computes nothing.
        if function.namespace == "profiler" or function is torch.ops.aten.detach.default:
            return result
        arguments = leaves([positional, named or {}])
        inputs, outputs = (
            [each for each in part if isinstance(each, Tensor)] for part in (arguments, leaves(result))
        )
        if obstacle := self._obstacle(function, inputs, outputs):
            self._trace.note(obstacle)
            return result
        if function is torch.ops.aten.lift_fresh.default:
            arguments, inputs = [repr(inputs[0].item())], []
        described = [self._describe(each) if isinstance(each, Tensor) else each for each in arguments]
        self._trace.operations.append((f"{function}{described}", _models_line()))
        for address in set(map(_address, outputs)) - set(map(_address, inputs)):
            self._made[address] = len(self._trace.operations)
        return result

    def _obstacle(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> str | None:
        tensors, tags = inputs + outputs, function.tags
        is_on_device = any(tensor.device.type == self._device.type for tensor in tensors)
        if any(tensor.layout != torch.strided for tensor in tensors):
            return "uses a sparse tensor"
        if function is torch.ops.aten.lift_fresh.default:
            return "makes a tensor from Python values" if inputs[0].ndim or not inputs[0].is_cpu else None
        # Indexing has this tag for the sake of masks alone.
        is_plain_index = function is torch.ops.aten.index.Tensor and all(
            t.dtype != torch.bool for t in inputs[1:]
        )
        if torch.Tag.data_dependent_output in tags or (
            torch.Tag.dynamic_output_shape in tags and not is_plain_index
        ):
            return _WAITS
        # Outside a capture, attention returns the seed of its dropout on the CPU, even without dropout.
        if "attention" in function.name():
            outputs = [tensor for tensor in outputs if tensor.ndim]
        if not is_on_device or any(tensor.device.type != self._device.type for tensor in outputs):
            return "computes on the CPU"
        is_copy = function in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        if any(tensor.device.type != self._device.type and (tensor.ndim or is_copy) for tensor in inputs):
            return "copies a tensor to the device"
        return None

    def _describe(self, tensor: Tensor) -> tuple:
        source = self._made.get(address := _address(tensor), hex(address))
        return source, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Conversions(TorchFunctionMode):
    """On a CPU these are no operations."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__):
            self._trace.note(_WAITS)
        return function(*positional, **named or {})


@contextmanager
def traced(device: torch.device) -> Iterator[Trace]:
    trace = Trace()
    with _Conversions(trace), _Operations(trace, device):
        yield trace
