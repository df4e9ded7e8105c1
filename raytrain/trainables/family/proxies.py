"""The config of a proxy's trial, from the same trial's at full size."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from raytrain.config.schema import Change, Config, ProxyConfig
from raytrain.config.trees import differences, flatten, within
from raytrain.config.typed import plain
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.model.splits import DatasetCache
from raytrain.trainables.family.inspection import ConfigOf
from raytrain.trainables.protocol import Values

_INTERVALS = ("train.eval_every_steps", "train.eval_every_epochs")


@dataclass(frozen=True)
class RunLength:
    """The length of the baseline at one size, from which that of any trial at this size follows."""

    batch_size: int
    epoch_steps: int
    total_steps: int
    eval_every_steps: int

    def of(self, config: Config) -> tuple[Fraction, Fraction]:
        """A trial's steps and epochs."""
        train = config.train
        per_epoch = Fraction(self.epoch_steps * self.batch_size, train.batch_size)
        if train.max_batches_per_epoch and self.epoch_steps == train.max_batches_per_epoch:
            per_epoch = Fraction(self.epoch_steps)
        steps = Fraction(train.steps or (train.epochs or 0) * per_epoch)
        return steps, steps / per_epoch


def run_length(values: Values, config_of: ConfigOf, data: DatasetCache) -> RunLength:
    config = config_of(values)
    run = BatchSchedule(config, data.load(config)["train"])
    return RunLength(config.train.batch_size, run.epoch_steps or 1, run.total_steps, run.eval_every_steps)


def as_proxy(
    config: Config, full: Config, given: Values, length: RunLength, full_length: RunLength
) -> Values:
    """Every setting of `config`, which is `full` with the `given` values, and what ties it to `full`."""
    changed = {*given, *differences(flatten(plain(full)), flatten(plain(config)))}
    (steps, epochs), (full_steps, full_epochs) = length.of(config), full_length.of(full)
    interval = math.ceil(full_length.eval_every_steps * length.total_steps / full_length.total_steps)
    has_own_rates = any(within(key, "optim") and key.endswith(".lr") for key in given)
    proxy_of = ProxyConfig(
        model=None if has_own_rates or config.model == full.model else full.model,
        step_ratio=float(full_steps / steps),
        epoch_ratio=float(full_epochs / epochs),
        eval_share=(length.eval_every_steps if changed & {*_INTERVALS} else interval, length.total_steps),
        own_keys=sorted(key for key in changed if within(key, "optim", "ema")),
    )
    stated = {key.split(".")[1] for key in given if key.startswith("proxy_of.")}
    proxy_of = replace(proxy_of, **{name: getattr(config.proxy_of, name) for name in stated})
    changes = config.train.changes
    if [change.step for change in changes] == [change.step for change in full.train.changes]:
        changes = _brought_forward(changes, proxy_of.step_ratio)
    return flatten(plain(replace(config, proxy_of=proxy_of, train=replace(config.train, changes=changes))))


def _brought_forward(changes: list[Change], ratio: float) -> list[Change]:
    """Entries that come to fall on one step are joined."""
    by_step: dict[int, Values] = {}
    for change in changes:
        by_step.setdefault(max(round(change.step / ratio), 1), {}).update(flatten(change.values))
    return [Change(step, values) for step, values in by_step.items()]
