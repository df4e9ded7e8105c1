"""One rank's part of each step's batch, loaded in this process or ahead of time by loader workers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raytrain import seeds
from raytrain.config.schema import Config
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.datasets import (
    Batch,
    Data,
    batch_getter,
    collate,
    is_plain_tensors,
    select_rows,
    to_device,
)
from raytrain.errors import require


def split_rows(rows: range, parts: int, full_size: int) -> list[range]:
    """At most `parts` even pieces, none larger than those of `full_size` rows.

    Within that limit no piece has a single row, which BatchNorm refuses.
    """
    needed = math.ceil(len(rows) / math.ceil(full_size / parts))
    count = min(parts, max(needed, len(rows) // 2))
    return [rows[number * len(rows) // count : (number + 1) * len(rows) // count] for number in range(count)]


@dataclass(frozen=True)
class Shard:
    """Which of a trial's workers this is, and where its batches go."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


class _Layout(NamedTuple):
    """One rank's part of a global batch."""

    rows: range
    pieces: list[range]
    # A rank left empty by a short batch must still join the reduction: it repeats another's at weight 0.
    is_counted: bool


class _StepBatches(Dataset):
    """Maps a step to this rank's items: one batch for each micro-batch, or a single one if `is_joined`."""

    def __init__(
        self, config: Config, data: Data, schedule: BatchSchedule, shard: Shard, is_joined: bool
    ) -> None:
        self._config, self._data, self._schedule, self._shard = config, data, schedule, shard
        self._is_joined = is_joined
        self._getter, self._may_draw = batch_getter(data), not is_plain_tensors(data)
        self._layouts: dict[int, _Layout] = {}

    def layout(self, size: int) -> _Layout:
        if size not in self._layouts:
            rank, count, full_size = self._shard.rank, self._shard.size, self._schedule.batch_size
            by_rank = split_rows(range(size), count, full_size)
            rows = by_rank[rank % len(by_rank)]
            pieces = split_rows(rows, self._config.train.micro_batches, math.ceil(full_size / count))
            self._layouts[size] = _Layout(rows, pieces, rank < len(by_rank))
        return self._layouts[size]

    def __getitem__(self, step: int) -> list[Batch]:
        indices = self._schedule.indices(step)
        rows, pieces, _ = self.layout(indices.numel())
        return [self._batch(indices, part, step) for part in ([rows] if self._is_joined else pieces)]

    def _batch(self, indices: Tensor, rows: range, step: int) -> Batch:
        own = indices if len(rows) == indices.numel() else indices[rows.start : rows.stop]
        if self._getter:
            if self._may_draw:
                self._seed_row(step, rows.start)
            return self._getter(own)
        items = []
        for row, index in zip(rows, own.tolist(), strict=True):
            self._seed_row(step, row)
            items.append(self._data[index])
        return collate(self._data, items)

    def _seed_row(self, step: int, row: int) -> None:
        """An item's augmentation then depends on neither the rank nor the loader worker."""
        seeds.seed_globals(seeds.derive(self._config.seed, "item", step * self._schedule.batch_size + row))


class _NoneOnError(Dataset):
    """A loader worker's exception would arrive as text, so the step is loaded again to raise it properly."""

    def __init__(self, source: _StepBatches) -> None:
        self._source = source

    def __getitem__(self, step: int) -> list[Batch] | None:
        try:
            return self._source[step]
        except Exception:
            return None


class BatchLoader:
    """Gives any step's batch, which follows from the seed and the step alone. `draw` adds its noise."""

    def __init__(
        self, config: Config, draw: Callable | None, train: Data, schedule: BatchSchedule, shard: Shard
    ) -> None:
        self._config, self._draw, self._schedule, self._shard = config, draw, schedule, shard
        self._source = _StepBatches(config, train, schedule, shard, is_joined=bool(draw))
        self._rng = torch.Generator()
        self._ahead: Iterator[list[Batch] | None] | None = None
        self._next_step = -1

    def micro_batches(self, step: int) -> list[tuple[Batch, float]]:
        """This rank's pieces of the step's batch, each with its share of the global batch."""
        size, shard = self._schedule.indices(step).numel(), self._shard
        rows, pieces, is_counted = self._source.layout(size)
        batches = self._load(step)
        seed = seeds.derive(self._config.seed, "step", step * shard.size + shard.rank)
        seeds.seed_globals(seed, shard.device)
        if self._draw:
            batches = self._drawn(batches[0], rows, pieces, size, step)
        return [
            (to_device(batch, shard.device), len(piece) / size if is_counted else 0.0)
            for batch, piece in zip(batches, pieces, strict=True)
        ]

    def _drawn(self, batch: Batch, rows: range, pieces: list[range], size: int, step: int) -> list[Batch]:
        self._rng.manual_seed(seeds.derive(self._config.seed, "draw", step))
        if len(rows) < size:
            # Drawing for a batch of the global size gives each item the noise it gets with one worker.
            batch = select_rows(batch, (torch.arange(size) - rows.start) % len(rows), len(rows))
        drawn = self._draw and self._draw(batch, self._rng)
        require(drawn is not None, "draw(batch, rng) must return the batch")
        if len(pieces[0]) == size:
            return [drawn]
        return [select_rows(drawn, torch.arange(piece.start, piece.stop), size) for piece in pieces]

    def _load(self, step: int) -> list[Batch]:
        settings = self._config.data
        if not settings.loader_workers:
            return self._source[step]
        if self._ahead is None or step != self._next_step:
            loader = DataLoader(
                _NoneOnError(self._source),
                batch_size=None,
                sampler=range(step, self._schedule.total_steps),
                collate_fn=lambda batches: batches,
                num_workers=settings.loader_workers,
                prefetch_factor=settings.prefetch_batches,
                pin_memory=self._shard.device.type == "cuda",
                # A spawned worker could not import a family that was loaded from a file.
                multiprocessing_context="fork",
            )
            self._ahead = iter(loader)
        self._next_step = step + 1
        return next(self._ahead) or self._source[step]
