"""Finding a swept key that has no effect, as far as that can be known before any trial.

Training a few steps would not show it: clipping, a late decay or RAdam's `eps` may act only later.
"""

from collections.abc import Sequence
from typing import Any

import torch

from raytrain import seeds
from raytrain.config.optim import optim_for
from raytrain.config.schema import Config
from raytrain.config.trees import within
from raytrain.config.typed import plain
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.containers import digest
from raytrain.model.build import build_family
from raytrain.model.family import Family, loss_weights
from raytrain.model.members import method_of, named_models, stage_arguments, stages_of
from raytrain.model.optimizer_classes import arguments_for, groups_for
from raytrain.model.splits import DatasetCache
from raytrain.trainables.family.checks import probe_batch, probe_metrics
from raytrain.training.lr_schedules import RateFactors

_SAMPLED_STEPS = 200
_ANY_SIZE_OF_GRADIENT = ("adam", "adamw", "adamax", "nadam", "rmsprop", "adagrad")


def why_optim_is_dead(key: str, configs: Sequence[Config], data: DatasetCache, family: Family) -> str | None:
    """The configs differ only in an `optim` key, and `family` fits them all."""
    first, *others = (_updates(config, data, family) for config in configs)
    if any(other != first for other in others):
        return None
    if within(key, "optim.schedule") or ".schedule." in key:
        return "the schedule gives the same rates with each value"
    if method_of(family, "configure_optimizers"):
        return "configure_optimizers makes the same optimizers with each value"
    names = {optim_for(configs[0].optim, model).name for model in named_models(family)}
    return f"{' or '.join(sorted(names))} does not use it, or optim.models or optim.groups override it"


def _updates(config: Config, data: DatasetCache, family: Family) -> list[Any]:
    """The learning rates, clipping limits and optimizers' arguments that follow from `optim`."""
    run, models = BatchSchedule(config, data.load(config)["train"]), named_models(family)
    factors, settings = RateFactors(config, family, run), {m: optim_for(config.optim, m) for m in models}
    steps = {
        *range(min(run.total_steps, _SAMPLED_STEPS)),
        *range(0, run.total_steps, run.total_steps // _SAMPLED_STEPS + 1),
    }
    # The costs never fall, so that a `plateau` schedule acts.
    found: list[Any] = [factors.at(step, 0, [1.0] * min(step, _SAMPLED_STEPS)) for step in sorted(steps)]
    limits = [each.clip_norm for each in settings.values()]
    found += [limits, config.optim.clip_scope if any(limits) and len(limits) > 1 else None]
    if configure := method_of(family, "configure_optimizers"):
        made = configure(config)
        for optimizer in made.values() if isinstance(made, dict) else [made]:
            groups = [group | {"params": list(map(id, group["params"]))} for group in optimizer.param_groups]
            found += [
                type(optimizer),
                repr(groups),
                [v for v in vars(optimizer).values() if type(v) in (int, float)],
            ]
        return found
    for model, optim in settings.items():
        found += [
            (optim.name, names, arguments_for(optim) | own) for names, own in groups_for(optim, models[model])
        ]
    return found


def why_weight_is_dead(
    key: str, configs: Sequence[Config], family: Family, terms: list[list[str]]
) -> str | None:
    """`terms` lists the names of each stage's loss terms."""
    term = key.removeprefix("loss_weights.")
    stages = [
        (names, models)
        for names, models in zip(terms, stages_of(family).values(), strict=False)
        if term in names
    ]
    if len(stages) != 1 or method_of(family, "configure_optimizers"):
        return None
    ((names, models),) = stages
    for config in configs:
        weights = loss_weights(type(family), config)
        if [name for name in names if weights.get(name, 1.0)] != [term]:
            return None
        for optim in (optim_for(config.optim, model) for model in models):
            sees_size = optim.clip_norm or (optim.weight_decay and optim.name != "adamw")
            if sees_size or optim.name not in _ANY_SIZE_OF_GRADIENT:
                return None
    return f"no other term of its update has a weight, and {optim.name} ignores the size of the gradient"


def why_new_key_is_dead(configs: Sequence[Config], data: DatasetCache) -> str | None:
    """Compares a first step under each value of a key that the config lacks, as an entry of a dict may."""
    if len({_first_step(config, data) for config in configs}) > 1:
        return None
    return "the config has no such key, and the model computes the same with each value. Is it misspelt?"


def _first_step(config: Config, data: DatasetCache) -> str | None:
    train = data.load(config)["train"]
    family = build_family(config, train)
    metrics = probe_metrics(config, data, family)
    seeds.seed_globals(0)
    batch = family.draw(probe_batch(config, train), torch.Generator())
    terms = [family(batch, **arguments) for arguments in stage_arguments(family)]
    torch.autograd.backward([term for own in terms for term in own.values() if term.requires_grad])
    gradients = [parameter.grad for parameter in family.parameters()]
    return digest([family.state_dict(), plain(metrics), terms, gradients])
