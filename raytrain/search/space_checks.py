"""Checks of a space that need the family and its data."""

import math

from raytrain.config.schema import Config
from raytrain.config.trees import within
from raytrain.errors import InputError, require
from raytrain.families.lookup import BUILT_IN
from raytrain.search.preflight import Inspection, check_changeable, check_terms, probe_metrics
from raytrain.search.space import Space


def check_space(space: Space, mutated: list[str], inspection: Inspection) -> None:
    # Swept or derived, a key that varies shows in the samples.
    seen: dict[str, list] = {}
    for phase in space.samples:
        for key, value in phase.values.items():
            seen.setdefault(key, []).append(value)
    for key, values in seen.items():
        if within(key, "optim.models", "loss_weights"):
            check_terms(space.config_of({key: values[0]}), inspection.data)
        # The built-in families never see the loss weights.
        if within(key, "loss_weights") and space.config.family not in BUILT_IN:
            configs = [space.config_of({key: weight}) for weight in (0.5, 2.0)]
            _check_objective_is_unscaled(key, configs, inspection)
    for key in mutated:
        refusal = f"the scheduler cannot mutate {key}"
        for other, needs in space.conditions.items():
            require(key not in needs, f"{refusal}: only_if makes {other} depend on it")
        configs = [space.config_of(space.phase(params).values) for params in space.variations(key)]
        check_changeable(refusal, configs, inspection.data)


def _check_objective_is_unscaled(key: str, configs: list[Config], inspection: Inspection) -> None:
    """Equal weights must get equal scores, whatever the loss weights are."""
    low, high = (probe_metrics(config, inspection.data) for config in configs)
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
