"""What a trial can change for its whole process, and so for the trials after it."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from raytrain.errors import is_users_file
from raytrain.model import user_modules


def _attribute(owner: Any, name: str) -> tuple[Callable, Callable]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


# How to read each of torch's global settings, and how to write it.
_SETTINGS: list[tuple[Callable, Callable]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, torch.set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *(
        _attribute(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    ),
    _attribute(torch.backends.mkldnn, "enabled"),
    (os.getcwd, os.chdir),
]
# By identity, what the trials of this process have trained, for as long as something holds it.
_claimed: WeakValueDictionary[int, Any] = WeakValueDictionary()


def claim(family: nn.Module) -> list[str]:
    """Note the parts that this trial's training will change. Gives those that an earlier trial has had."""
    parts: dict[str, Any] = {name: value for name, value in family.named_parameters() if value.requires_grad}
    parts |= {
        n: m for n, m in family.named_modules() if m.training and getattr(m, "track_running_stats", False)
    }
    inherited = [name for name, part in parts.items() if _claimed.get(id(part)) is part]
    _claimed.update({id(part): part for part in parts.values()})
    return inherited


class ProcessState:
    """torch's settings, the environment, and the functions of torch and the user's modules, as of now."""

    def __init__(self) -> None:
        self._settings = [_read(read) for read, _ in _SETTINGS]
        self._environment, self._imported = dict(os.environ), set(sys.modules)
        own = user_modules.loaded()
        classes = [c for module in [nn, *own] for c in vars(module).values() if isinstance(c, type)]
        owners = [torch, torch.Tensor, nn, nn.functional, nn.init, *own, *classes]
        self._functions = [(owner, {k: v for k, v in vars(owner).items() if callable(v)}) for owner in owners]

    def restore(self) -> None:
        for (read, write), value in zip(_SETTINGS, self._settings, strict=True):
            if value is not None and _read(read) != value:
                write(value)
        if os.environ != self._environment:
            for name in os.environ.keys() - self._environment.keys():
                del os.environ[name]
            os.environ.update(self._environment)
        for owner, functions in self._functions:
            now = vars(owner)
            for name, function in functions.items():
                if now.get(name) is not function and not self._is_a_librarys_patch(now.get(name)):
                    setattr(owner, name, function)

    def _is_a_librarys_patch(self, function: Any) -> bool:
        """One that a package made when it was first imported, and will not make again."""
        file = getattr(getattr(function, "__code__", None), "co_filename", None)
        module = getattr(function, "__globals__", {}).get("__name__")
        return file is not None and not is_users_file(file) and module not in self._imported


def _read(read: Callable) -> Any:
    # torch refuses to tell the precision once its two ways of setting that were mixed.
    with suppress(RuntimeError, OSError):
        return read()
    return None
