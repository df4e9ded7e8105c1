"""The operations that a step runs, in a form that tells whether another step runs the very same."""

import sys
import sysconfig
import warnings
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
    f"{sysconfig.get_path('stdlib')}/warnings",
)
_WAITS = "reads a value from the device"
_SYNC_WARNING = "called a synchronizing CUDA operation"
_aten = torch.ops.aten


@dataclass
class Trace:
    # Only the model's own operations are listed, each with its arguments and its line of code.
    # The gradients follow from these, and the optimizers' operations differ with a trial's settings.
    operations: list[tuple[str, str]] = field(default_factory=list)
    # The obstacle is the first thing in the whole step that a graph cannot hold, with its line.
    obstacle: str | None = None
    # The whole step launches about this many kernels.
    kernels: int = 0

    def difference(self, other: "Trace") -> str | None:
        for ours, theirs in zip_longest(self.operations, other.operations, fillvalue=("", "")):
            if ours[0] != theirs[0]:
                return f"{ours[1] or theirs[1]} does not run the same operations in each step"
        return None

    def note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or f"{_models_line() or 'the step'} {obstacle}"


@dataclass
class Writes:
    """The tensors from outside the step that the model's own code writes to, the last write first."""

    tensors: list[Tensor] = field(default_factory=list)
    before: list[Tensor] = field(default_factory=list)


def _models_line() -> str:
    frame: Any = sys._getframe(1)
    # What lies above the step is its caller.
    while frame and not (file := frame.f_code.co_filename).endswith("training/step.py"):
        if not file.startswith(_NOT_THE_MODEL):
            return f"{file.rpartition('/')[2]}, line {frame.f_lineno}"
        frame = frame.f_back
    return ""


class _Operations(TorchDispatchMode):
    def __init__(self, trace: Trace, addresses: dict[int, int]) -> None:
        super().__init__()
        self._trace, self._addresses, self.writes = trace, addresses, Writes()
        # The storage at each address was made after this many of the model's operations.
        self._made: dict[int, int] = {}

    def __torch_dispatch__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        arguments = leaves([positional, named or {}])
        # torch detaches a tensor or not depending on who else holds it, which computes nothing.
        is_ignored = function.namespace == "profiler" or function is _aten.detach.default
        inputs = [each for each in arguments if isinstance(each, Tensor)]
        line = "" if is_ignored else _models_line()
        for tensor in _written_by(function, positional, named or {}) if line else ():
            if tensor.layout == torch.strided and _address(tensor) not in self._made:
                self.writes.tensors.insert(0, tensor.detach())
                self.writes.before.insert(0, tensor.detach().clone())
        result = function(*positional, **named or {})
        if is_ignored or self._trace.obstacle:
            return result
        outputs = [each for each in leaves(result) if isinstance(each, Tensor)]
        if obstacle := _obstacle(function, inputs, outputs):
            self._trace.note(obstacle)
            return result
        self._trace.kernels += not function.is_view
        if line:
            described = [self._describe(each) if isinstance(each, Tensor) else each for each in arguments]
            self._trace.operations.append((f"{function}{described}", line))
        for address in set(map(_address, outputs)) - set(map(_address, inputs)):
            self._made[address] = len(self._trace.operations)
        return result

    def _describe(self, tensor: Tensor) -> tuple:
        if tensor.is_cpu:
            return tensor.dtype, tensor.item()
        # A storage that the step has not made must be the same one in each step.
        source = self._made.get(address := _address(tensor))
        kept = self._addresses.setdefault(address, len(self._addresses)) if source is None else None
        return source, kept, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _written_by(function: Any, positional: Any, named: dict[str, Any]) -> list[Tensor]:
    if torch.Tag.inplace_view in function.tags:
        return []
    written = [
        positional[number] if number < len(positional) else named.get(argument.name)
        for number, argument in enumerate(function._schema.arguments)
        # The schemas of batch norm do not tell that it updates its statistics.
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_")
    ]
    return [each for each in leaves(written) if isinstance(each, Tensor)]


def _obstacle(function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> str | None:
    tensors, tags = inputs + outputs, function.tags
    if any(tensor.layout != torch.strided for tensor in tensors):
        return "uses a sparse tensor"
    if all(tensor.is_cpu and not tensor.ndim for tensor in tensors):
        # Such scalars are constants to a graph, like Python's numbers.
        return "draws on the CPU" if torch.Tag.nondeterministic_seeded in tags else None
    if function is _aten.lift_fresh.default:
        return "makes a tensor from Python values"
    if all(tensor.is_cpu for tensor in tensors):
        return "computes on the CPU"
    # Indexing has this tag for the sake of masks alone.
    is_plain_index = function is _aten.index.Tensor and all(t.dtype != torch.bool for t in inputs[1:])
    if torch.Tag.data_dependent_output in tags or (
        torch.Tag.dynamic_output_shape in tags and not is_plain_index
    ):
        return _WAITS
    # Outside a capture, attention leaves the seed of its dropout on the CPU, even without dropout.
    if any(tensor.is_cpu for tensor in outputs) and "attention" not in function.name():
        return _WAITS
    is_copy = function in (_aten._to_copy.default, _aten.copy_.default)
    if any(tensor.is_cpu and (tensor.ndim or is_copy) for tensor in inputs):
        return "copies a tensor to the device"
    return None


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextmanager
def waits_noted(device: torch.device) -> Iterator[Trace]:
    """Some kernels wait inside, as `cholesky` does to check its input, which no operation shows."""
    gpu, trace, show = torch.get_device_module(device), Trace(), warnings.showwarning

    def note(message: Any, *details: Any) -> None:
        if _SYNC_WARNING in str(message):
            trace.note(_WAITS)
        else:
            show(message, *details)

    before = gpu.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = note  # type: ignore[assignment]
        gpu.set_sync_debug_mode("warn")
        try:
            yield trace
        finally:
            gpu.set_sync_debug_mode(before)


@contextmanager
def traced(device: torch.device, addresses: dict[int, int]) -> Iterator[tuple[Trace, Writes]]:
    """`addresses` numbers the storages as they turn up, so that equal trials have equal traces."""
    with waits_noted(device) as trace, _Operations(trace, addresses) as operations:
        yield trace, operations.writes


class DeviceUse(TorchFunctionMode):
    """Notices whether the code inside it has anything to do with a tensor on a GPU."""

    is_found = False

    def __torch_function__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        result = function(*positional, **named or {})
        for value in (*positional, *(named or {}).values(), result):
            for part in value if isinstance(value, list | tuple) else (value,):
                self.is_found |= isinstance(part, Tensor) and not part.is_cpu
        return result
