"""Finding a swept key that changes the objective of fixed weights, so that a sweep would reward the key."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from raytrain.config.schema import Config
from raytrain.data.containers import digest
from raytrain.errors import InputError
from raytrain.formatting import number
from raytrain.model.build import build_family
from raytrain.model.scoring import Metrics
from raytrain.model.splits import DatasetCache
from raytrain.output import logger, messages_into
from raytrain.trainables.family.checks import probe_metrics
from raytrain.trainables.family.size_limit import TooLarge, module_size_limit

_TRACED_CALLS = 1000
_SPARE_BYTES = 2**24


@dataclass
class _Trace:
    """An evaluation, with digests of what the networks were first given and of what their layers gave."""

    metrics: Metrics = field(default_factory=dict)
    inputs: list[str | None] = field(default_factory=list)
    outputs: list[str | None] = field(default_factory=list)


def refuse_scaling_weight(key: str, metric: str, configs: Sequence[Config], data: DatasetCache) -> None:
    """Equal weights must get equal scores under two configs that differ in the loss weight `key`."""
    low, high = (probe_metrics(config, data) for config in configs)
    if low and high and metric in _changed(low, high):
        raise InputError(
            f"the objective '{metric}' is scaled by {key}, so the sweep would "
            f"reward the weight and not the model: {_advice(low, high)}"
        )


def warn_of_scaling(key: str, metric: str, configs: Sequence[Config], data: DatasetCache) -> None:
    """A key that changes what the layers compute is a choice of model, and may change the score.

    One that acts only before or after them changes the task or the measure. That may be meant, as with
    a threshold, so this does not refuse.
    """
    first = build_family(configs[0], data.load(configs[0])["train"])
    low = _traced(first, configs[0], data)
    size_bytes = sum(t.numel() * t.element_size() for t in [*first.parameters(), *first.buffers()])
    train = data.load(configs[1])["train"]
    try:
        with module_size_limit(2 * size_bytes + _SPARE_BYTES):
            second = build_family(configs[1], train)
    except TooLarge:
        return
    shapes = [{name: p.shape for name, p in family.named_parameters()} for family in (first, second)]
    if shapes[0] != shapes[1]:
        return
    for name, parameter in second.named_parameters():
        parameter.data = first.get_parameter(name).data
    high = _traced(second, configs[1], data)
    is_model = low.inputs == high.inputs and low.outputs != high.outputs
    if not is_model and metric in _changed(low.metrics, high.metrics):
        logger.warning(
            f"{key} changes the objective '{metric}' of one and the same model, from "
            f"{number(low.metrics[metric])} to {number(high.metrics[metric])}. If it changes how the model "
            f"is measured, the sweep will reward that and not the model: {_advice(low.metrics, high.metrics)}"
        )


def _traced(family: Any, config: Config, data: DatasetCache) -> _Trace:
    trace = _Trace()

    def note_input(module: nn.Module, positional: Any, named: Any) -> None:
        trace.inputs = trace.inputs or [digest([positional, named])]

    def note_output(module: nn.Module, positional: Any, output: Any) -> None:
        if len(trace.outputs) < _TRACED_CALLS:
            trace.outputs.append(digest(output))

    with ExitStack() as hooks, messages_into([]):
        for child in family.children():
            for module in child.modules():
                hooks.enter_context(module.register_forward_pre_hook(note_input, with_kwargs=True))
                if any(True for _ in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_hook(note_output))
        trace.metrics = probe_metrics(config, data, family) or {}
    return trace


def _changed(low: Metrics, high: Metrics) -> list[str]:
    return [name for name in low if abs(low[name] - high.get(name, math.nan)) > 1e-5 * abs(low[name])]


def _advice(low: Metrics, high: Metrics) -> str:
    usable = " or ".join(repr(name) for name in low if name not in _changed(low, high))
    return f"use {usable}" if usable else "return an unweighted term from evaluate()"
