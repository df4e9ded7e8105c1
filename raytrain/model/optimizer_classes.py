"""The class that `optim.name` stands for, and the arguments that the config gives it."""

import inspect
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from raytrain.config.optim import GroupConfig, OptimConfig
from raytrain.errors import InputError, require, suggest
from raytrain.model.importing import import_module

_SHARED_ARGUMENTS = ("betas", "eps", "momentum", "weight_decay")


def optimizer_class(name: str) -> Any:
    where, _, own = name.rpartition(":")
    if where:
        require(not where.endswith(".py"), f"optim.name names a module, not a file: write {where[:-3]}:{own}")
    module = import_module(where, "optim.name") if where else torch.optim
    classes = {
        key if where else key.lower(): value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and key != "Optimizer"
    }
    hint = "" if where else " (your own is MODULE:CLASS)"
    require(own in classes, f"optim.name cannot be {name!r}: {suggest(own, classes)}{hint}")
    return classes[own]


def _accepted(cls: type) -> list[str] | None:
    """The names of the arguments after the parameters. None if it takes any."""
    arguments = list(inspect.signature(cls).parameters.values())
    return None if any(a.kind is a.VAR_KEYWORD for a in arguments) else [a.name for a in arguments[1:]]


def arguments_for(optim: OptimConfig) -> dict[str, Any]:
    """All that the class is given beside the parameters. A key that it has no use for is left out."""
    cls = optimizer_class(optim.name)
    accepted, named = _accepted(cls), inspect.signature(cls).parameters
    for key in optim.options:
        if accepted is not None and key not in accepted:
            raise InputError(
                f"{cls.__name__} has no argument {key}: {suggest(key, accepted, 'optim.options.')}"
            )
    shared = {key: getattr(optim, key) for key in _SHARED_ARGUMENTS if getattr(optim, key) is not None}
    shared = {key: value for key, value in shared.items() if key in named or (accepted is None and value)}
    options = {
        key: tuple(value) if isinstance(value, list) else value for key, value in optim.options.items()
    }
    return {"lr": optim.lr} | shared | options


def groups_for(
    optim: OptimConfig, parameters: dict[str, nn.Parameter]
) -> list[tuple[list[str], dict[str, Any]]]:
    """Names of parameters with the arguments that differ for them. The scales of several groups multiply."""
    members: dict[tuple[str, ...], list[str]] = {(): []}
    for name, parameter in parameters.items():
        fitting = tuple(sorted(key for key, group in optim.groups.items() if fits(group, name, parameter)))
        members.setdefault(fitting, []).append(name)
    found = []
    for keys, names in members.items():
        arguments: dict[str, Any] = {"lr": optim.lr}
        for group in (optim.groups[key] for key in keys):
            arguments["lr"] *= group.lr_scale
            if group.weight_decay is not None:
                require(
                    arguments.setdefault("weight_decay", group.weight_decay) == group.weight_decay,
                    f"{names[0]} is in the optim.groups {' and '.join(keys)}, whose weight_decay differs",
                )
        found += [(names, arguments)] if names else []
    return found


def fits(group: GroupConfig, name: str, parameter: nn.Parameter) -> bool:
    """A pattern fits any run of whole parts of the dotted name."""
    dimensions = [group.ndim] if isinstance(group.ndim, int) else group.ndim or [parameter.ndim]
    is_named = any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in group.patterns)
    return is_named and parameter.ndim in dimensions
