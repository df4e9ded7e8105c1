"""Dividing a step's batch among ranks and micro-batches."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class Shard:
    """Which of a trial's workers this is, and where its batches go."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value. All ranks must ask."""
        return [value]


class Layout(NamedTuple):
    """One rank's part of a batch of `size` items."""

    size: int
    rows: range
    pieces: list[range]
    # A rank left empty by a short batch must still join the reduction: it repeats another's at weight 0.
    is_counted: bool


# One batch for each piece of the layout, or a single one for all its rows.
Loaded = tuple[Layout, list[Any]]


@lru_cache(maxsize=256)
def layout_of(size: int, full_size: int, micro_batches: int, rank: int = 0, ranks: int = 1) -> Layout:
    by_rank = split_rows(range(size), ranks, full_size)
    rows = by_rank[rank % len(by_rank)]
    return Layout(
        size, rows, split_rows(rows, micro_batches, math.ceil(full_size / ranks)), rank < len(by_rank)
    )


def split_rows(rows: range, parts: int, full_size: int) -> list[range]:
    """At most `parts` even pieces, none larger than those of `full_size` rows.

    Within that limit no piece has a single row, which BatchNorm refuses.
    """
    needed = math.ceil(len(rows) / math.ceil(full_size / parts))
    count = min(parts, max(needed, len(rows) // 2))
    return [rows[number * len(rows) // count : (number + 1) * len(rows) // count] for number in range(count)]
