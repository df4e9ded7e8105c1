"""Replaying a step as a graph, once that is shown to give what the step itself gives.

A graph freezes all that Python did: a counter, a coin flip, a branch, a float. So two steps must leave
Python's state alone and trace to the same operations, and a replay must give an eager step's result. The loop
asks for the trace to be checked again before it scores or saves anything.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from raytrain import seeds
from raytrain.config.schema import Config
from raytrain.data.batch_loader import Piece
from raytrain.data.containers import leaves, mapped
from raytrain.errors import one_line
from raytrain.output import logger
from raytrain.training.capture.graphs import GRAPHS, Graph
from raytrain.training.capture.python_state import python_state
from raytrain.training.capture.tracing import Trace, traced
from raytrain.training.distributed import DistributedContext
from raytrain.training.records import Record
from raytrain.training.state import TrainingState
from raytrain.training.step import Step

# The first steps make the optimizers' state and the caches of libraries.
_WARM_UP_STEPS = 2
# Each graph keeps the memory of a step.
_MOST_GRAPHS = 4
_PATIENCE_STEPS = 100
# Some kernels add in a changing order, and Adam enlarges that where a gradient is nearly 0.
_NUMBERS_TOLERANCE, _MOVEMENT_TOLERANCE = 1e-3, 0.05


class _NotReplayable(Exception):
    pass


@dataclass
class _Variant:
    """The steps whose batches have one form. Each batch is copied into `pieces`."""

    pieces: list[Piece]
    averages: bool
    trace: Trace | None = None
    graph: Graph | None = None
    is_unchecked: bool = False


def why_not_capturable(config: Config, state: TrainingState, distributed: DistributedContext) -> str | None:
    """As far as that follows from the settings."""
    obstacles = {
        "it needs scaling.workers=1": max(distributed.size, config.scaling.workers) > 1,
        "train.compile is on": config.train.compile,
        "ema.on_cpu is on": config.ema.on_cpu and state.decays,
        "it needs Adam, AdamW or SGD with fused=True": not all(
            o.skips_on_device for o in state.optimizers.values()
        ),
        "it needs a GPU": distributed.device.type not in GRAPHS,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def warn_of_eager(reason: str) -> None:
    logger.warning(f"the step is not captured, and runs as it is: {reason}")


class CapturedStep:
    def __init__(self, step: Step, state: TrainingState) -> None:
        self._step, self._state, self._device = step, state, step.halted.device
        self._variants: dict[str, _Variant] = {}
        self._steps, self.has_given_up = 0, False

    @property
    def is_unchecked(self) -> bool:
        """Whether steps were replayed since `check`."""
        return any(variant.is_unchecked for variant in self._variants.values())

    def forget(self) -> None:
        """After a reset, the optimizers have other tensors than those that the graphs update."""
        self._variants, self._steps = {}, 0

    def run(self, pieces: list[Piece], averages: bool) -> list[Record]:
        self._steps += 1
        if (
            self.has_given_up
            or self._steps <= _WARM_UP_STEPS
            or not (variant := self._variant(pieces, averages))
        ):
            return self._step.run(pieces, averages)
        if variant.graph:
            variant.graph.replay()
            variant.is_unchecked = True
            return [replace(record, numbers=record.numbers.clone()) for record in variant.graph.result]
        try:
            return self._prove(variant)
        except _NotReplayable as reason:
            self._give_up(str(reason))
            return self._step.records

    def _variant(self, pieces: list[Piece], averages: bool) -> _Variant | None:
        """With these batches in it. None if there are too many."""
        parts = [leaf for piece in pieces for leaf in leaves(piece.batch)]
        key = repr([[(_form(piece.batch), piece.share) for piece in pieces], averages])
        if variant := self._variants.get(key):
            for own, part in zip(
                (leaf for p in variant.pieces for leaf in leaves(p.batch)), parts, strict=True
            ):
                if isinstance(own, Tensor):
                    own.detach().copy_(part)
        elif not all(isinstance(part, Tensor | bool | int | float | str | None) for part in parts):
            self._give_up("its batches hold other things than tensors, numbers and text")
        elif len(self._variants) < _MOST_GRAPHS:
            variant = self._variants[key] = _Variant(
                [Piece(_rebuilt(p.batch, Tensor.clone), p.share) for p in pieces], averages
            )
        elif not any(each.graph for each in self._variants.values()) and self._steps > _PATIENCE_STEPS:
            self._give_up(
                "its batches keep changing in shape, or in the numbers and text beside their tensors"
            )
        return variant

    def _run(self, variant: _Variant) -> list[Record]:
        # A family may add to its batch, or take from it.
        pieces = [Piece(_rebuilt(p.batch, lambda tensor: tensor), p.share) for p in variant.pieces]
        return self._step.run(pieces, variant.averages)

    def _give_up(self, reason: str) -> None:
        self.has_given_up = True
        warn_of_eager(reason)

    def _prove(self, variant: _Variant) -> list[Record]:
        """Runs the step eagerly, and the second time also captures it. Raises only after the step has run."""
        first, before = variant.trace, self._copies(variant) if variant.trace else []
        with _generators_kept(self._device) if first else ExitStack():
            trace = variant.trace = self._traced(variant)
        records = self._step.records
        if reason := trace.obstacle or (first and first.difference(trace)):
            raise _NotReplayable(reason)
        # While updates are skipped, there would be nothing to compare.
        if first and not self._step.halted.item():
            try:
                variant.graph = self._checked_graph(variant, before, records)
            finally:
                self._step.records = records
        return records

    def _traced(self, variant: _Variant) -> Trace:
        before = python_state(self._state.family)
        with traced(self._device) as trace:
            records = self._run(variant)
        after = python_state(self._state.family)
        if changed := [name for name in after if after[name] != before.get(name)]:
            trace.obstacle = f"it changes {changed[0]}, which a replay would not"
        trace.operations.append((repr([record.plain for record in records]), "raytrain.log"))
        return trace

    def _checked_graph(self, variant: _Variant, before: list[Tensor], records: list[Record]) -> Graph:
        """Goes back before the step that has just run, and replays it. Then the eager result stands."""
        with self._undone(variant) as after, ExitStack() as stack:
            for group in (
                group for each in self._state.optimizers.values() for group in each.inner.param_groups
            ):
                # Adam refuses to be captured without this, although its fused kernel is the same.
                stack.enter_context(mock.patch.dict(group, capturable=self._device.type == "cuda"))
            try:
                with _generators_kept(self._device):
                    graph = GRAPHS[self._device.type](lambda: self._run(variant))
            except RuntimeError as error:
                raise _NotReplayable(f"capturing fails: {one_line(error):.200}") from error
            self._write(variant, before)
            graph.replay()
            numbers = [torch.cat([record.numbers for record in each]) for each in (graph.result, records)]
            replayed = self._tensors(variant)
            is_close = _distance(replayed, after) <= _MOVEMENT_TOLERANCE * _distance(before, after)
            if not (
                is_close and torch.allclose(numbers[0], numbers[1], rtol=_NUMBERS_TOLERANCE, equal_nan=True)
            ):
                raise _NotReplayable("a replay gives another result than the step itself")
        return graph

    def check(self) -> bool:
        """Trace each step that was replayed, and undo that. False if the replays cannot be trusted."""
        for variant in (variant for variant in self._variants.values() if variant.is_unchecked):
            assert variant.trace
            with self._undone(variant), _generators_kept(self._device):
                trace = self._traced(variant)
            if reason := trace.obstacle or variant.trace.difference(trace):
                self._give_up(f"{reason}. The steps since the last check are trained again")
                return False
            variant.is_unchecked = False
        return True

    def _tensors(self, variant: _Variant) -> list[Tensor]:
        """All that a step may write to. A family may change its batch in place."""
        state = self._state
        moments = [each.inner.state_dict()["state"] for each in state.optimizers.values()]
        masters = [[flat.master, flat.values] for flat in state.params.flats.values()]
        found = [masters, moments, state.ema.state(), self._step.tensors(), list(state.family.buffers())]
        return [
            leaf
            for leaf in leaves([found, [piece.batch for piece in variant.pieces]])
            if isinstance(leaf, Tensor)
        ]

    def _copies(self, variant: _Variant) -> list[Tensor]:
        return [tensor.detach().clone() for tensor in self._tensors(variant)]

    @torch.no_grad()
    def _write(self, variant: _Variant, values: list[Tensor]) -> None:
        for tensor, value in zip(self._tensors(variant), values, strict=True):
            tensor.copy_(value)

    @contextmanager
    def _undone(self, variant: _Variant) -> Iterator[list[Tensor]]:
        copies = self._copies(variant)
        try:
            yield copies
        finally:
            self._write(variant, copies)


@contextmanager
def _generators_kept(device: torch.device) -> Iterator[None]:
    with seeds.globals_kept(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


def _rebuilt(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return (
        function(batch) if isinstance(batch, Tensor) else mapped(batch, lambda part: _rebuilt(part, function))
    )


def _form(batch: Any) -> Any:
    """All of a batch but the values in its tensors, with the order of its keys."""
    if isinstance(batch, Tensor):
        return batch.shape, batch.dtype, batch.stride()
    parts: list[Any] = []
    mapped(batch, lambda part: parts.append(_form(part)))
    return type(batch), list(batch) if isinstance(batch, Mapping) else None, parts or batch


@torch.no_grad()
def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    """Counters are left out, as they move alike whatever was computed."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a.ndim and a.is_floating_point()]
    return sum(float((a.float() - b.float()).nan_to_num().square().sum()) for a, b in pairs) ** 0.5
