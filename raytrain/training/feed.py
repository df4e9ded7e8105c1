"""One rank's part of each step's batch, loaded in this process or ahead of time by loader workers."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raytrain.config.schema import Config
from raytrain.families.base import Family
from raytrain.families.datasets import Batch, Data, batch_getter, collate, select_rows, to_device
from raytrain.training import seeds
from raytrain.training.plan import Plan
from raytrain.training.ranks import Ranks


class _StepBatches(Dataset):
    """Maps a step to the items that this rank trains on."""

    def __init__(self, data: Data, plan: Plan, ranks: Ranks, seed: int) -> None:
        self.data, self.plan, self.ranks, self.seed = data, plan, ranks, seed

    def own_rows(self, size: int) -> tuple[range, bool]:
        """This rank's rows of a batch, and whether they count.

        A rank left empty by a short batch must still join the reduction: it repeats the batch at weight 0.
        """
        rank, count = self.ranks.rank, self.ranks.size
        rows = range(rank * size // count, (rank + 1) * size // count)
        return (rows, True) if rows else (range(size), False)

    def __getitem__(self, step: int) -> Batch:
        indices = self.plan.indices(step)
        rows, _ = self.own_rows(len(indices))
        own = indices if len(rows) == len(indices) else indices[rows.start : rows.stop]
        if getter := batch_getter(self.data):
            return getter(own)
        items = []
        for row, index in zip(rows, own.tolist(), strict=True):
            # An item's augmentation then depends on neither the rank nor the loader worker.
            seeds.seed_globals(seeds.derive(self.seed, "item", step * self.plan.batch_size + row))
            items.append(self.data[index])
        return collate(self.data, items)


def _unchanged(batch: Batch) -> Batch:
    return batch


class Feed:
    def __init__(self, config: Config, train: Data, plan: Plan, ranks: Ranks) -> None:
        self._config, self._plan, self._ranks = config, plan, ranks
        self._source = _StepBatches(train, plan, ranks, config.seed)
        self._rng = torch.Generator()
        self._ahead: Iterator[Batch] | None = None
        self._next_step = -1

    def micro_batches(self, family: Family, step: int) -> list[tuple[Batch, float]]:
        """This rank's pieces of the step's batch, each with its share of the global batch."""
        size = len(self._plan.indices(step))
        rows, counts = self._source.own_rows(size)
        batch = self._load(step)
        seeds.seed_globals(
            seeds.derive(self._config.seed, "step", step * self._ranks.size + self._ranks.rank),
            self._ranks.device,
        )
        if type(family).draw is not Family.draw:
            batch = self._draw(family, batch, rows, size, step)
        batch = to_device(batch, self._ranks.device)
        pieces = min(self._config.train.micro_batches, len(rows))
        if pieces == 1:
            return [(batch, counts * len(rows) / size)]
        return [
            (select_rows(batch, piece, len(rows)), counts * len(piece) / size)
            for piece in torch.arange(len(rows)).tensor_split(pieces)
        ]

    def close(self) -> None:
        self._ahead = None

    def _draw(self, family: Family, batch: Batch, rows: range, size: int, step: int) -> Batch:
        self._rng.manual_seed(seeds.derive(self._config.seed, "draw", step))
        if len(rows) == size:
            return family.draw(batch, self._rng)
        # Drawing for a batch of the global size gives each item the noise it gets with one worker.
        filler: Tensor = (torch.arange(size) - rows.start) % len(rows)
        drawn = family.draw(select_rows(batch, filler, len(rows)), self._rng)
        return select_rows(drawn, torch.arange(rows.start, rows.stop), size)

    def _load(self, step: int) -> Batch:
        settings = self._config.data
        if not settings.loader_workers:
            return self._source[step]
        if self._ahead is None or step != self._next_step:
            loader = DataLoader(
                self._source,
                batch_size=None,
                sampler=range(step, self._plan.total_steps),
                collate_fn=_unchanged,
                num_workers=settings.loader_workers,
                prefetch_factor=settings.prefetch_batches,
                pin_memory=self._ranks.device.type == "cuda",
            )
            self._ahead = iter(loader)
        self._next_step = step + 1
        return next(self._ahead)
