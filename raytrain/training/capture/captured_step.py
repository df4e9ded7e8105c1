"""Replaying a step as a graph, once that is shown to give what the step itself gives.

A graph freezes all that Python did: a counter, a coin flip, a branch, a float. So a step must leave Python's
state alone and trace to the same operations each time, and a replay must give an eager step's result.
Every trial captures its own graphs, but equal trials of one process need only one such proof.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from unittest import mock

from torch import Tensor

from raytrain.config.schema import Config
from raytrain.data.batch_loader import BatchLoader
from raytrain.data.containers import leaves
from raytrain.errors import one_line
from raytrain.model.devices import backup_copies, generators_kept
from raytrain.model.family import own_draw
from raytrain.model.tensor_files import cpu_copy
from raytrain.output import logger
from raytrain.training.capture.batches import Batches, SharedBatches
from raytrain.training.capture.comparison import is_same_step, write
from raytrain.training.capture.own_stream import OwnStream
from raytrain.training.capture.python_state import (
    PARTLY_READ,
    State,
    first_change,
    generator_states,
    python_state,
)
from raytrain.training.capture.sizing import has_small_kernels, is_worth_capturing
from raytrain.training.capture.tracing import Trace, Writes, traced, waits_noted
from raytrain.training.distributed import DistributedContext
from raytrain.training.meter import free_memory
from raytrain.training.records import Record
from raytrain.training.state import TrainingState
from raytrain.training.step import Step

_MOST_GRAPHS = 4
_PATIENCE_STEPS = 100
_STEPS_PER_TURN = 8
_KEPT_PROOFS = 64


class CaptureFailed(Exception):
    """The trainer's state is wrong, as after replays of steps that Python would have run otherwise."""


@dataclass(eq=False)
class Proof:
    """What is known of the step of all trials that differ only in the optimizers, EMAs and loss weights."""

    # For each form of batches, this is the trace that a replay was found to match.
    traces: dict[str | None, Trace] = field(default_factory=dict)
    # After each of these steps, some trial has traced again, so no other needs to.
    checked_steps: set[int] = field(default_factory=set)
    obstacle: str | None = None
    has_small_kernels: bool | None = None


class SharedCaptures:
    """What the captured trials of one process share."""

    def __init__(self) -> None:
        self.proof_of: Callable[[int], Proof] = lru_cache(_KEPT_PROOFS)(lambda key: Proof())
        self.batches, self.is_announced = SharedBatches(), False


@dataclass
class _Variant:
    """The steps whose batches have one form. Each batch is copied into `inputs`."""

    inputs: Batches
    updates_ema: bool
    # The first such step makes the optimizers' state and the caches of libraries.
    is_warm: bool = False
    graph: Any = None
    records: list[Record] = field(default_factory=list)
    addresses: dict[int, int] = field(default_factory=dict)


def warn_of_eager(reason: str) -> None:
    logger.warning(f"the step is not captured as a CUDA graph, which would speed up a small model: {reason}")


@contextmanager
def _failing_as(reason: str) -> Iterator[None]:
    """Sound code may fail only under tracing. A fault of its own will show again in eager steps."""
    try:
        yield
    except Exception as error:
        raise CaptureFailed(f"{reason}: {one_line(error):.200}") from error


