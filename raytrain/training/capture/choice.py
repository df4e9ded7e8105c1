"""Whether a trial's step is captured."""

import torch

from raytrain.config.schema import Config
from raytrain.training.capture.captured_step import CapturedStep, SharedCaptures, warn_of_eager
from raytrain.training.capture.own_stream import OwnStream
from raytrain.training.distributed import DistributedContext
from raytrain.training.state import TrainingState
from raytrain.training.step import Step

# Capturing has run on a GPU with this version of torch, and with none before it.
_OLDEST_TRIED_TORCH = "2.11"


def wants_capture(setting: object) -> bool:
    return setting is True or (setting == "auto" and torch.__version__ >= _OLDEST_TRIED_TORCH)


def choose_step(
    own: OwnStream | None,
    shared: SharedCaptures,
    data_key: object,
    config: Config,
    state: TrainingState,
    distributed: DistributedContext,
) -> Step:
    """With the first three arguments given, this is a trainer's `make_step`."""
    obstacles = {
        "it needs scaling.workers=1": max(distributed.size, config.scaling.workers) > 1,
        "train.compile is on": config.train.compile,
        "ema.on_cpu is on": config.ema.on_cpu and state.decays,
        "it needs Adam, AdamW or SGD with fused=True": not all(
            optimizer.skips_on_device for optimizer in state.optimizers.values()
        ),
        "it needs a GPU": not own,
    }
    reason = next((reason for reason, holds in obstacles.items() if holds), None)
    if own and wants_capture(config.train.capture) and not reason:
        return CapturedStep(config, state, distributed, own, shared, data_key)
    if reason and config.train.capture is True:
        warn_of_eager(reason)
    return Step(config, state, distributed)
