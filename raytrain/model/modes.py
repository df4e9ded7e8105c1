"""Which modules train in training mode. Modes change only through `train()`, which a layer may act on."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch import nn

from raytrain.model.devices import backup_copies


@dataclass
class ModeCalls:
    """Who has put modules into evaluation mode.

    The modes alone cannot tell: a part from `from_pretrained`, which must train, looks exactly like one on
    which the constructor has called `eval()`, which must not.
    """

    # A module's own method has switched these, or they were switched as single layers.
    chosen: set[nn.Module] = field(default_factory=set)
    # These were switched only as a part of a larger module.
    inherited: set[nn.Module] = field(default_factory=set)


@contextmanager
def noting_mode_calls() -> Iterator[ModeCalls]:
    calls, original = ModeCalls(), nn.Module.train

    def train(module: nn.Module, mode: bool = True) -> nn.Module:
        caller: Any = sys._getframe(1)
        while caller.f_code.co_name in ("train", "eval") and caller.f_locals.get("self") is module:
            caller = caller.f_back
        if not mode and caller.f_code is original.__code__:
            calls.inherited.add(module)
        elif not mode and (isinstance(caller.f_locals.get("self"), nn.Module) or _is_layer(module)):
            calls.chosen.update(module.modules())
        return original(module, mode)

    with mock.patch.object(nn.Module, "train", train):
        yield calls


def start_training(family: nn.Module, calls: ModeCalls) -> None:
    """Put a new family in training mode, but for the parts that are meant to stay in evaluation mode."""
    kept = {module for module in _kept(family, calls) if not module.training}
    family.train()
    _set_modes({module: module.training and module not in kept for module in family.modules()})


def _kept(module: nn.Module, calls: ModeCalls) -> Iterator[nn.Module]:
    if _is_frozen(module) and any(True for _ in module.parameters()):
        yield from module.modules()
    elif module.training:
        for child in module.children():
            yield from _kept(child, calls)
    elif module not in calls.inherited and (_is_frozen(module) or _is_layer(module)):
        yield from module.modules()
    else:
        for part in module.modules():
            if part in calls.chosen or (getattr(part, "track_running_stats", False) and _is_frozen(part)):
                yield part


def _is_layer(module: nn.Module) -> bool:
    return not any(True for _ in module.children())


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """`modes` must list parents before their children, since `train` also switches the children."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


@contextmanager
def evaluation_mode(family: nn.Module) -> Iterator[None]:
    """A context in evaluation mode, after which each module has its own mode again."""
    modes = {module: module.training for module in family.modules()}
    # Folding an adapter into a weight and out again would leave a rounding error there each time.
    acting = [module for module in modes if type(module).train is not nn.Module.train and module.training]
    layers = {layer for module in acting for layer in (module, *module.children())}
    weights = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
    values = backup_copies(weights)
    family.eval()
    try:
        yield
    finally:
        _set_modes(modes)
        for parameter, value in zip(weights, values, strict=True):
            parameter.data.copy_(value)
