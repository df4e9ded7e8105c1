"""What can be checked of a family and its configs before any trial, on the CPU."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.utils.data import Subset

from raytrain.config.loader import optim_for
from raytrain.config.schema import DECAY, Config
from raytrain.config.trees import differences, flatten, within
from raytrain.config.typed import plain
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.datasets import take
from raytrain.errors import Failure, InputError
from raytrain.model.build import build_family, named_models, term_weights
from raytrain.model.family import Family
from raytrain.model.scoring import Metrics, fixed_draws, score
from raytrain.model.splits import DatasetCache
from raytrain.output import logger

_PROBE_ITEMS = 8
_CHANGEABLE = ("optim", "loss_weights", DECAY, "model", "train.batch_size")


@contextmanager
def _warning_of_failure(method: str) -> Iterator[None]:
    """It may only mean that the family needs a GPU, so the work goes on."""
    try:
        yield
    except Exception as error:
        logger.warning(
            f"{method} fails in a check on the CPU, and may in training: {Failure.of(error).message}"
        )


def check_terms(config: Config, data: DatasetCache, family: Family | None = None) -> None:
    """Refuse a weight for a term that does not exist."""
    train = data.load(config)["train"]
    family, terms = family or build_family(config, train), None
    with _warning_of_failure("forward"), fixed_draws(family) as rng:
        terms = family(family.draw(take(train, BatchSchedule(config, train).indices(0)[:2]), rng))
    if terms is not None:
        term_weights(config, family, terms)


def probe_metrics(config: Config, data: DatasetCache, family: Family | None = None) -> Metrics | None:
    """An untrained model's metrics, on a few items if the family allows. None if it cannot run here."""
    splits = data.load(config)
    family, val = family or build_family(config, splits["train"]), splits["val"]
    with _warning_of_failure("evaluate"):
        try:
            return score(family, Subset(val, range(min(len(val), _PROBE_ITEMS))))
        except Exception:
            return score(family, val)
    return None


def check_objective_is_unscaled(key: str, metric: str, configs: list[Config], data: DatasetCache) -> None:
    """Equal weights must get equal scores under two configs that differ in the loss weight `key`."""
    low, high = (probe_metrics(config, data) for config in configs)
    if not low or not high:
        return
    scaled = [name for name in low if abs(low[name] - high.get(name, math.nan)) > 1e-5 * abs(low[name])]
    if metric in scaled:
        usable = " or ".join(repr(name) for name in low if name not in scaled)
        advice = f"use {usable}" if usable else "return an unweighted term from evaluate()"
        raise InputError(
            f"the objective '{metric}' is scaled by {key}, so the sweep would "
            f"reward the weight and not the model: {advice}"
        )


def check_changeable(refusal: str, configs: Sequence[Config], data: DatasetCache) -> None:
    """Refuse configs between which a run cannot switch, keeping its weights and optimizer."""
    first, *others = configs
    for other in others:
        changed = differences(flatten(plain(first)), flatten(plain(other)))
        reason = None
        if fixed := [key for key in changed if not within(key, *_CHANGEABLE)]:
            reason = f"{fixed[0]} cannot change during a run"
        elif len(first.ema.decays) != len(other.ema.decays) or (
            DECAY in changed and len(first.ema.decays) > 1
        ):
            reason = "only a single decay can change during a run"
        elif any(within(key, *data.keys) for key in changed):
            reason = "it changes the data"
        elif any(within(key, "model", "train") or key.endswith(".name") for key in changed):
            reason = _structural_difference(first, other, data)
        if reason:
            raise InputError(f"{refusal}: {reason}")


def _structural_difference(first: Config, second: Config, data: DatasetCache) -> str | None:
    train = data.load(first)["train"]
    if BatchSchedule(first, train).eval_steps != BatchSchedule(second, train).eval_steps:
        return "it changes the length of the run"
    families = build_family(first, train), build_family(second, train)
    if any(
        (optim_for(first, n).name == "sgd") != (optim_for(second, n).name == "sgd")
        for n in named_models(families[0])
    ):
        return "it changes the optimizer's state"
    one, two = (family.state_dict() for family in families)
    if [(name, tensor.shape) for name, tensor in one.items()] != [(name, t.shape) for name, t in two.items()]:
        return "it changes the model's shapes"
    if not all(torch.equal(one[name], two[name]) for name in one):
        return "it acts through initial weights or buffers, which a checkpoint overwrites"
    return None
