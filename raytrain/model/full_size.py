"""The shapes that a proxy's parameters have in the full-size model."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from raytrain.config.schema import Config
from raytrain.data.datasets import Data
from raytrain.errors import Failure
from raytrain.model.build import construct
from raytrain.output import logger

Shapes = Mapping[str, torch.Size]


def full_shapes(config: Config, train: Data, family: nn.Module) -> dict[str, torch.Size]:
    """By name, for each of the family's parameters whose shape a proxy has changed."""
    if not (config.proxy_of and config.proxy_of.model):
        return {}
    full_config = replace(config, model=config.proxy_of.model, proxy_of=None)
    try:
        with warnings.catch_warnings(), register_module_parameter_registration_hook(_without_memory):
            warnings.simplefilter("ignore")
            full = _shapes(construct(full_config, train))
    except Exception as error:
        cause, full = Failure.of(error).message, _shapes(construct(full_config, train))
        logger.warning(
            "each trial of a proxy briefly builds the full-size model to read its shapes, "
            f"since the constructor needs real parameters: {cause}"
        )
    own = _shapes(family)
    return {name: shape for name, shape in counterparts(own, full).items() if shape != own[name]}


def _without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    """Unlike `torch.device("meta")`, this leaves a constructor's other tensors real, so it can read them."""
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _shapes(family: nn.Module) -> Shapes:
    return {name: parameter.shape for name, parameter in family.named_parameters(remove_duplicate=False)}


def counterparts(own: Shapes, full: Shapes) -> dict[str, torch.Size]:
    """Pairs the tensors of one role, since a model with fewer layers numbers them differently."""
    full_roles, found = _by_role(full), dict[str, torch.Size]()
    for role, names in _by_role(own).items():
        if shapes := [full[name] for name in full_roles.get(role, [])]:
            found |= dict(zip(names, _paired([own[name] for name in names], shapes), strict=True))
    return found


def _by_role(shapes: Shapes) -> dict[tuple[str, int], list[str]]:
    roles: dict[tuple[str, int], list[str]] = {}
    for name, shape in shapes.items():
        if shape.numel():
            roles.setdefault((re.sub(r"\d+", "", name), len(shape)), []).append(name)
    return roles


def _paired(own: list[torch.Size], full: list[torch.Size]) -> list[torch.Size]:
    """Each shape gets the one that is widened most like the first, and among those the nearest in depth."""
    if len(own) == len(full):
        return full
    widening = max((large / small for small, large in zip(own[0], full[0], strict=True)), default=1)

    def misfit(number: int, other: int) -> tuple[int, float]:
        ratios = [large / small for small, large in zip(own[number], full[other], strict=True)]
        unlike = sum(0 if ratio == widening else 1 if ratio == 1 else 2 for ratio in ratios)
        return unlike, abs((number + 1) / len(own) - (other + 1) / len(full))

    later = (min(range(len(full)), key=lambda other: misfit(number, other)) for number in range(1, len(own)))
    return [full[0], *(full[other] for other in later)]
