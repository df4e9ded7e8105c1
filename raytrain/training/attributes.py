"""The state that a family and its data keep in plain Python: counters, lists, tensors and generators.

A checkpoint holds what has changed since the family was built. The rest follows from the config, which a
clone or `train.changes` may have altered.
"""

import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from raytrain.config.paths import input_paths
from raytrain.config.schema import Config
from raytrain.config.trees import flatten, within
from raytrain.config.typed import plain
from raytrain.data.datasets import Data, is_stream
from raytrain.errors import is_users_file
from raytrain.model import user_modules

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SCALARS = (bool, int, float, str, bytes, type(None))
_COLLECTIONS = (list, tuple, set, deque)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
# These bound the time: for nesting, for the objects in a list, and for the values in an attribute.
_DEPTH, _MOST_OBJECTS, _MOST_VALUES = 5, 100, 100_000
# A larger list or array is compared only by its length, or by a sample.
_COMPARED_VALUES, _COMPARED_BYTES = 1000, 2**16
# What a dataset or a module gathers beyond this size is a cache, and would swell every checkpoint.
_LARGEST_SHARED_BYTES = 2**20
_ON_GPU = "is a tensor on the GPU"

# A checksum of the settings, and by holder and name each value with how it is restored.
Saved = dict[str, Any]


class Attributes:
    """Of the family's modules, the datasets, the user's modules and classes, and the objects in those."""

    def __init__(self, family: nn.Module, data: Mapping[str, Data], config: Config) -> None:
        paths, values = input_paths(config), flatten(plain(config))
        # A file lies at another path on each node.
        read = {
            k: v
            for k, v in values.items()
            if within(k, "model", "loss_weights") and not any(within(p, k) for p in paths)
        }
        self._settings = zlib.crc32(repr(sorted(read.items())).encode())
        self._holders: dict[str, Any] = {}
        self._generators: dict[str, Any] = {}
        self._seen: set[int] = set()
        # A stream has a position of its own, from which it is read again.
        self._seen.update(id(getattr(each, "dataset", each)) for each in data.values() if is_stream(each))
        modules = {f"self.{name}".rstrip("."): module for name, module in family.named_modules()}
        self._seen.update(map(id, modules.values()))
        for name, module in modules.items():
            self._add(name, module, _DEPTH)
        self._of_family = set(self._holders)
        for name, split in data.items():
            self._visit(f"data[{name!r}]", split.dataset if isinstance(split, DataLoader) else split, _DEPTH)
        for own in user_modules.loaded():
            self._add(f"{_name_of(own)}.py", own, _DEPTH)
        # The values are kept beside their marks, so that no other object can take over their identity.
        self._start = {
            name: {key: (value, _mark(value)) for key, value in _attributes(holder)}
            for name, holder in self._holders.items()
        }
        self._generator_marks = {name: _mark(_state_of(each)) for name, each in self._generators.items()}

    def _add(self, name: str, holder: Any, depth: int) -> None:
        self._holders[name] = holder
        for key, value in _attributes(holder):
            self._visit(f"{name}.{key}", value, depth - 1)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if not depth or isinstance(value, (*_SCALARS, Tensor, np.ndarray)) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._generators[name] = value
        elif isinstance(value, dict | list | tuple):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            for key, part in islice(parts, _MOST_OBJECTS):
                self._visit(f"{name}[{key!r}]", part, depth - 1)
        elif _is_own(value):
            self._add(name, value, depth)
        elif not isinstance(value, type | ModuleType | FunctionType | MethodType):
            # Setting some attributes of a library's object could break it, but its generators are safe.
            for key, part in list(getattr(value, "__dict__", {}).items()):
                if isinstance(part, (*_GENERATORS, list)):
                    self._visit(f"{name}.{key}", part, depth - 1)

    def changed(self) -> tuple[Saved, str | None]:
        """What to save, and the name of an attribute that is lost although it may matter."""
        states = {name: _state_of(each) for name, each in self._generators.items()}
        drawn = {n: ("generator", s) for n, s in states.items() if _mark(s) != self._generator_marks.get(n)}
        saved, lost = {"generators": drawn} if drawn else {}, None
        for name, holder in self._holders.items():
            start, limit = self._start[name], np.inf if name in self._of_family else _LARGEST_SHARED_BYTES
            new = {k: v for k, v in _attributes(holder) if k not in start or _mark(v) != start[k][1]}
            entries = {k: _entry(v, k in start and v is start[k][0], limit) for k, v in new.items()}
            if entries and all(entries.values()):
                saved[name] = {key: entry for key, entry in entries.items() if entry}
            # An output or a cache by itself is made again. Beside it, a flag such as `is_loaded` would lie.
            elif any(entries.values()) and (isinstance(holder, ModuleType) or _is_own(holder)):
                lost = f"{name}.{next(key for key, entry in entries.items() if not entry)}"
        return {"settings": self._settings, "values": saved} if saved else {}, lost

    def restore(self, saved: Saved, device: torch.device) -> None:
        for name, entries in saved.get("values", {}).items():
            for key, (how, value) in entries.items():
                if how == "generator" and key in self._generators:
                    _set_state(self._generators[key], value)
                    self._generator_marks.pop(key, None)
                elif name in self._holders:
                    # What is set on first use may be a memo of settings, which a clone has changed.
                    is_lazy = self._start[name].get(key, (None,))[0] is None
                    if saved["settings"] == self._settings or not is_lazy:
                        _set(self._holders[name], key, how, _on_devices(value, device))
                        # It stays in every later checkpoint.
                        self._start[name][key] = vars(self._holders[name])[key], None


