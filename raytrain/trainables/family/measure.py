"""Timing a few real steps and an evaluation, alone and in a pack, for the dry run."""

import math
import time
from contextlib import nullcontext

import torch

from raytrain.config.schema import LARGEST_PACK, Config
from raytrain.errors import RunError, one_line
from raytrain.model.family import available_device
from raytrain.model.scoring import objective_of, score
from raytrain.model.splits import Splits
from raytrain.output import warnings_into
from raytrain.state.trial import RAW
from raytrain.trainables.protocol import Measurement
from raytrain.training.distributed import DistributedContext, torch_threads
from raytrain.training.loop import Diverged, Trainer
from raytrain.training.meter import peak_memory_bytes
from raytrain.training.own_stream import OwnStream

_WARM_UP_STEPS, _CAPTURING_STEPS = 2, 3
_TIMED_SECONDS = 1.5
# A pack is doubled while that gains this much, and fits into this share of the GPU's memory.
_LEAST_GAIN, _MEMORY_SHARE = 1.15, 0.7


def measure(config: Config, data: Splits) -> Measurement:
    device, size = available_device(config.scaling), config.scaling.pack_size
    with torch_threads(config.scaling.threads):
        pack = TimedPack(config, data, device)
        packed_seconds = step_seconds = pack.step_seconds(1)
        trainer = pack.trainers[0]
        started, family = time.perf_counter(), trainer.state.family
        with trainer.state.using(RAW):
            objective_of(config, family).read(score(family, data["val"]))
        scoring_seconds = time.perf_counter() - started
        checkpoint, weights = trainer.saver.checkpoint(trainer.state), trainer.saver.weights(trainer.state)
        parameter_count, is_captured = trainer.state.parameter_count, trainer.is_captured
        del trainer, family
        if size > 1:
            packed_seconds = pack.step_seconds(size)
        memory_bytes, best_size = peak_memory_bytes(device), None
        if is_captured and config.scaling.trials_per_worker == "auto":
            best_size = best_pack_size(pack, step_seconds)
    return Measurement(
        step_seconds=step_seconds,
        evaluation_seconds=scoring_seconds * math.ceil((1 + len(config.ema.decays)) / config.scaling.workers),
        checkpoint_bytes=len(checkpoint.content or b""),
        weights_bytes=len(weights.content or b""),
        frozen_bytes=sum(len(file.content or b"") for file in weights.needs.values()),
        memory_bytes=memory_bytes,
        parameter_count=parameter_count,
        gpus=torch.cuda.device_count() if device.type == "cuda" else 0,
        packed_step_seconds=packed_seconds,
        best_pack_size=best_size,
    )


class TimedPack:
    """Copies of one trial that take turns, as those of a worker do."""

    def __init__(self, config: Config, data: Splits, device: torch.device) -> None:
        self._config, self._data, self._device = config, data, device
        self.trainers: list[Trainer] = []
        self._streams: list[OwnStream] = []

    def step_seconds(self, size: int) -> float:
        """Per trial, in a new pack of this size."""
        self.trainers, self._streams = [], []
        try:
            for _ in range(size):
                self._streams.append(stream := OwnStream(self._device))
                # Each copy would give the same warnings.
                with stream.current(), warnings_into([]) if size > 1 else nullcontext():
                    self.trainers.append(
                        Trainer(self._config, self._data, DistributedContext(device=self._device))
                    )
            total = self.trainers[0].schedule.total_steps
            first = min(_WARM_UP_STEPS + _CAPTURING_STEPS * self.trainers[0].is_captured, total - 1)
            self._train(first, math.inf)
            return self._train(total - first, _TIMED_SECONDS)
        except Diverged as error:
            raise RunError(f"the baseline diverges: {error}") from error
        except torch.OutOfMemoryError as error:
            raise RunError(f"a pack of {size} runs out of memory: {one_line(error):.200}") from error

    def _train(self, most_steps: int, most_seconds: float) -> float:
        started, steps = time.perf_counter(), 0
        while steps < most_steps and time.perf_counter() - started < most_seconds:
            steps += 1
            for trainer, stream in zip(self.trainers, self._streams, strict=True):
                with stream.current():
                    trainer.read_records_if_due()
                    trainer.queue_step()
        for trainer, stream in zip(self.trainers, self._streams, strict=True):
            with stream.current():
                trainer.read_records()
        return (time.perf_counter() - started) / max(steps * len(self.trainers), 1)

    def memory_share(self) -> float:
        """Of the part of the GPU that a worker has."""
        if self._device.type != "cuda":
            return 0.0
        total = torch.cuda.get_device_properties(self._device).total_memory
        return (
            torch.cuda.max_memory_reserved(self._device) / total / (self._config.scaling.gpus_per_worker or 1)
        )


def best_pack_size(pack: TimedPack, seconds: float) -> int:
    """`pack` has just taken `seconds` for a step of a trial alone."""
    size = 1
    while size < LARGEST_PACK and 2 * pack.memory_share() < _MEMORY_SHARE:
        if (doubled := pack.step_seconds(2 * size)) * _LEAST_GAIN > seconds:
            break
        size, seconds = 2 * size, doubled
    return size
