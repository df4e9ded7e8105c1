"""Trains on the GPU in children of a parent that has the imports and the data, and has not used the GPU.

    python -m benchmarks.forks CONFIG ...

For each config, two children must reach the same scores. It prints how long the quickest child took.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch._dynamo

from benchmarks.peers.optuna_family import load_config
from raytrain.config.schema import Config
from raytrain.model.devices import available_device
from raytrain.model.splits import DatasetCache, Splits
from raytrain.training.distributed import DistributedContext
from raytrain.training.loop import Trainer

_STEPS = 4
# A child inherits this, since the classes of a family file cannot be pickled.
_trial: list[tuple[Config, Splits]] = []


def train() -> dict[str, dict[str, float]]:
    config, data = _trial[-1]
    trainer = Trainer(config, data, DistributedContext(device=available_device(config.scaling)))
    for _ in range(_STEPS):
        trainer.step()
    return trainer.score_weight_sets()


def in_a_child() -> tuple[float, dict[str, dict[str, float]]]:
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        scores = pool.submit(train).result()
    return time.perf_counter() - started, scores


def main(*files: str) -> None:
    # Asking for a GPU would otherwise start CUDA, and one parallel operation would hang the children.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch.set_num_threads(1)
    quickest = []
    for file in files:
        config = load_config(Path(file), [])
        _trial.append((config, DatasetCache().load(config)))
        seconds, (first, second) = zip(in_a_child(), in_a_child(), strict=True)
        torch.testing.assert_close(first, second, rtol=0.05, atol=1e-3)
        quickest.append(f"{config.family.rpartition(':')[2]} {min(seconds):.2f} s")
    print(f"a child starts, trains {_STEPS} steps and scores them: {', '.join(quickest)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
