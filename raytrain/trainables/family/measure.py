"""Timing a few real steps and an evaluation, alone and in a pack, for the dry run."""

import math
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from raytrain.config.schema import Config
from raytrain.errors import RunError, one_line
from raytrain.formatting import duration
from raytrain.model.devices import available_device
from raytrain.model.scoring import objective_of, score
from raytrain.model.splits import Splits
from raytrain.output import messages_into
from raytrain.state.trial import RAW
from raytrain.trainables.protocol import Measurement, Sizes
from raytrain.training.capture.captured_step import CaptureFailed, SharedCaptures, warn_of_eager
from raytrain.training.capture.choice import choose_step
from raytrain.training.capture.own_stream import OwnStream
from raytrain.training.capture.sizing import fitting_pack_size
from raytrain.training.distributed import DistributedContext
from raytrain.training.loop import Trainer
from raytrain.training.meter import peak_memory_bytes
from raytrain.training.nan_policy import Diverged

_WARM_UP_STEPS, _CAPTURING_STEPS = 2, 3
_TIMED_SECONDS = 1.5


def measure(config: Config, data: Splits) -> Measurement:
    device, size = available_device(config.scaling), config.scaling.pack_size
    pack = TimedPack(config, data, device)
    packed_seconds = step_seconds = pack.step_seconds(1)
    trainer = pack.trainers[0]
    started, state, schedule = time.perf_counter(), trainer.state, trainer.schedule
    with state.using(RAW):
        objective_of(config, state.family).read(score(state.family, data["val"]))
    scorings = math.ceil((1 + len(config.ema.decays)) / config.scaling.workers)
    evaluation_seconds = scorings * (time.perf_counter() - started)
    checkpoint, weights = trainer.saver.checkpoint(state), trainer.saver.weights(state)
    gpus = 0 if device.type == "cpu" else torch.get_device_module(device).device_count()
    step = "captured step" if trainer.is_captured else "step without a CUDA graph" if gpus else "step"
    lines = [
        f"Measured on this machine's {'CUDA' if gpus else 'CPU'}: {step_seconds * 1e3:.3g} ms a {step}, "
        f"{duration(evaluation_seconds)} an evaluation, {state.parameter_count:,} parameters"
    ]
    best_size, is_shared = best_pack_size(trainer, 1), size > 1 and trainer.is_captured
    del trainer, state
    if is_shared:
        packed_seconds = pack.step_seconds(size)
        lines.append(f"Pack:   {packed_seconds * 1e3:.3g} ms per trial and step, in a pack of {size}")
    steps, evaluations = schedule.total_steps, schedule.evaluation_number(schedule.total_steps)
    alone, packed = (
        steps * seconds / config.scaling.workers + evaluations * evaluation_seconds
        for seconds in (step_seconds, packed_seconds)
    )
    frozen_bytes = sum(len(file.content or b"") for file in weights.needs.values())
    files = len(checkpoint.content or b""), len(weights.content or b""), frozen_bytes
    return Measurement(
        lines, alone, packed, True, Sizes(*files, peak_memory_bytes(device)), gpus, best_size or 1
    )


class TimedPack:
    """Copies of one trial that take turns, as those of a worker do."""

    def __init__(self, config: Config, data: Splits, device: torch.device) -> None:
        self._config, self._data, self._device = config, data, device
        self.trainers: list[Trainer] = []
        self._streams: list[OwnStream | None] = []
        self._shared = SharedCaptures()

    def step_seconds(self, size: int) -> float:
        """The seconds of one trial's step, in a new pack of this size."""
        self.trainers, self._streams = [], []
        try:
            for _ in range(size):
                self._streams.append(
                    stream := None if self._device.type == "cpu" else OwnStream(self._device)
                )
                make_step = partial(choose_step, stream, self._shared, size > 1)
                # Each copy would give the same warnings.
                with _on(stream), messages_into([]) if size > 1 else nullcontext():
                    ranks = DistributedContext(device=self._device)
                    self.trainers.append(Trainer(self._config, self._data, ranks, make_step=make_step))
            total = self.trainers[0].schedule.total_steps
            first = min(_WARM_UP_STEPS + _CAPTURING_STEPS * self.trainers[0].is_captured, total - 1)
            self._train(first, math.inf)
            return self._train(total - first, _TIMED_SECONDS)
        except Diverged as error:
            raise RunError(f"the baseline diverges: {error}") from error
        except CaptureFailed as error:
            warn_of_eager(str(error))
            self._config = replace(self._config, train=replace(self._config.train, capture=False))
            return self.step_seconds(size)
        except torch.OutOfMemoryError as error:
            raise RunError(f"a pack of {size} runs out of memory: {one_line(error):.200}") from error

    def _train(self, most_steps: int, most_seconds: float) -> float:
        started, steps = time.perf_counter(), 0
        while steps < most_steps and time.perf_counter() - started < most_seconds:
            turn = min(self.trainers[0].setup.step.steps_per_turn, most_steps - steps)
            steps += turn
            for trainer, stream in zip(self.trainers, self._streams, strict=True):
                with _on(stream):
                    for _ in range(turn):
                        trainer.read_records_if_due()
                        trainer.queue_step()
        for trainer, stream in zip(self.trainers, self._streams, strict=True):
            with _on(stream):
                trainer.read_records()
        return (time.perf_counter() - started) / max(steps * len(self.trainers), 1)


def _on(stream: OwnStream | None) -> AbstractContextManager:
    return stream.current() if stream else nullcontext()


def best_pack_size(trainer: Trainer, loaded_trials: int) -> int | None:
    """How many such trials a worker should train at once. None while that is not known."""
    scaling, setup = trainer.config.scaling, trainer.setup
    # With a stream or loader workers, each trial of a pack would need its own.
    gains = setup.loader.can_skip_steps and setup.step.gains_from_pack
    if gains and scaling.reuse_workers:
        return fitting_pack_size(loaded_trials, trainer.distributed.device, scaling)
    return None if gains is None else 1
