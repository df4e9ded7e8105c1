"""Which modules train in training mode. Modes change only through `train()`, which a layer may act on."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from unittest import mock

from torch import nn


@contextmanager
def noting_eval_calls() -> Iterator[set[nn.Module]]:
    """The modules that a model's own methods put in evaluation mode, and not a loader of weights."""
    chosen: set[nn.Module] = set()
    original = nn.Module.eval

    def noting(module: nn.Module) -> nn.Module:
        if isinstance(sys._getframe(1).f_locals.get("self"), nn.Module):
            chosen.update(module.modules())
        return original(module)

    with mock.patch.object(nn.Module, "eval", noting):
        yield chosen


def start_training(family: nn.Module, chosen: set[nn.Module]) -> None:
    """Put a new family in training mode, but for the parts that are meant to stay in evaluation mode."""
    kept = {module for module in _kept(family, chosen) if not module.training}
    family.train()
    _set_modes({module: module.training and module not in kept for module in family.modules()})


def _kept(module: nn.Module, chosen: set[nn.Module]) -> Iterator[nn.Module]:
    if module.training:
        for child in module.children():
            yield from _kept(child, chosen)
    elif _is_frozen(module) or not any(True for _ in module.children()):
        # No loader returns a single layer, so someone has picked that one.
        yield from module.modules()
    else:
        for part in module.modules():
            if part in chosen or (getattr(part, "track_running_stats", False) and _is_frozen(part)):
                yield part


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Parents must come before their children."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)


@contextmanager
def evaluation_mode(family: nn.Module) -> Iterator[None]:
    """Afterwards, each module has its own mode again."""
    modes = {module: module.training for module in family.modules()}
    # Folding an adapter into a weight and out again would leave a rounding error there each time.
    acting = [module for module in modes if type(module).train is not nn.Module.train and module.training]
    weights = [(p, p.detach().clone()) for module in acting for p in module.parameters(recurse=False)]
    family.eval()
    try:
        yield
    finally:
        _set_modes(modes)
        for parameter, value in weights:
            parameter.data.copy_(value)
