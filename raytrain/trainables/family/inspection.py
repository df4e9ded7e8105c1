"""All that is found out about a family before its first trial. It runs on the driver or on a worker."""

import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from raytrain.config.paths import input_paths
from raytrain.config.schema import CHANGES, Config
from raytrain.config.trees import Tree, flatten, within
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.fingerprints import digest_of
from raytrain.errors import require
from raytrain.model.build import build_family
from raytrain.model.config import config_at
from raytrain.model.input_spec import infer_input_spec
from raytrain.model.lookup import BUILT_IN
from raytrain.model.scoring import objective_of
from raytrain.model.splits import DatasetCache
from raytrain.state.summary import WEIGHTS_FILE
from raytrain.state.trial import Objective
from raytrain.trainables.family import checks
from raytrain.trainables.protocol import Values

# Gives a config whose paths hold in the process at hand.
ConfigOf = Callable[[Tree], Config]


@dataclass(frozen=True)
class Inspection:
    steps_per_epoch: int
    total_steps: int
    eval_every_steps: int
    objective: Objective
    data_checksum: str
    # The fields of the `SweepSpec` that describe the data and the files.
    inputs: dict[str, Any]


def inspect_baseline(baseline: Values, config_of: ConfigOf, data: DatasetCache) -> Inspection:
    config = config_of(baseline)
    train = data.load(config)["train"]
    family = build_family(config, train)
    schedule, objective = BatchSchedule(config, train), objective_of(config, family)
    inputs = {
        "data_fingerprint": data.fingerprint(config),
        "start_digest": _weights_digest(config.train.init_from) if config.train.init_from else "",
        "file_digests": {k: digest_of([p]) for k, p in input_paths(config).items() if within(k, "model")},
        "data_keys": sorted(data.keys),
        "input_spec": infer_input_spec(config, family, train),
    }
    require(
        data.is_unchanged(),
        f"{type(family).__name__}.__init__ changes the data in place, but trials share it: use a copy",
    )
    checks.check_terms(config, data, family)
    if config.objective.metric and (metrics := checks.probe_metrics(config, data, family)):
        objective.read(metrics)
    for change in config.train.changes:
        configs = [config, config_at(config, change.step)]
        for key in flatten(change.values):
            checks.check_changeable(f"{CHANGES} cannot set {key}", configs, data)
    steps = schedule.steps_per_epoch, schedule.total_steps, schedule.eval_every_steps
    return Inspection(*steps, objective, data.checksum, inputs)


def _weights_digest(folder: Path) -> str:
    with (folder / WEIGHTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def inspect_trials(
    baseline: Values,
    metric: str,
    samples: Sequence[Values],
    mutations: Mapping[str, list[Values]],
    config_of: ConfigOf,
    data: DatasetCache,
) -> None:
    # Swept or derived, a key that varies shows in the samples.
    for key, value in {key: value for values in samples[::-1] for key, value in values.items()}.items():
        if within(key, "optim.models", "loss_weights"):
            checks.check_terms(config_of(baseline | {key: value}), data)
        # The built-in families never see the loss weights.
        if within(key, "loss_weights") and baseline["family"] not in BUILT_IN:
            configs = [config_of(baseline | {key: weight}) for weight in (0.5, 2.0)]
            checks.check_objective_is_unscaled(key, metric, configs, data)
    for key, trials in mutations.items():
        configs = [config_of(baseline | values) for values in trials]
        checks.check_changeable(f"the scheduler cannot mutate {key}", configs, data)


class TooLarge(BaseException):
    """No `Exception`, since it has to pass through the user's constructor."""


@contextmanager
def module_size_limit(limit_bytes: float) -> Iterator[None]:
    """Raises `TooLarge` once the live parameters and buffers exceed it. torch fills them only later."""
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and not nn.parameter.is_lazy(tensor) and id(tensor) not in sizes:
            sizes[id(tensor)] = tensor.numel() * tensor.element_size()
            weakref.finalize(module, sizes.pop, id(tensor), None)
            if sum(sizes.values()) > limit_bytes:
                raise TooLarge

    with (
        torch_module.register_module_parameter_registration_hook(count),
        torch_module.register_module_buffer_registration_hook(count),
    ):
        yield
