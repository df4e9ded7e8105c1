"""What a step leaves on the device, and how that enters the counters once it is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from raytrain.training.state import Counters, Sums


@dataclass
class Record:
    """One update's `numbers`: the unweighted terms, the squared gradient norm and the logged tensors."""

    terms: list[str]
    logged: list[str]
    numbers: Tensor
    # Values that were logged as Python numbers never go to the device.
    plain: dict[str, float] = field(default_factory=dict)


# Once a step is read, each of its records comes with its numbers on the host.
Read = list[tuple[Record, list[float]]]


def read(steps: list[list[Record]]) -> list[Read]:
    """Fetches the numbers of all the steps together, so that the host waits for the device only once."""
    tensors = [record.numbers for records in steps for record in records]
    numbers = iter((torch.cat(tensors) if len(tensors) > 1 else tensors[0]).tolist() if tensors else ())
    return [[(record, list(islice(numbers, len(record.numbers)))) for record in records] for records in steps]


def count(step: Read, weights: Mapping[str, float], counters: Counters) -> str | None:
    """Adds one step to the counters. Returns "loss" or "gradient" if that was not finite."""
    terms: list[tuple[str, float]] = []
    logged: list[tuple[str, float]] = []
    square = 0.0
    for record, values in step:
        own, (own_square, *others) = values[: len(record.terms)], values[len(record.terms) :]
        if not all(map(math.isfinite, [*own, own_square])):
            # An earlier stage's update has been applied, so it counts.
            counters.updates += bool(terms)
            return "gradient" if all(map(math.isfinite, own)) else "loss"
        terms += zip(record.terms, own, strict=True)
        logged += [*zip(record.logged, others, strict=True), *record.plain.items()]
        square += own_square
    counters.updates += 1
    loss = sum(weights[name] * term for name, term in terms)
    _add(counters.terms, terms)
    _add(counters.logged, [("loss", loss), ("grad_norm", math.sqrt(square))] if terms else [])
    _add(counters.logged, [(f"train_{name}", value) for name, value in terms])
    _add(counters.logged, [(f"train_{name.removeprefix('train_')}", value) for name, value in logged])
    return None


def _add(sums: Sums, values: list[tuple[str, float]]) -> None:
    for name, value in values:
        total, number = sums.get(name, (0.0, 0))
        sums[name] = [total + value, number + 1]


def means(sums: Sums) -> dict[str, float]:
    return {name: total / number for name, (total, number) in sums.items()}
