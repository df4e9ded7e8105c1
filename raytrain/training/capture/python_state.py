"""What Python itself holds of a family. A replay runs no Python, so a step must leave this as it is."""

import inspect
import itertools
import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain.errors import is_users_file

_DEPTH, _MOST_ENTRIES = 6, 1000


def python_state(family: nn.Module) -> dict[str, Any]:
    """By a name that a user would know: attributes, the globals of their files, and Python's generators."""
    generators = {"random": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state())}
    state = {f"the generator of {name}": value for name, value in generators.items()}
    owners: dict[str, Any] = {
        name or type(family).__name__: module for name, module in family.named_modules()
    }
    for cls in {cls for module in family.modules() for cls in type(module).__mro__}:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        if file and is_users_file(file):
            owners |= {f"class {cls.__qualname__}": cls, file: sys.modules[cls.__module__]}
    return state | state_of(owners)


def state_of(
    owners: Mapping[str, Any], of_tensor: Callable[[Tensor], Any] = lambda tensor: None
) -> dict[str, Any]:
    """The attributes of objects, classes and modules, in a form that can be compared."""
    state, seen = {}, set(map(id, owners.values()))

    def marks(value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, bool | int | float | str | bytes | np.generic | itertools.count | None):
            yield repr(value)
        elif isinstance(value, Tensor):
            yield id(value), value.shape, of_tensor(value)
        elif isinstance(value, np.ndarray):
            yield value.flat[:_MOST_ENTRIES].tobytes()
        elif depth and id(value) not in seen:
            seen.add(id(value))
            parts = _parts(value)
            yield len(parts)
            for part in itertools.islice(parts, _MOST_ENTRIES):
                yield from marks(part, depth - 1)

    for name, owner in sorted(owners.items()):
        for key, value in list(vars(owner).items()):
            if not (key.startswith("__") and key.endswith("__")):
                state[f"{key} of {name.rpartition('/')[2]}"] = list(marks(value, _DEPTH))
    return state


def _parts(value: Any) -> Any:
    # A logger leads to every other one, and their caches change at each first use.
    if isinstance(value, logging.Logger):
        return []
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | deque):
        return value
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
        state = value.get_state().numpy() if isinstance(value, torch.Generator) else value
        return [pickle.dumps(state)]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, FunctionType):
        if not is_users_file(value.__code__.co_filename):
            return []
        used = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        closure = inspect.getclosurevars(value).nonlocals
        return [*closure.values(), *vars(value).values(), value.__defaults__, *used]
    if isinstance(value, ModuleType | type):
        home = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        if not is_users_file(getattr(home, "__file__", None) or "<"):
            return []
    members = getattr(value, "__dict__", {})
    return [part for name, part in members.items() if not str(name).startswith("__")]
