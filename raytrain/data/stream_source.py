"""The batches of a stream, pass after pass, and its position for a checkpoint."""

import math
import warnings
import weakref
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from raytrain import seeds
from raytrain.config.schema import Config
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.containers import digest, leaves, row_count, select_rows
from raytrain.data.datasets import Batch, Data, collate, gives_ready_batches
from raytrain.data.orders import set_epoch
from raytrain.data.pieces import Layout, Loaded, Shard, layout_of
from raytrain.errors import require
from raytrain.output import logger


@dataclass
class Position:
    """Where one rank's stream stands. A pass runs from its start to its end."""

    ranks: int
    loader_workers: int
    passes: int = 0
    batches: int = 0
    # The stream is the same on every rank, so they take its batches in turn. None until that is known.
    is_shared: bool | None = None
    # From a stream that has `state_dict`.
    state: Any = None
    # Of the batch that follows, to notice a resume that is not exact.
    digest: str | None = None


class StreamSource:
    """Each rank reads whole batches of its own. A stream without `state_dict` resumes by reading again."""

    is_sharded = True

    def __init__(
        self, config: Config, train: Data, schedule: BatchSchedule, shard: Shard, is_joined: bool
    ) -> None:
        self._config, self._train, self._shard, self._is_joined = config, train, shard, is_joined
        self._is_ready_made = gives_ready_batches(train)
        self._loader: Any = train if self._is_ready_made else self._item_loader(schedule.batch_size)
        self._at = Position(shard.size, self._loader.num_workers)
        self._batches: Iterator[Any] | None = None
        # False once a resume has given another batch than the checkpoint expected.
        self.is_exact = True
        # Read ahead for a checkpoint, with the position before it.
        self._ahead: tuple[Position, tuple[int, list[Batch]]] | None = None

    def _item_loader(self, batch_size: int) -> DataLoader:
        train, settings = self._train, self._config.data
        own = train if isinstance(train, DataLoader) else DataLoader(train, batch_size)
        workers = own.num_workers or settings.loader_workers
        arguments: dict[str, Any] = {
            "batch_size": math.ceil((own.batch_size or 1) / self._shard.size),
            "drop_last": own.drop_last if own is train else self._config.train.drop_last,
            # Without a cycle, the loader's workers end with the trial.
            "collate_fn": partial(StreamSource._collate, weakref.proxy(self)),
            "num_workers": workers,
            "prefetch_factor": (own.prefetch_factor or settings.prefetch_batches) if workers else None,
            "worker_init_fn": own.worker_init_fn,
            # Without workers, items may lie on the GPU already, and those cannot be pinned.
            "pin_memory": workers > 0 and self._shard.device.type != "cpu",
            "multiprocessing_context": "fork" if workers else None,
        }
        if not (hasattr(own, "state_dict") or hasattr(own.dataset, "state_dict")):
            return DataLoader(own.dataset, **arguments)
        from torchdata.stateful_dataloader import StatefulDataLoader

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital")
            return StatefulDataLoader(own.dataset, **arguments)

    def _layout(self, size: int) -> Layout:
        full_size = size if self._is_ready_made else self._loader.batch_size or size
        return layout_of(size, full_size, self._config.train.micro_batches)

    def _collate(self, items: list[Any]) -> tuple[int, list[Batch]]:
        pieces = [range(len(items))] if self._is_joined else self._layout(len(items)).pieces
        return len(items), [collate(self._train, items[piece.start : piece.stop]) for piece in pieces]

    def _divided(self, batch: Batch) -> tuple[int, list[Batch]]:
        pieces = self._layout(size := row_count(batch)).pieces
        if self._is_joined or len(pieces) == 1:
            return size, [batch]
        for leaf in leaves(batch):
            is_rows = isinstance(leaf, torch.Tensor) and leaf.shape[:1] in ((), (size,))
            require(
                is_rows or isinstance(leaf, str | None),
                "train.micro_batches can divide a ready-made batch only if it is tensors with a row for each "
                "item: let the stream give items, and collate them in a DataLoader",
            )
        return size, [select_rows(batch, torch.arange(piece.start, piece.stop), size) for piece in pieces]

    def load(self, step: int) -> Loaded:
        """Steps must come in order."""
        (size, batches), self._ahead = self._ahead[1] if self._ahead else self._own_batch(), None
        return self._layout(size), batches

    def _own_batch(self) -> tuple[int, list[Batch]]:
        at, shard, first = self._at, self._shard, self._next()
        if at.is_shared is None:
            digests = set(shard.gather(digest(first[1])))
            at.is_shared = shard.size > 1 and len(digests) == 1 and None not in digests
        return [first, *(self._next() for _ in range(shard.size - 1))][shard.rank] if at.is_shared else first

    def _next(self) -> tuple[int, list[Batch]]:
        at = self._at
        while True:
            if self._batches is None:
                self._batches = self._begin_pass()
            self._seed(at.batches + 1)
            try:
                batch = next(self._batches)
                break
            except StopIteration:
                again = ", although it gave some before: it must start again each time" if at.passes else ""
                require(at.batches, f"the split 'train' gives no batch{again}")
                self._batches, at.passes, at.batches = None, at.passes + 1, 0
        at.batches += 1
        return self._divided(batch) if self._is_ready_made else batch

    def _begin_pass(self) -> Iterator[Any]:
        self._seed(0)
        set_epoch(self._at.passes, self._loader.dataset, self._loader.sampler)
        return iter(self._loader)

    def _seed(self, count: int) -> None:
        """Alike on all ranks, which must agree on a shuffle in order to divide it."""
        seeds.seed_globals(seeds.derive(self._config.seed, f"pass {self._at.passes}", count))

    def position(self) -> dict[str, Any]:
        """All ranks must ask."""
        if not self._ahead:
            before = Position(**vars(self._at))
            if self._batches is not None and hasattr(self._loader, "state_dict"):
                before.state = deepcopy(self._loader.state_dict())
            batch = self._own_batch()
            before.digest, self._ahead = digest(batch[1]), (before, batch)
        return vars(self._ahead[0])

    def seek(self, positions: list[dict[str, Any]]) -> None:
        """Go on from what `position` gave on each rank."""
        saved, at = Position(**positions[self._shard.rank % len(positions)]), self._at
        if (saved.ranks, saved.loader_workers) != (at.ranks, at.loader_workers):
            at.passes = 1 + max(position["passes"] for position in positions)
            logger.warning(
                "a stream resumes exactly only with as many workers as before, so it starts a new pass"
            )
            return
        at.passes, at.is_shared = saved.passes, saved.is_shared
        if saved.state is not None:
            self._loader.load_state_dict(saved.state)
            self._batches, at.batches = self._begin_pass(), saved.batches
        while at.batches < saved.batches and at.passes == saved.passes:
            self._next()
        self.is_exact = self.position()["digest"] == saved.digest
