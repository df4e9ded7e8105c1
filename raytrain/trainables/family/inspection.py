"""All that is found out about a family before its first trial. It runs on the driver or on a worker."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.config.paths import input_paths
from raytrain.config.schema import CHANGES, Config
from raytrain.config.trees import Tree, flatten, within
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.fingerprints import tensor_digests
from raytrain.model.build import build_family
from raytrain.model.config import config_at
from raytrain.model.definition import refuse_misfits, unused_members
from raytrain.model.family import Family
from raytrain.model.full_size import full_shapes
from raytrain.model.input_spec import infer_input_spec
from raytrain.model.lookup import BUILT_IN
from raytrain.model.members import method_of
from raytrain.model.scoring import objective_of
from raytrain.model.splits import DatasetCache
from raytrain.model.starting_weights import starting_weights, weights_file
from raytrain.output import logger
from raytrain.state.objective import Objective
from raytrain.storage.hashes import digest_of
from raytrain.trainables.family import checks, mean_checks
from raytrain.trainables.protocol import Values
from raytrain.training.lr_schedules import RateFactors

# Such a function gives a config whose paths are valid in the calling process.
ConfigOf = Callable[[Tree], Config]
_LEAST_PEAK_FACTOR = 0.11


@dataclass(frozen=True)
class Inspection:
    steps_per_epoch: int
    total_steps: int
    eval_every_steps: int
    own_warmup_steps: int
    objective: Objective
    data_checksum: str
    # These fields of the `SweepSpec` describe the data and the files.
    inputs: dict[str, Any]


def inspect_baseline(
    baseline: Values,
    extended: Callable[[Objective], Objective],
    is_resumed: bool,
    config_of: ConfigOf,
    data: DatasetCache,
) -> Inspection:
    config = config_of(baseline)
    train = data.load(config)["train"]
    family = build_family(config, train)
    # A stored sweep may have begun with a hook ignored, and must go on as it began.
    if not is_resumed:
        refuse_misfits(family)
    schedule, objective = BatchSchedule(config, train), extended(objective_of(config, family))
    inputs: dict[str, Any] = {
        "start_digest": _weights_digest(config.train.init_from) if config.train.init_from else "",
        "file_digests": {k: digest_of([p]) for k, p in input_paths(config).items() if within(k, "model")},
        "data_keys": sorted(data.keys),
        "input_spec": infer_input_spec(config, family, train),
    }
    if (start := config.train.init_from) and (config.train.init_parts or not start.is_dir()):
        _tell_of_start(config, family)
    terms = checks.probe_terms(config, data, family)
    if config.family not in BUILT_IN:
        for warning in unused_members(family):
            logger.warning(warning)
        if mean_checks.is_divided(config):
            later = [config_at(config, change.step) for change in config.train.changes]
            mean_checks.refuse_divided_terms([config, *later], train, family)
        else:
            mean_checks.warn_of_uneven_score(train, family)
        checks.warn_of_unused_batch_size(config, data)
    if (config.objective.metric or objective.is_compound) and (
        metrics := checks.probe_metrics(config, data, family)
    ):
        objective.read(metrics)
    for change in config.train.changes:
        configs = [config, config_at(config, change.step)]
        for key in flatten(change.values):
            checks.check_changeable(f"{CHANGES} cannot set {key}", configs, data)
    (factors := RateFactors(config, family, schedule)).at(0)
    if factors.watched and terms and (metrics := checks.probe_metrics(config, data, family)):
        factors.metric_costs(metrics, {f"train_{name}": None for stage in terms for name in stage})
    checks.check_optimizers(config, family)
    full_shapes(config, train, family)
    inputs["data_fingerprint"] = data.fingerprint(config)
    if not data.paths(config):
        inputs["data_digests"] = tensor_digests(data.load(config))
    steps = schedule.epoch_steps or 1, schedule.total_steps, schedule.eval_every_steps
    return Inspection(*steps, _own_warmup(family, schedule.total_steps), objective, data.checksum, inputs)


def _weights_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with weights_file(path).open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()[:16]


def _tell_of_start(config: Config, family: Family) -> None:
    assert config.train.init_from
    own = family.state_dict(keep_vars=True)
    loaded = {
        id(own[name]) for name in starting_weights(family, config.train.init_from, config.train.init_parts)
    }
    if others := [name for name, tensor in own.items() if id(tensor) not in loaded]:
        share = f"{len(own) - len(others)} of the model's {len(own)} tensors"
        logger.info(f"train.init_from sets {share}, but not {others[0]}{' and others' if others[1:] else ''}")


def _own_warmup(family: Family, total_steps: int) -> int:
    """The step at which the family's own schedule peaks."""
    factor = method_of(family, "lr_factor") or (lambda step, total: 1)
    peak = max(range(0, total_steps, total_steps // 1000 + 1), key=lambda step: factor(step, total_steps))
    if (highest := float(factor(peak, total_steps))) < _LEAST_PEAK_FACTOR:
        logger.warning(
            f"lr_factor is at most {highest:.3g}. It multiplies the rate, and is not the rate itself"
        )
    return peak
