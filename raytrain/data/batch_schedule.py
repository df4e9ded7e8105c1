"""How long a run is, when it is evaluated, and which items make up each step's batch."""

import math

import torch
from torch import Tensor

from raytrain import seeds
from raytrain.config.schema import Config
from raytrain.data.datasets import Data, shape_groups
from raytrain.errors import require

# Nine puts ASHA's rungs at a ninth and a third of the run.
_DEFAULT_EVALUATIONS = 9


class BatchSchedule:
    """The same on every rank and at every worker count, so ranks always take the same number of steps."""

    def __init__(self, config: Config, train: Data) -> None:
        settings, scaling = config.train, config.scaling
        self.batch_size = settings.batch_size * (scaling.workers if scaling.scale_batch else 1)
        self._seed, self._drop_last = config.seed, settings.drop_last
        self._groups = shape_groups(train)
        whole = math.floor if settings.drop_last else math.ceil
        batches = sum(whole(len(group) / self.batch_size) for group in self._groups)
        require(
            batches,
            f"train.drop_last leaves no batch: train.batch_size is {self.batch_size}, "
            f"but at most {max(map(len, self._groups))} items can share one",
        )
        self.steps_per_epoch = min(batches, settings.max_batches_per_epoch or batches)
        self.total_steps = settings.steps or (settings.epochs or 0) * self.steps_per_epoch
        self.eval_every_steps = (
            settings.eval_every_steps
            or (settings.eval_every_epochs or 0) * self.steps_per_epoch
            or math.ceil(self.total_steps / _DEFAULT_EVALUATIONS)
        )
        self._epoch = -1
        self._batches: list[Tensor] = []

    @property
    def eval_steps(self) -> list[int]:
        return [*range(self.eval_every_steps, self.total_steps, self.eval_every_steps), self.total_steps]

    def evaluates_at(self, step: int) -> bool:
        return step == self.total_steps or (step > 0 and step % self.eval_every_steps == 0)

    def indices(self, step: int) -> Tensor:
        """The global batch that follows `step` finished steps."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._shuffle(epoch)
        return self._batches[position]

    def _shuffle(self, epoch: int) -> list[Tensor]:
        rng = torch.Generator().manual_seed(seeds.derive(self._seed, "order", epoch))
        batches = [
            batch
            for group in self._groups
            for batch in group[torch.randperm(len(group), generator=rng)].split(self.batch_size)
            if not self._drop_last or len(batch) == self.batch_size
        ]
        if len(self._groups) > 1:
            batches = [batches[index] for index in torch.randperm(len(batches), generator=rng).tolist()]
        return batches
