"""One rank's micro-batches of each step, with their noise, on its device."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from raytrain import seeds
from raytrain.config.schema import Config
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.containers import select_rows, to_device
from raytrain.data.datasets import Batch, Data
from raytrain.data.indexed_source import IndexedSource
from raytrain.data.pieces import BatchLayout, Shard
from raytrain.data.stream_source import StreamSource
from raytrain.errors import require


class Piece(NamedTuple):
    """A micro-batch, with its share of the step's items over all ranks."""

    batch: Batch
    share: float


class BatchLoader:
    """Loads each step's micro-batches. `draw` is the family's function that adds noise to a batch."""

    def __init__(
        self, config: Config, draw: Callable | None, train: Data, schedule: BatchSchedule, shard: Shard
    ) -> None:
        self._seed, self._draw, self._shard, self._rng = config.seed, draw, shard, torch.Generator()
        kind = IndexedSource if schedule.order else StreamSource
        self._source = kind(config, train, schedule, shard, keeps_whole=bool(draw))
        self.stream = self._source if isinstance(self._source, StreamSource) else None
        self.schedule, self.device = schedule, shard.device
        # Steps cannot be skipped with a stream or with loader workers, since both read in order.
        self.can_skip_steps = isinstance(self._source, IndexedSource) and not self._source.workers
        # These are the latest step's number of items over all ranks, and its smallest micro-batch size.
        self.items = self.smallest_piece = 0

    def micro_batches(self, step: int) -> list[Piece]:
        """The step's micro-batches on the device. This also seeds the global generators for the step."""
        return self.uploaded(self.host_batches(step))

    def uploaded(self, pieces: list[Piece]) -> list[Piece]:
        return [Piece(to_device(batch, self.device), share) for batch, share in pieces]

    def host_batches(self, step: int) -> list[Piece]:
        (layout, batches), shard = self._source.load(step), self._shard
        self.seed_globals(step)
        if self._draw:
            counter = step * shard.size + shard.rank if self._source.is_sharded else step
            batches = self._with_noise(batches[0], layout, counter)
        self.items = layout.size * (shard.size if self._source.is_sharded else 1)
        self.smallest_piece = min(map(len, layout.micro_batches))
        return [
            Piece(batch, 0.0 if layout.is_padding else len(rows) / self.items)
            for batch, rows in zip(batches, layout.micro_batches, strict=True)
        ]

    def seed_globals(self, step: int) -> None:
        shard = self._shard
        seeds.seed_globals(seeds.derive(self._seed, "step", step * shard.size + shard.rank), shard.device)

    def _with_noise(self, batch: Batch, layout: BatchLayout, counter: int) -> list[Batch]:
        size, rows, micro_batches, _ = layout
        self._rng.manual_seed(seeds.derive(self._seed, "draw", counter))
        if len(rows) < size:
            # Drawing for a batch of the global size gives each item the noise it gets with one worker.
            batch = select_rows(batch, (torch.arange(size) - rows.start) % len(rows), len(rows))
        drawn = self._draw and self._draw(batch, self._rng)
        require(drawn is not None, "draw(batch, rng) must return the batch")
        if len(micro_batches[0]) == size:
            return [drawn]
        return [select_rows(drawn, torch.arange(part.start, part.stop), size) for part in micro_batches]
