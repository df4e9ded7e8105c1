"""How long a run is, when it is evaluated and saved, and in which order it takes its items."""

import math
from fractions import Fraction

from torch.utils.data import DataLoader

from raytrain.config.schema import Config
from raytrain.data.datasets import Data, gives_ready_batches, is_indexed, is_sampled, length_of
from raytrain.data.orders import SamplerOrder, ShuffledOrder
from raytrain.errors import InputError

# Nine evaluations put ASHA's rungs at a ninth and a third of the run.
_DEFAULT_EVALUATIONS = 9
_DEFAULT_LOG_POINTS = 50


class BatchSchedule:
    """A run's steps and evaluations, which are the same on every rank so that no rank waits for ever.

    With an `eval_share`, the run is evaluated after each such share of its steps, whatever the config says.
    """

    def __init__(self, config: Config, train: Data, eval_share: Fraction | None = None) -> None:
        settings, scaling, max_batches = config.train, config.scaling, config.train.max_batches_per_epoch
        self.batch_size = settings.batch_size * (scaling.workers if scaling.scale_batch else 1)
        # A stream has no order, since it has no indices.
        self.order: ShuffledOrder | SamplerOrder | None = None
        if is_indexed(train):
            self.order = ShuffledOrder(train, self.batch_size, settings.drop_last, max_batches, config.seed)
        elif is_sampled(train):
            self.order = SamplerOrder(train, max_batches, config.seed)
        self.epoch_steps = self.order.steps_per_epoch if self.order else self._stream_steps(config, train)
        self.total_steps = settings.steps or self.steps_in(settings.epochs or 0, "train.epochs")
        self.eval_every_steps = (
            settings.eval_every_steps
            or self.steps_in(settings.eval_every_epochs or 0, "train.eval_every_epochs")
            or math.ceil(self.total_steps / _DEFAULT_EVALUATIONS)
        )
        self._keep_every_steps = settings.keep_every_steps or self.steps_in(
            settings.keep_every_epochs or 0, "train.keep_every_epochs"
        )
        self._settings = settings
        self._log_every_steps = settings.log_every_steps or math.ceil(self.total_steps / _DEFAULT_LOG_POINTS)
        per_epoch, proxy_of = self.steps_in(bool(config.ema.start_epoch), "ema.start_epoch"), config.proxy_of
        self.ema = proxy_of.shortened(config.ema, per_epoch) if proxy_of else config.ema.in_steps(per_epoch)
        if proxy_of:
            eval_share = proxy_of.eval_share and Fraction(*proxy_of.eval_share)
        interval = eval_share * self.total_steps if eval_share else Fraction(self.eval_every_steps)
        self._steps, self._evaluations = interval.as_integer_ratio()

    def _stream_steps(self, config: Config, train: Data) -> int | None:
        max_batches, length = config.train.max_batches_per_epoch, length_of(train)
        if length is None:
            return max_batches
        size = 1 if isinstance(train, DataLoader) else self.batch_size
        size *= config.scaling.workers if gives_ready_batches(train) else 1
        batches = max(length // size if config.train.drop_last else math.ceil(length / size), 1)
        return min(batches, max_batches or batches)

    def steps_in(self, epochs: int, key: str) -> int:
        if epochs and not self.epoch_steps:
            raise InputError(
                f"{key} counts epochs, but the split 'train' has no length: count steps, "
                "or say how long an epoch is with train.max_batches_per_epoch"
            )
        return epochs * (self.epoch_steps or 0)

    def evaluates_at(self, step: int) -> bool:
        return step > 0 and self.evaluation_number(step) > self.evaluation_number(step - 1)

    def logs_at(self, step: int) -> bool:
        return _every(self._log_every_steps, step) or step >= self.total_steps

    def saves_at(self, step: int) -> bool:
        return _every(self._settings.checkpoint_every_steps, step)

    def draws_at(self, step: int) -> bool:
        return _every(self._settings.figures_every_steps, step)

    def keeps_at(self, step: int) -> bool:
        """Whether a snapshot of the weights is kept after `step` steps."""
        every = self._keep_every_steps
        return bool(every and step) and (step % every == 0 or step == self.total_steps)

    def evaluation_number(self, step: int) -> int:
        """How many evaluations are due after `step` steps. The last step always has one."""
        if step >= self.total_steps:
            return -(-self.total_steps * self._evaluations // self._steps)
        return step * self._evaluations // self._steps


def _every(interval: int | None, step: int) -> bool:
    return interval is not None and step % interval == 0
