"""Running a family for metrics and figures, with the same draws every time."""

import io
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from raytrain.config.schema import Config
from raytrain.errors import InputError, require
from raytrain.families.base import Family, device_of
from raytrain.families.datasets import Data
from raytrain.training import seeds
from raytrain.training.orders import Objective

Metrics = dict[str, float]

# Columns of the history that a metric cannot be named after, like those of the loss terms: train_TERM.
_RESERVED = ("trial_id", "step", "weights", "objective", "lr", "effective_lr", "updates", "clones")


def objective_of(config: Config, family: Family) -> Objective:
    if config.objective.metric and config.objective.mode:
        return Objective(config.objective.metric, config.objective.mode)
    declared = getattr(family, "objective", None)
    if not (isinstance(declared, tuple | list) and len(declared) == 2 and declared[1] in ("min", "max")):
        raise InputError(
            f'{type(family).__name__}.objective must be (metric, "min" or "max"), got {declared!r}'
        )
    return Objective(*declared)


@contextmanager
def fixed_draws(family: Family, seed: int = 0) -> Iterator[torch.Generator]:
    """Evaluation mode, no gradients, and generators that start alike in every trial."""
    modes = [(module, module.training) for module in family.modules()]
    seeds.seed_globals(seeds.derive(seed, "evaluation globals"), device_of(family))
    family.eval()
    try:
        with torch.no_grad():
            yield seeds.generator(seed, "evaluation")
    finally:
        # Module by module, so that a part which the family froze in evaluation mode stays there.
        for module, training in modes:
            module.training = training


def score(family: Family, data: Data) -> Metrics:
    with fixed_draws(family) as rng:
        metrics = family.evaluate(data, rng)
    where = f"{type(family).__name__}.evaluate"
    require(isinstance(metrics, Mapping), f"{where} must return a dict of numbers, got {metrics!r:.60}")
    for name, value in metrics.items():
        require(
            name not in _RESERVED and not str(name).startswith("train_"),
            f"{where} returns '{name}', a name that the history keeps for its own columns: rename it",
        )
        is_number = hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1
        require(is_number, f"{where} must return single numbers, but '{name}' is {value!r:.60}")
    return {name: float(value) for name, value in metrics.items()}


def render_figures(family: Family, data: Data) -> dict[str, bytes]:
    """The family's figures as PNG files."""
    with fixed_draws(family) as rng:
        figures = family.figures(data, rng)
    require(
        isinstance(figures, Mapping) and all(hasattr(figure, "savefig") for figure in figures.values()),
        f"{type(family).__name__}.figures must return a dict of Matplotlib figures, got {figures!r:.60}",
    )
    rendered = {}
    for name, figure in figures.items():
        file = io.BytesIO()
        figure.savefig(file, format="png", bbox_inches="tight")
        rendered[name] = file.getvalue()
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            # It would keep a user's figures alive for as long as the worker lives.
            pyplot.close(figure)
    return rendered
