"""Timing a few real steps and an evaluation, for the dry run."""

import math
import time

import torch

from raytrain.config.schema import Config
from raytrain.errors import RunError
from raytrain.model.family import available_device
from raytrain.model.scoring import objective_of, score
from raytrain.model.splits import Splits
from raytrain.state.trial import RAW
from raytrain.trainables.protocol import Measurement
from raytrain.training.distributed import DistributedContext, torch_threads
from raytrain.training.loop import Diverged, Trainer
from raytrain.training.meter import peak_memory_bytes

_WARM_UP_STEPS = 2
_TIMED_SECONDS = 1.5


def measure(config: Config, data: Splits) -> Measurement:
    device = available_device(config.scaling)
    seconds: list[float] = []
    with torch_threads(config.scaling.threads):
        trainer = Trainer(config, data, DistributedContext(device=device))
        while len(seconds) < trainer.schedule.total_steps and (
            len(seconds) <= _WARM_UP_STEPS or sum(seconds) < _TIMED_SECONDS
        ):
            started = time.perf_counter()
            try:
                trainer.step()
                trainer.read_records()
            except Diverged as error:
                raise RunError(f"the baseline diverges: {error}") from error
            seconds.append(time.perf_counter() - started)
        started, family = time.perf_counter(), trainer.state.family
        with trainer.state.using(RAW):
            objective_of(config, family).read(score(family, data["val"]))
        scoring_seconds = time.perf_counter() - started
    timed = seconds[_WARM_UP_STEPS:] or seconds
    checkpoint, weights = trainer.saver.checkpoint(trainer.state), trainer.saver.weights(trainer.state)
    return Measurement(
        step_seconds=sum(timed) / len(timed),
        evaluation_seconds=scoring_seconds * math.ceil((1 + len(config.ema.decays)) / config.scaling.workers),
        checkpoint_bytes=len(checkpoint.content or b""),
        weights_bytes=len(weights.content or b""),
        frozen_bytes=sum(len(file.content or b"") for file in weights.needs.values()),
        memory_bytes=peak_memory_bytes(device),
        parameter_count=trainer.state.parameter_count,
        gpus=torch.cuda.device_count() if device.type == "cuda" else 0,
    )
