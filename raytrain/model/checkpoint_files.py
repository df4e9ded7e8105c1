"""Reading other programs' checkpoints, and checking that they fit a model."""

import pickle
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.config.typed import plain
from raytrain.errors import InputError, one_line, require


class _Inert:
    """Takes the place of each class and function that a file names, so that none of them runs."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_checkpoint(path: Path) -> Any:
    """The tensors and plain values that `torch.save` wrote. An OmegaConf config becomes dicts and lists.

    Any other object becomes None.
    """
    require(path.is_file(), f"no such file: {plain(path)}")
    try:
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        # The unpickler fills only real dicts.
        stand_ins: list[Any] = [
            (_empty_dict if n == "collections.defaultdict" else _inert_class(), n) for n in names
        ]
        with torch.serialization.safe_globals(stand_ins):
            return _plain_values(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError) as error:
        cause = one_line(error).rpartition("WeightsUnpickler error:")[2].partition("Check the doc")[0]
        raise InputError(
            f"{plain(path)} is damaged, or cannot be read without running its code: {cause.strip():.200}"
        ) from error


def _inert_class() -> type:
    return type("Inert", (_Inert,), {})


def _empty_dict(*arguments: Any) -> dict[Any, Any]:
    return {}


def _plain_values(value: Any) -> Any:
    if isinstance(value, _Inert):
        state = value.state if isinstance(value.state, dict) else {}
        return _plain_values(state.get("_content", state.get("_val")))
    if isinstance(value, dict):
        return {name: _plain_values(inner) for name, inner in value.items()}
    return [_plain_values(inner) for inner in value] if isinstance(value, list | tuple) else value


def state_dict_in(content: Any, path: Path, key: str | None = None) -> dict[str, Tensor]:
    """The tensors by name under `key`, or of the whole content, without the prefix of DDP."""
    tensors: Any = content.get(key) if key and isinstance(content, Mapping) else content
    is_valid = isinstance(tensors, Mapping) and all(isinstance(t, Tensor) for t in tensors.values())
    found = ", ".join(map(str, content)) if isinstance(content, Mapping) else type(content).__name__
    where = f" under '{key}'" if key else ""
    require(is_valid and tensors, f"{path}: expected a state dict{where}, found {found:.120}")
    return {name.removeprefix("module."): tensor for name, tensor in tensors.items()}


def require_settings(who: Any, needed: Mapping[str, Any], model: Any) -> None:
    """`needed` has values by their dotted names in `model`, which is a config's section of that name."""
    own = {key: plain(attrgetter(key)(model)) for key in needed}
    wrong = [
        f"model.{key}={_as_typed(value)}, not {_as_typed(own[key])}"
        for key, value in plain(needed).items()
        if value != own[key]
    ]
    require(not wrong, f"{who} needs {'; '.join(wrong)}")


def _as_typed(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value).replace(", ", ",")


def load_renamed(
    module: nn.Module, stored: Mapping[str, Tensor], names: Mapping[str, str], path: Path, hint: str
) -> None:
    """`names` has the stored name of each of the module's tensors to load. `hint` names the keys to check."""
    own = module.state_dict()
    problems = [f"the model has no place for {name}" for name in stored if name not in set(names.values())]
    for name, theirs in names.items():
        if theirs not in stored:
            problems.insert(0, f"it lacks {theirs}")
        elif stored[theirs].shape != own[name].shape:
            problems.append(f"{theirs} has shape {list(stored[theirs].shape)}, not {list(own[name].shape)}")
    require(not problems, f"{path} does not fit the config: {''.join(problems[:1])}. Check {hint}")
    module.load_state_dict({name: stored[theirs] for name, theirs in names.items()}, strict=False)


def renamed_state_dict(module: nn.Module, names: Mapping[str, str]) -> dict[str, Tensor]:
    """The reverse of `load_renamed`. It copies the tensors, since saving a view stores its whole base."""
    own = module.state_dict()
    return {theirs: own[name].cpu().contiguous().clone() for name, theirs in names.items()}
