"""Trains a family at 21 rates with several decays, and stores the curves for the search benchmarks.

python -m benchmarks.record_curves FAMILY TRAINING_SEEDS
"""

import json
import sys
import time

import numpy as np
import torch

from benchmarks.curve_sets import CURVES
from raytrain.config.loader import read_raw_config
from raytrain.model.config import build_config
from raytrain.model.scoring import objective_of
from raytrain.model.splits import DatasetCache
from raytrain.search.dimensions import DecayRange
from raytrain.state.trial import RAW
from raytrain.training.loop import Trainer
from raytrain.training.nan_policy import Diverged

RATES = [float(f"{rate:.3g}") for rate in np.geomspace(1e-4, 1e-1, 21)]
DECAYS = [DecayRange(0.9, 0.9997).at(number / 5) for number in range(6)]


def config_of(family: str) -> str:
    """A built-in's shipped config, or that of the benchmarks' own model."""
    return str(CURVES.with_name("mlp.yaml")) if family == "mlp" else family


def trainer_for(family: str, data: DatasetCache, rate: float, decays: list[float], seed: int = 0) -> Trainer:
    config = build_config(
        read_raw_config(config_of(family)).updated({"optim.lr": rate, "ema.decay": decays, "seed": seed})
    )
    return Trainer(config, data.load(config))


def _evaluation_steps(trainer: Trainer) -> list[int]:
    return list(filter(trainer.schedule.evaluates_at, range(1, trainer.schedule.total_steps + 1)))


def curve(trainer: Trainer) -> list[dict[str, float]]:
    """The objective by weight set at each evaluation. It ends early if the run diverges."""
    metric, points = objective_of(trainer.config, trainer.state.family).metric, []
    try:
        for step in _evaluation_steps(trainer):
            while trainer.state.counters.step < step:
                trainer.step()
            points.append(
                {name: float(f"{m[metric]:.6g}") for name, m in trainer.score_weight_sets().items()}
            )
            trainer.state.mark_good()
    except Diverged:
        pass
    return points


def costs(family: str, data: DatasetCache) -> dict[str, object]:
    """CPU seconds of a step with one average and with all, and of scoring one weight set."""
    trainers = {
        "one": trainer_for(family, data, 1e-3, DECAYS[:1]),
        "all": trainer_for(family, data, 1e-3, DECAYS),
    }
    seconds: dict[str, list[float]] = {name: [] for name in [*trainers, "scoring"]}
    for _ in range(9):
        for name, trainer in trainers.items():
            started = time.process_time()
            for _ in range(20):
                trainer.step()
            seconds[name].append((time.process_time() - started) / 20)
        started = time.process_time()
        sets = len(trainers["one"].score_weight_sets())
        seconds["scoring"].append((time.process_time() - started) / sets)
    trainer = trainers["all"]
    # Averages that the warm-up cannot yet tell apart are scored once.
    scored = [
        len({RAW, *trainer.state.ema.representatives(step).values()}) for step in _evaluation_steps(trainer)
    ]
    return {
        "seconds": {name: float(np.median(times)) for name, times in seconds.items()},
        "sets_scored": scored,
    }


def main(family: str, seeds: int) -> None:
    torch.set_num_threads(1)
    data = DatasetCache()
    curves = [
        [curve(trainer_for(family, data, rate, DECAYS, seed)) for rate in RATES] for seed in range(seeds)
    ]
    recording = {"rates": RATES, "decays": DECAYS, **costs(family, data), "curves": curves}
    (CURVES / f"{family}.json").write_text(json.dumps(recording) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
