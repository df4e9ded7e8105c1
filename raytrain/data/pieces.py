"""Dividing a step's batch among ranks and micro-batches."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class Shard:
    """A worker's rank, the world size of its trial, and the device that its batches go to."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`. This is a collective call, so all ranks must make it."""
        return [value]


class BatchLayout(NamedTuple):
    """One rank's rows of a batch of `size` items, and the rows of each of its micro-batches."""

    size: int
    rows: range
    micro_batches: list[range]
    # A rank that a short batch leaves empty must still join the all-reduce, so it repeats rows at weight 0.
    is_padding: bool


# A source returns either one batch for each micro-batch of the layout, or a single batch of all its rows.
LoadedBatch = tuple[BatchLayout, list[Any]]


@lru_cache(maxsize=256)
def layout_of(size: int, full_size: int, micro_batches: int, rank: int = 0, ranks: int = 1) -> BatchLayout:
    by_rank = split_rows(range(size), ranks, full_size)
    rows = by_rank[rank % len(by_rank)]
    parts = split_rows(rows, micro_batches, math.ceil(full_size / ranks))
    return BatchLayout(size, rows, parts, is_padding=rank >= len(by_rank))


def split_rows(rows: range, parts: int, full_size: int) -> list[range]:
    """Splits `rows` evenly into at most `parts` ranges, none longer than it would be with `full_size` rows.

    A range of a single row is avoided where that limit allows, since BatchNorm refuses it.
    """
    needed = math.ceil(len(rows) / math.ceil(full_size / parts))
    count = min(parts, max(needed, len(rows) // 2))
    return [rows[number * len(rows) // count : (number + 1) * len(rows) // count] for number in range(count)]
