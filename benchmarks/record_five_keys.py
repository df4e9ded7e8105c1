"""Trains `policy` at random values of five keys, and stores the curves as a set that `search.py` replays.

python -m benchmarks.record_five_keys
"""

import json

import numpy as np
import torch
from scipy.stats import qmc
from sklearn.ensemble import ExtraTreesRegressor

from benchmarks.curve_sets import EVALUATIONS, FIVE_KEYS
from benchmarks.record_curves import curve
from raytrain.config.loader import read_raw_config
from raytrain.model.config import build_config
from raytrain.model.splits import DatasetCache
from raytrain.search.dimensions import DecayRange, Range
from raytrain.training.loop import Trainer

_RUNS, _BASELINES = 256, 16
_KEYS = {
    "optim.lr": Range(1e-4, 1e-1, log=True),
    "optim.betas.0": DecayRange(0.3, 0.99),
    "optim.betas.1": DecayRange(0.9, 0.9999),
    "optim.weight_decay": Range(1e-4, 3, log=True),
    "loss_weights.high_noise": Range(0.03, 30, log=True),
}
_SHORTER = {"train.steps": 900, "train.eval_every_steps": 100, "model.rollout.episodes": 0}


def main() -> None:
    torch.set_num_threads(1)
    data, units, curves = DatasetCache(), qmc.Sobol(len(_KEYS), rng=0).random(_RUNS), []
    for unit in units.tolist():
        values = {key: dimension.at(u) for (key, dimension), u in zip(_KEYS.items(), unit, strict=True)}
        config = build_config(read_raw_config("policy").updated(_SHORTER | values))
        costs = [min(point.values()) for point in curve(Trainer(config, data.load(config)))]
        curves.append(costs + [np.nan] * (EVALUATIONS - len(costs)))
    table = np.nan_to_num(curves, nan=np.nanmax(curves))
    lowest = table.min(axis=1)
    order, rng = np.argsort(lowest), np.random.default_rng(0)
    importances = ExtraTreesRegressor(random_state=0).fit(units, np.argsort(order)).feature_importances_
    task = {"name": "policy", "source": "policy", "keys": list(_KEYS), "levels": [0] * len(_KEYS)}
    task |= {"best": lowest.min(), "median": np.median(lowest)}
    for kind, (low, high) in {"good": (0.03, 0.1), "poor": (0.5, 0.9)}.items():
        band = order[round(low * _RUNS) : round(high * _RUNS)]
        task[kind] = units[rng.choice(band, _BASELINES, replace=False)].round(5).tolist()
    FIVE_KEYS.mkdir(exist_ok=True)
    (FIVE_KEYS / "tasks.json").write_text(json.dumps([task]) + "\n")
    arrays = {"policy/x": units, "policy/curves": table, "policy/weights": importances}
    np.savez_compressed(FIVE_KEYS / "policy.npz", **{k: a.astype(np.float32) for k, a in arrays.items()})


if __name__ == "__main__":
    main()
