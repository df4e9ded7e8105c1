"""Building a family without its data, from made-up items of the same form."""

import pickle
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain.config.schema import Config
from raytrain.data.datasets import Data, first_items, is_indexed
from raytrain.model.build import build_family
from raytrain.model.family import Family
from raytrain.model.tensor_files import dense_parts

_MODULE_INTERNALS = set(vars(nn.Module()))


def example_items(form: Any) -> list[Any]:
    rng = torch.Generator().manual_seed(0)
    return [_make(form, rng) for _ in range(2)]


def infer_input_spec(config: Config, family: Family, train: Data) -> Any:
    """The form of an item as JSON values, if example items and the state dict restore all of `family`."""
    try:
        form = _form(train[0] if is_indexed(train) else next(iter(first_items(train, 1))))
        twin = build_family(config, example_items(form))
        twin.load_state_dict(family.state_dict())
        return form if _unsaved_state(twin) == _unsaved_state(family) else None
    except Exception:
        # The family needs more of its data than two items have, so `load` will read the data.
        return None


def _form(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return {"tensor": list(item.shape), "dtype": str(item.dtype).removeprefix("torch.")}
    if isinstance(item, np.ndarray | np.number):
        return {"array": _form(torch.tensor(item))}
    if isinstance(item, dict) and all(isinstance(name, str) for name in item):
        return {"dict": {name: _form(value) for name, value in item.items()}}
    if isinstance(item, list | tuple):
        return {"tuple": [_form(value) for value in item]}
    if type(item) in (bool, int, float, str):
        return {"value": type(item)()}
    raise TypeError(f"no example for {type(item).__name__}")


def _make(form: dict[str, Any], rng: torch.Generator) -> Any:
    if "tensor" in form:
        return torch.rand(form["tensor"], generator=rng).to(getattr(torch, form["dtype"]))
    if "array" in form:
        return _make(form["array"], rng).numpy()
    if "dict" in form:
        return {name: _make(inner, rng) for name, inner in form["dict"].items()}
    if "tuple" in form:
        return tuple(_make(inner, rng) for inner in form["tuple"])
    return form["value"]


def _unsaved_state(family: Family) -> dict[str, Any]:
    """Each module's class and whatever else it holds outside the state dict, in a form that compares."""
    state: dict[str, Any] = {}
    for prefix, module in family.named_modules():
        values = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
        values |= {name: module._buffers[name] for name in module._non_persistent_buffers_set}
        state[prefix] = (type(module), {name: _comparable(value) for name, value in values.items()})
    return state


def _comparable(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return value.shape
    if isinstance(value, torch.Tensor):
        return [part.tolist() for part in dense_parts(value).values()]
    if isinstance(value, list | tuple):
        return [_comparable(inner) for inner in value]
    if isinstance(value, dict):
        return {name: _comparable(inner) for name, inner in value.items()}
    if hasattr(value, "__dataclass_fields__") and hasattr(value, "__dict__"):
        return _comparable(vars(value))
    return pickle.dumps(value)
