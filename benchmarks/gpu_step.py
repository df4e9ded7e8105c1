"""Prints the seconds of one step, as raytrain takes it and in the plain loop.

python -m benchmarks.gpu_step CONFIG [KEY=VALUE ...]
"""

import json
import sys
import time
from pathlib import Path

import torch

from benchmarks.peers.optuna_family import PlainLoop, load_config
from raytrain.model.devices import available_device
from raytrain.model.splits import DatasetCache
from raytrain.trainables.family.measure import TimedPack

_WARM_UP_STEPS, _TIMED_STEPS = 5, 30


def main(file: str, *overrides: str) -> None:
    torch.set_num_threads(1)
    config = load_config(Path(file), overrides)
    data, device = DatasetCache().load(config), available_device(config.scaling)
    ours, loop = TimedPack(config, data, device).step_seconds(1), PlainLoop(config, data)
    for count in (_WARM_UP_STEPS, _TIMED_STEPS):
        started = time.perf_counter()
        for _ in range(count):
            loop.step()
        torch.get_device_module(device).synchronize()
    print(json.dumps([ours, (time.perf_counter() - started) / _TIMED_STEPS]))


if __name__ == "__main__":
    main(*sys.argv[1:])