def _attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    is_module = isinstance(holder, nn.Module)
    # torch's own layers keep their latest normalized weights in plain tensors.
    is_layer = is_module and type(holder).__module__.startswith("torch.")
    for key, value in list(vars(holder).items()):
        is_torchs = is_module and (key in _OF_EVERY_MODULE or (is_layer and not isinstance(value, _SCALARS)))
        if not (is_torchs or str(key).startswith(("__", "_raytrain", "_abc_"))):
            yield key, value


def _name_of(module: ModuleType) -> str:
    """A family's file has a name that depends on where it lies."""
    return Path(str(module.__file__)).stem if "__raytrain_file__" in vars(module) else module.__name__


def _is_own(value: Any) -> bool:
    kind = value if isinstance(value, type) else type(value)
    is_users = is_users_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<")
    return hasattr(value, "__dict__") and (is_users or isinstance(value, Dataset | SimpleNamespace))


def _mark(value: Any, depth: int = _DEPTH) -> Any:
    """It changes with the value, and reads nothing from a GPU."""
    if isinstance(value, (*_SCALARS, np.generic)):
        return type(value), value if value == value else "nan"
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        is_read = value.is_cpu and value.layout == torch.strided and value.nbytes <= _COMPARED_BYTES
        if is_read and value.is_contiguous():
            return value.shape, zlib.crc32(
                value.detach().resolve_conj().reshape(-1).view(torch.uint8).numpy().data
            )
        return id(value), value.is_inference() or value._version
    if type(value) is np.ndarray and not value.dtype.hasobject:
        # Of a large array, a sample is read.
        return value.shape, zlib.crc32(value.flat[:: value.nbytes // _COMPARED_BYTES + 1].tobytes())
    if isinstance(value, (dict, *_COLLECTIONS)):
        parts = dict.items(value) if isinstance(value, dict) else value
        is_read = depth > 0 and len(value) <= _COMPARED_VALUES
        return len(value), [_mark(part, depth - 1) for part in parts] if is_read else id(value)
    return id(value)


def _entry(value: Any, is_same_object: bool, limit_bytes: float) -> tuple[str, Any] | None:
    """None if a checkpoint cannot hold it. What was changed in place is restored in place."""
    is_in_place = is_same_object and isinstance(value, dict | list | set | deque | Tensor | np.ndarray)
    sizes: list[int] = []
    try:
        copy = _plain(dict(value) if is_in_place and isinstance(value, dict) else value, sizes)
    except (TypeError, RecursionError):
        return None
    return ("in place" if is_in_place else "new", copy) if sum(sizes) <= limit_bytes else None


def _plain(value: Any, sizes: list[int]) -> Any:
    """A copy in which each tensor stands beside whether it is on a GPU. Raises `TypeError`."""
    sizes.append(getattr(value, "nbytes", 0) if isinstance(value, Tensor | np.ndarray) else 8)
    if len(sizes) > _MOST_VALUES:
        raise TypeError
    if type(value) in _SCALARS or (isinstance(value, np.generic | np.ndarray) and not value.dtype.hasobject):
        return value
    if type(value) is Tensor and value.layout == torch.strided:
        return {_ON_GPU: not value.is_cpu, "values": value.detach()}
    if type(value) is dict:
        return {_plain(key, sizes): _plain(part, sizes) for key, part in value.items()}
    if type(value) in _COLLECTIONS:
        parts = (_plain(part, sizes) for part in value)
        return deque(parts, value.maxlen) if isinstance(value, deque) else type(value)(parts)
    raise TypeError


def _on_devices(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        if _ON_GPU in value:
            return value["values"].to(device if value[_ON_GPU] else "cpu")
        return {key: _on_devices(part, device) for key, part in value.items()}
    if isinstance(value, _COLLECTIONS):
        parts = (_on_devices(part, device) for part in value)
        return deque(parts, value.maxlen) if isinstance(value, deque) else type(value)(parts)
    return value


def _set(holder: Any, key: str, how: str, value: Any) -> None:
    """Another attribute may refer to an object that is restored in place."""
    old = vars(holder).get(key) if how == "in place" else None
    if isinstance(old, Tensor) and old.shape == value.shape:
        old.detach().copy_(value)
    elif isinstance(old, np.ndarray) and old.shape == value.shape:
        old[...] = value
    elif isinstance(old, dict | set | list | deque):
        old.clear()
        if isinstance(old, dict | set):
            old.update(value)
        else:
            old.extend(value)
    elif isinstance(holder, type):
        setattr(holder, key, value)
    else:
        vars(holder)[key] = value


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