class CapturedStep(Step):
    """Trials with the same `data_key` may share their batches. None stands for a trial that shares none."""

    def __init__(
        self,
        config: Config,
        state: TrainingState,
        distributed: DistributedContext,
        own: OwnStream,
        shared: SharedCaptures,
        data_key: object,
    ) -> None:
        super().__init__(config, state, distributed)
        self._own, self._shared, self._data_key, self._device = own, shared, data_key, distributed.device
        self.is_captured, self.steps_per_turn = True, _STEPS_PER_TURN
        self._proof = Proof()
        self.forget()

    @property
    def gains_from_pack(self) -> bool | None:
        return self.is_captured and self._proof.has_small_kernels

    def forget(self) -> None:
        self._variants: dict[tuple[str | None, bool], _Variant] = {}
        self._own.drop_graphs()
        self._python_state: State | None = None
        self._addresses: dict[int, int] = {}
        self._steps_run, self._has_replayed = 0, False

    def verify(self) -> None:
        if self._python_state is None:
            return
        if changed := first_change(self._python_state, self._read_python_state()):
            self._refuse_replays(f"{changed} has changed, which a replay does not see")
            # No step was replayed since the change, so capturing new graphs is enough.
            return self.forget()
        proof, step = self._proof, self._state.counters.step
        if self._has_replayed and step not in proof.checked_steps:
            proof.checked_steps.add(step)
            for variant in self._variants.values():
                proof.obstacle = proof.obstacle or (self._check(variant) if variant.graph else None)
        self._give_up_for(proof.obstacle)
        self._has_replayed = False

    def load(self, loader: BatchLoader, step: int) -> int:
        if self.is_captured and self._steps_run and self._python_state is None:
            self._find_proof(loader)
        if self._python_state is None:
            return super().load(loader, step)
        # What was not read of the family may make its `draw` differ from that of another trial.
        is_equal = PARTLY_READ not in self._python_state or not own_draw(self._state.family)
        if self._data_key and self._proof.traces and loader.can_skip_steps and is_equal:
            key = self._proof, self._data_key, self._config.seed
            self._batches = self._shared.batches.load(key, step, loader, self._own)
        else:
            self._batches = Batches(loader.micro_batches(step), loader.items)
        return self._batches.items

    def _find_proof(self, loader: BatchLoader) -> None:
        config = self._config
        if config.train.capture == "auto" and not is_worth_capturing(
            self._tensors(), loader.schedule, config.scaling
        ):
            return self._give_up()
        self._python_state = self._read_python_state()
        settings = repr([type(self._state.family), config.model, config.data, config.train])
        self._proof = self._shared.proof_of(hash((settings, *self._python_state.items())))

    def _read_python_state(self) -> State:
        with _failing_as("its attributes cannot be read"):
            return python_state(self._state.family, self._addresses)

    def run(self, updates_ema: bool) -> list[Record]:
        self._steps_run += 1
        if self._python_state is None:
            return super().run(updates_ema)
        if variant := self._variant(updates_ema):
            if not variant.is_warm:
                return self._warm_up(variant)
            if variant.inputs.form not in self._proof.traces:
                return self._prove(variant)
            if variant.graph or self._capture(variant):
                variant.graph.replay()
                self._has_replayed = True
                return [Record(r.terms, r.logged, r.numbers.clone(), r.plain) for r in variant.records]
        return self.compute(self._batches.rebuilt(Tensor.clone), updates_ema)

    def _variant(self, updates_ema: bool) -> _Variant | None:
        """The variant for this step, filled with its batches. None if the step gets no graph."""
        batches = self._batches
        if self._proof.obstacle:
            self._give_up_for(self._proof.obstacle)
        elif variant := self._variants.get((batches.form, updates_ema)):
            variant.inputs.fill_from(batches)
            return variant
        elif not batches.form:
            self._give_up_for("its batches hold other things than dense tensors, numbers and text")
        elif len(self._variants) < _MOST_GRAPHS:
            inputs = Batches(batches.rebuilt(Tensor.clone), batches.items)
            return self._variants.setdefault((batches.form, updates_ema), _Variant(inputs, updates_ema))
        elif self._steps_run > _PATIENCE_STEPS and not any(each.graph for each in self._variants.values()):
            self._give_up_for("its batches keep changing in shape, or in the values beside their tensors")
        return None

    def _compute(self, variant: _Variant) -> list[Record]:
        # The containers are rebuilt, since a family may add to its batch or take from it.
        return self.compute(variant.inputs.rebuilt(lambda tensor: tensor), variant.updates_ema)

    def _warm_up(self, variant: _Variant) -> list[Record]:
        # Under a trace, torch avoids some waits that a capture would meet.
        with waits_noted(self._device) as trace:
            records, variant.is_warm = self._compute(variant), True
        self._give_up_for(trace.obstacle)
        return records

    def _traced(self, variant: _Variant) -> tuple[list[Record], Trace, Writes]:
        """Runs the step eagerly, and leaves the generators as they were."""
        with generators_kept(self._device), _failing_as("tracing fails"):
            generators = generator_states()
            with traced(self._device, variant.addresses) as (trace, writes):
                records = self._compute(variant)
            after = generator_states() | self._read_python_state()
        trace.operations.append((repr([record.plain for record in records]), "raytrain.log"))
        if changed := first_change(generators | (self._python_state or {}), after):
            trace.obstacle = f"it changes {changed}, which a replay would not"
        return records, trace, writes

    def _check(self, variant: _Variant) -> str | None:
        """A new trace shows changes that `python_state` cannot see, as of the clock or in a library."""
        tensors = self._tensors(variant)
        before = backup_copies(tensors)
        _, trace, writes = self._traced(variant)
        write([*writes.tensors, *tensors], [*writes.before, *before])
        return trace.obstacle or self._proof.traces[variant.inputs.form].difference(trace)

    def _prove(self, variant: _Variant) -> list[Record]:
        """Runs the step eagerly. From the same state, it then traces it again and replays it."""
        tensors = self._tensors(variant)
        # The copies go to the CPU, since the GPU may have no room for a second state.
        before = list(map(cpu_copy, tensors))
        records, trace, writes = self._traced(variant)
        # While updates are skipped, there would be nothing to compare.
        if not trace.obstacle and self.halted.item():
            return records
        tensors, before = [*writes.tensors, *tensors], [*map(cpu_copy, writes.before), *before]
        if obstacle := trace.obstacle or self._compare(variant, trace, tensors, before, records):
            self._proof.obstacle = obstacle
            self._give_up_for(obstacle)
        elif self.is_captured:
            self._proof.traces[variant.inputs.form] = trace
            if not self._shared.is_announced:
                self._shared.is_announced = True
                logger.info("The step is captured as a CUDA graph")
        return records

    def _compare(
        self,
        variant: _Variant,
        trace: Trace,
        tensors: list[Tensor],
        before: list[Tensor],
        records: list[Record],
    ) -> str | None:
        after = list(map(cpu_copy, tensors))
        try:
            write(tensors, before)
            _, again, writes = self._traced(variant)
            write([*writes.tensors, *tensors], [*writes.before, *before])
            if obstacle := again.obstacle or trace.difference(again):
                return obstacle
            if not (variant.graph or self._capture(variant)):
                return None
            variant.graph.replay()
            if not is_same_step(before, (after, records), (tensors, variant.records)):
                return "a replay gives another result than the step itself"
            if self._proof.has_small_kernels is None:
                self._proof.has_small_kernels = has_small_kernels(
                    variant.graph, trace.kernels, self._device, self._config.scaling
                )
            return None
        finally:
            write(tensors, after)

    def _capture(self, variant: _Variant) -> bool:
        # While it captures, torch's allocator cannot give back what the eager steps have cached.
        free_memory(self._device)
        try:
            with generators_kept(self._device), ExitStack() as stack:
                for optimizer in self._state.optimizers.values():
                    for group in optimizer.inner.param_groups:
                        # Adam refuses to be captured without this flag, which changes no kernel.
                        stack.enter_context(mock.patch.dict(group, capturable=self._device.type == "cuda"))
                variant.graph, variant.records = self._own.capture(lambda: self._compute(variant))
        except RuntimeError as error:
            self._give_up_for(f"capturing fails: {one_line(error):.200}")
        return self.is_captured

    def _give_up_for(self, obstacle: str | None) -> None:
        if obstacle:
            self._refuse_replays(obstacle)
            self._give_up()
            warn_of_eager(obstacle)

    def _give_up(self) -> None:
        self.is_captured, self.steps_per_turn = False, 1
        self.forget()

    def _refuse_replays(self, reason: str) -> None:
        if self._has_replayed:
            raise CaptureFailed(reason)

    def _tensors(self, variant: _Variant | None = None) -> list[Tensor]:
        """What every step may write to. A trace finds what else the model writes, such as a teacher."""
        state = self._state
        moments = [each.inner.state_dict()["state"] for each in state.optimizers.values()]
        weights = [[flat.master, *[flat.values] * flat.has_copy] for flat in state.params.flats.values()]
        found = [weights, moments, state.ema.state(), self.tensors(), list(state.family.buffers())]
        return [
            leaf for leaf in leaves([found, variant and variant.inputs.tensors]) if isinstance(leaf, Tensor)
        ]
