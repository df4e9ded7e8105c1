"""What a trial can change for its whole process, and so for the trials after it."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from raytrain.data.datasets import is_stream
from raytrain.errors import is_users_file
from raytrain.model import user_modules
from raytrain.training.capture.python_state import first_change, state_of, values_mark


def _attribute(owner: Any, name: str) -> tuple[Callable, Callable]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


# How to read each of torch's global settings, and how to write it.
_SETTINGS: dict[str, tuple[Callable, Callable]] = {
    "torch's default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "torch's default device": (torch.get_default_device, torch.set_default_device),
    "torch's grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "torch's anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "torch's deterministic mode": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "torch's matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    **{
        f"torch.backends.cudnn.{name}": _attribute(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    },
    "torch.backends.mkldnn.enabled": _attribute(torch.backends.mkldnn, "enabled"),
    "the working directory": (os.getcwd, os.chdir),
}
# By identity, what the trials of this process have trained, for as long as something holds it.
_claimed: WeakValueDictionary[int, Any] = WeakValueDictionary()


def claim(family: nn.Module) -> list[str]:
    """Note the parts that this trial's training will change. Gives those that an earlier trial has had."""
    parts: dict[str, Any] = {name: value for name, value in family.named_parameters() if value.requires_grad}
    parts |= {
        n: m for n, m in family.named_modules() if m.training and getattr(m, "track_running_stats", False)
    }
    # What this trial leaves frozen may have been trained too.
    held = chain(family.named_parameters(), family.named_modules())
    inherited = [name for name, part in held if _claimed.get(id(part)) is part]
    _claimed.update({id(part): part for part in parts.values()})
    return inherited


class ProcessState:
    """torch's settings, the environment, and the functions of torch and the user's modules, as of now."""

    def __init__(self, family: type | None = None, splits: Mapping[str, Any] | None = None) -> None:
        """With these, `change` also covers the variables of the user's modules and those of the datasets."""
        self._settings = {name: _read(read) for name, (read, _) in _SETTINGS.items()}
        self._environment, self._imported = dict(os.environ), set(sys.modules)
        own = user_modules.loaded()
        classes = [c for module in [nn, *own] for c in vars(module).values() if isinstance(c, type)]
        owners = [torch, torch.Tensor, nn, nn.functional, nn.init, *own, *classes]
        self._functions = [(owner, {k: v for k, v in vars(owner).items() if callable(v)}) for owner in owners]
        holders = [*own, inspect.getmodule(family)] if family else []
        self._holders: dict[str, Any] = {str(module.__file__): module for module in holders if module}
        for name, results in user_modules.cached_results().items() if family else ():
            self._holders[f"{name}()"] = SimpleNamespace(**{"a cached result": results})
        for name, data in (splits or {}).items():
            # Each trial has a stream of its own.
            if hasattr(data, "__dict__") and not is_stream(data):
                self._holders[f"the split '{name}'"] = data
        self._globals = state_of(self._holders, _mark)

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        now, variables = dict(os.environ), state_of(self._holders, _mark)
        changes = chain(
            self._changed_settings(),
            (f"{owner.__name__}.{name}" for owner, name, _ in self._replaced_functions()),
            filter(None, [first_change(self._globals, variables)]),
            # Libraries set variables of their own when they are first used.
            (
                f"the environment variable {name}"
                for name, _ in now.items() ^ self._environment.items()
                if user_modules.mention(name)
            ),
        )
        return next(changes, None)

    def restore(self) -> None:
        for name in self._changed_settings():
            _SETTINGS[name][1](self._settings[name])
        if os.environ != self._environment:
            for name in os.environ.keys() - self._environment.keys():
                del os.environ[name]
            os.environ.update(self._environment)
        for owner, name, function in self._replaced_functions():
            setattr(owner, name, function)

    def _changed_settings(self) -> Iterator[str]:
        return (n for n, was in self._settings.items() if was is not None and _read(_SETTINGS[n][0]) != was)

    def _replaced_functions(self) -> Iterator[tuple[Any, str, Callable]]:
        for owner, functions in self._functions:
            now = vars(owner)
            for name, function in functions.items():
                if now.get(name) is not function and not self._is_a_librarys_patch(now.get(name), function):
                    yield owner, name, function

    def _is_a_librarys_patch(self, function: Any, original: Callable) -> bool:
        """One that a package made when it was first imported, and will not make again."""
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        module = getattr(function, "__globals__", {}).get("__name__")
        is_new = module not in self._imported or getattr(function, "__wrapped__", None) is original
        return file is not None and not is_users_file(file) and is_new


def _mark(tensor: torch.Tensor) -> Any:
    """A resume writes equal values into frozen tensors, which must not count as a change."""
    return tensor.requires_grad, tensor.is_cpu or isinstance(tensor, nn.Parameter) or values_mark(tensor)


def _read(read: Callable) -> Any:
    # torch refuses to tell the precision once its two ways of setting that were mixed.
    with suppress(RuntimeError, OSError):
        return read()
    return None
