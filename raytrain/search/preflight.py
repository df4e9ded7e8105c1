"""What the driver checks and learns before it asks for any worker."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset

from raytrain.config.paths import input_paths
from raytrain.config.reading import config_at, optim_for
from raytrain.config.schema import DECAY, Config
from raytrain.config.trees import differences, flatten, within
from raytrain.config.typed import plain
from raytrain.errors import InputError, require
from raytrain.families.base import Family
from raytrain.families.datasets import take
from raytrain.families.own_code import OwnCode, own_code
from raytrain.results.record import Setup
from raytrain.training.building import WEIGHTS_FILE, build_family, term_weights
from raytrain.training.checksums import digest_of
from raytrain.training.data import DataKeeper
from raytrain.training.orders import Objective
from raytrain.training.plan import Plan
from raytrain.training.scoring import Metrics, fixed_draws, objective_of, score
from raytrain.training.stand_ins import sufficient_form
from raytrain.training.weights import named_models

_PROBE_ITEMS = 8
_CHANGEABLE = ("optim", "loss_weights", DECAY, "model", "train.batch_size")


@dataclass
class Inspection:
    config: Config
    data: DataKeeper
    plan: Plan
    objective: Objective
    code: OwnCode
    data_checksum: str
    data_fingerprint: str
    data_keys: list[str]
    stand_in: Any

    def setup(self, command: Any, config_file: Path, overrides: Mapping[str, Any]) -> Setup:
        return Setup(
            command,
            plain(self.config),
            self.objective,
            str(config_file),
            overrides=plain(overrides),
            code_digest=self.code.digest(),
            data_fingerprint=self.data_fingerprint,
            start_digest=_start_digest(self.config),
            file_digests=_file_digests(self.config),
            data_keys=self.data_keys,
            stand_in=self.stand_in,
        )


def _start_digest(config: Config) -> str:
    folder = config.train.init_from
    return hashlib.sha256((folder / WEIGHTS_FILE).read_bytes()).hexdigest()[:16] if folder else ""


def _file_digests(config: Config) -> dict[str, str]:
    return {key: digest_of([path]) for key, path in input_paths(config).items() if within(key, "model")}


def inspect(config: Config) -> Inspection:
    data = DataKeeper()
    train = data.load(config)["train"]
    family = build_family(config, train)
    inspection = Inspection(
        config,
        data,
        Plan(config, train),
        objective_of(config, family),
        own_code(config.family),
        data.checksum,
        data.fingerprint(config),
        sorted(data.keys),
        sufficient_form(config, family, train),
    )
    require(
        data.is_unchanged(),
        f"{type(family).__name__}.__init__ changes the data in place, but trials share it: work on a copy",
    )
    check_terms(config, data, family)
    if config.objective.metric and (metrics := probe_metrics(config, data, family)):
        inspection.objective.read(metrics)
    for change in config.train.changes:
        for key in flatten(change.values):
            check_changeable(
                f"train.changes cannot set {key}", [config, config_at(config, change.step)], data
            )
    return inspection


def check_terms(config: Config, data: DataKeeper, family: Family | None = None) -> None:
    """Refuse a weight for a term that does not exist."""
    train = data.load(config)["train"]
    family = family or build_family(config, train)
    terms = None
    # An error here may only mean that this machine has no GPU. A worker will show a real one.
    with suppress(Exception), fixed_draws(family) as rng:
        terms = family(family.draw(take(train, Plan(config, train).indices(0)[:2]), rng))
    if terms is not None:
        term_weights(config, family, terms)


def probe_metrics(config: Config, data: DataKeeper, family: Family | None = None) -> Metrics | None:
    """An untrained model's metrics, on a few items if the family allows. None if it cannot run here."""
    splits = data.load(config)
    family, val = family or build_family(config, splits["train"]), splits["val"]
    for items in (Subset(val, range(min(len(val), _PROBE_ITEMS))), val):
        with suppress(Exception):
            return score(family, items)
    return None


def check_changeable(refusal: str, configs: Sequence[Config], data: DataKeeper) -> None:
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


def _structural_difference(first: Config, second: Config, data: DataKeeper) -> str | None:
    train = data.load(first)["train"]
    if Plan(first, train).eval_steps != Plan(second, train).eval_steps:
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
