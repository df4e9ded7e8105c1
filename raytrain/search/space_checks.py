"""Checks of a space that need the family and its data."""

import math

from raytrain.config.reading import config_from
from raytrain.config.schema import Config
from raytrain.config.trees import within
from raytrain.config.typed import plain
from raytrain.errors import InputError
from raytrain.families.lookup import BUILT_IN
from raytrain.search.preflight import Inspection, check_changeable, check_terms, probe_metrics
from raytrain.search.space import Space


def check_space(space: Space, mutated: list[str], inspection: Inspection) -> None:
    for key in space.dimensions:
        if within(key, "optim.models", "loss_weights"):
            check_terms(_configs(space, key)[-1], inspection.data)
        # The built-in families never see the loss weights.
        if within(key, "loss_weights") and space.config.family not in BUILT_IN:
            _check_objective_is_unscaled(key, _configs(space, key), inspection)
        if key in mutated:
            check_changeable(f"the scheduler cannot mutate {key}", _configs(space, key), inspection.data)


def _configs(space: Space, key: str) -> list[Config]:
    """Configs that differ only in `key` and in what follows from it."""
    return [config_from(plain(space.config), space.phase(params).values) for params in space.variations(key)]


def _check_objective_is_unscaled(key: str, configs: list[Config], inspection: Inspection) -> None:
    """Equal weights must get equal scores, whatever the loss weights are."""
    low, high = (probe_metrics(config, inspection.data) for config in (configs[0], configs[-1]))
    if not low or not high:
        return
    scaled = [name for name in low if abs(low[name] - high.get(name, math.nan)) > 1e-5 * abs(low[name])]
    if inspection.objective.metric in scaled:
        usable = [name for name in low if name not in scaled]
        advice = (
            f"use {' or '.join(map(repr, usable))}" if usable else "return an unweighted term from evaluate()"
        )
        raise InputError(
            f"the objective '{inspection.objective.metric}' is scaled by {key}, so the sweep would "
            f"reward the weight and not the model: {advice}"
        )
