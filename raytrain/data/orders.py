"""Which items of a map-style dataset make up each step's batch."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from raytrain import seeds
from raytrain.data.datasets import Data, shape_groups
from raytrain.errors import InputError, require

# A permutation in memory takes 4 bytes an item, so a larger dataset computes each batch's indices on demand.
_MAX_ITEMS_IN_MEMORY = 2**25
_FEISTEL_ROUNDS = 6


class ShuffledOrder:
    """Gives each item once per epoch, in an order that depends only on the seed and the epoch."""

    def __init__(
        self, data: Data, batch_size: int, drop_last: bool, max_batches: int | None, seed: int
    ) -> None:
        self._size, self._drop_last, self._seed = batch_size, drop_last, seed
        self._groups = shape_groups(data)
        counts = [
            len(group) // batch_size if drop_last else -(-len(group) // batch_size) for group in self._groups
        ]
        require(
            sum(counts),
            f"train.drop_last leaves no batch: train.batch_size is {batch_size}, "
            f"but at most {max(map(len, self._groups))} items can share one",
        )
        self.steps_per_epoch = min(sum(counts), max_batches or sum(counts))
        self._epoch, self._shuffled = -1, torch.empty(0)
        self._batches: list[Tensor] = []

    def indices(self, step: int) -> Tensor:
        epoch, position = divmod(step, self.steps_per_epoch)
        count, has_one_shape, start = len(self._groups[0]), len(self._groups) == 1, position * self._size
        if has_one_shape and count > _MAX_ITEMS_IN_MEMORY:
            positions = np.arange(start, min(start + self._size, count))
            return torch.from_numpy(permuted(positions, count, seeds.derive(self._seed, "order", epoch)))
        if epoch != self._epoch:
            self._epoch, rng = epoch, torch.Generator().manual_seed(seeds.derive(self._seed, "order", epoch))
            if has_one_shape:
                self._shuffled = torch.randperm(count, generator=rng, dtype=torch.int32)
            else:
                self._batches = self._by_shape(rng)
        return self._shuffled[start : start + self._size].long() if has_one_shape else self._batches[position]

    def _by_shape(self, rng: torch.Generator) -> list[Tensor]:
        batches = [
            batch
            for group in self._groups
            for batch in torch.tensor(group)[torch.randperm(len(group), generator=rng)].split(self._size)
            if not self._drop_last or len(batch) == self._size
        ]
        return [batches[index] for index in torch.randperm(len(batches), generator=rng).tolist()]


def permuted(positions: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The entries at `positions` of a permutation of `range(count)`: a Feistel network with cycle walking."""
    bits = np.uint64(math.ceil(count.bit_length() / 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    keys = np.random.SeedSequence(seed).generate_state(_FEISTEL_ROUNDS, np.uint64)
    values, pending = positions.astype(np.uint64), np.ones(len(positions), bool)
    while pending.any():
        left, right = values[pending] >> bits, values[pending] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ (mixed >> np.uint64(32)) & mask
        values[pending] = left << bits | right
        pending = values >= count
    return values.astype(np.int64)


class SamplerOrder:
    """The batches of a loader's own sampler. To reach any step, a copy of it is replayed from the start."""

    def __init__(self, loader: DataLoader, max_batches: int | None, seed: int) -> None:
        self._loader, self._max_batches, self._seed = loader, max_batches, seed
        try:
            self.steps_per_epoch: int | None = min(len(loader), max_batches or len(loader))
        except TypeError:
            self.steps_per_epoch = max_batches
        self._batches: Iterator[list[Any]] = iter(())
        self._step: float = math.inf
        self._batch: list[Any] = []

    def indices(self, step: int) -> list[Any]:
        if step < self._step:
            self._batches, self._step = self._epochs(), -1
        while self._step < step:
            self._step += 1
            seeds.seed_globals(seeds.derive(self._seed, "order", int(self._step)))
            self._batch = next(self._batches)
        return self._batch

    def _epochs(self) -> Iterator[list[Any]]:
        data, epoch = self._loader.dataset, 0
        try:
            sampler: Any = copy.deepcopy(self._loader.batch_sampler, {id(data): data})
        except TypeError as error:
            raise InputError(f"the sampler of the split 'train' must be copyable, but: {error}") from error
        while True:
            set_epoch(epoch, sampler, getattr(sampler, "sampler", None))
            count = 0
            for count, batch in enumerate(sampler, 1):
                yield batch.tolist() if hasattr(batch, "tolist") else list(batch)
                if count == self._max_batches:
                    break
            require(count, f"the sampler of the split 'train' gives no batch in epoch {epoch}")
            epoch += 1


def set_epoch(epoch: int, *sources: Any) -> None:
    """Calls `set_epoch` where it exists, since a `DistributedSampler` and many streams reshuffle by it."""
    for source in sources:
        if callable(method := getattr(source, "set_epoch", None)):
            method(epoch)
