"""Tasks that map a point of the unit cube to a learning curve. docs/benchmarks.md has a folder's format."""

import json
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

EVALUATIONS = 9
CURVES = Path(__file__).with_name("curves")
FIVE_KEYS = CURVES / "five_keys"
ONE_KEY_FAMILIES = ("mlp", "flow", "policy", "diffusion")
Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Task:
    name: str
    source: str
    # How many ordered values each key has. 0 is a continuous range.
    levels: list[int]
    # Of the lowest cost on each curve.
    best: float
    median: float
    # Baselines. Even seeds begin with a good one, and odd seeds with a poor one.
    good: list[list[float]]
    poor: list[list[float]]
    lookup: Callable[[np.ndarray], np.ndarray]

    def baseline(self, seed: int) -> list[float]:
        band = self.poor if seed % 2 else self.good
        return band[seed // 2 % len(band)]

    def values(self, units: Sequence[float]) -> dict[str, float]:
        """As a search sees them: a level's number, or the place in a range."""
        pairs = enumerate(zip(units, self.levels, strict=True))
        return {
            f"x{key}": min(int(unit * count), count - 1) if count else unit for key, (unit, count) in pairs
        }

    def curve(self, values: Mapping[str, float]) -> list[float]:
        """Real runs never tie, so two points that share a recorded run differ in the ninth digit."""
        units = [(values[f"x{k}"] + 0.5) / n if n else values[f"x{k}"] for k, n in enumerate(self.levels)]
        factor = 1 + 1e-9 * random.Random(repr(units)).random()
        return (self.lookup(np.array(units)).astype(float) * factor).tolist()

    def regret(self, costs: np.ndarray) -> np.ndarray:
        return np.maximum(costs - self.best, 0) / (self.median - self.best)


def read_set(folder: Path) -> list[Task]:
    entries = json.loads((folder / "tasks.json").read_text())
    files = {source: dict(np.load(folder / f"{source}.npz")) for source in {e["source"] for e in entries}}
    tasks = []
    for entry in entries:
        name, arrays = entry["name"], files[entry["source"]]
        if f"{name}/bias" in arrays:
            lookup = partial(_surrogate, arrays, arrays[f"{name}/bias"])
        else:
            lookup = partial(_nearest_run, *(arrays[f"{name}/{part}"] for part in ("x", "weights", "curves")))
        facts = (entry[field] for field in ("name", "source", "levels", "best", "median", "good", "poor"))
        tasks.append(Task(*facts, lookup))
    return tasks


def one_key_tasks() -> list[Task]:
    """The recordings at 21 rates, a task for each training seed. A trial scores with its best decay."""
    tasks = []
    for family in ONE_KEY_FAMILIES:
        for seed, runs in enumerate(json.loads((CURVES / f"{family}.json").read_text())["curves"]):
            costs = [[min(point.values()) for point in run] for run in runs]
            table = np.array([row + [math.nan] * (EVALUATIONS - len(row)) for row in costs])
            lowest, units = np.where(np.isnan(table), np.inf, table).min(axis=1), np.linspace(0, 1, len(runs))
            ranked = units[np.argsort(lowest), None].tolist()
            lookup = partial(_nearest_run, units[:, None], np.ones(1), table)
            bands = ranked[1:3], ranked[len(runs) // 2 : -2]
            tasks.append(
                Task(f"{family}-{seed}", family, [0], lowest.min(), np.median(lowest), *bands, lookup)
            )
    return tasks


def _nearest_run(
    places: np.ndarray, weights: np.ndarray, curves: np.ndarray, units: np.ndarray
) -> np.ndarray:
    return curves[np.argmin(np.square(places - units) @ weights)]


def _surrogate(arrays: Arrays, bias: np.ndarray, units: np.ndarray) -> np.ndarray:
    """YAHPO Gym's network for LCBench, which gives the accuracy after some of 52 epochs."""
    batch, rate, momentum, decay, layers, width, dropout = units
    settings = [round(16 * 32**batch), math.log(1e-4 * 1000**rate), 0.1 + 0.89 * momentum]
    settings += [math.log(0.001 + 0.099 * decay), 1 + int(4 * layers), round(64 * 16**width), dropout]
    epochs = (round(52 * number / EVALUATIONS) for number in range(1, EVALUATIONS + 1))
    inputs = (np.array([[math.log(epoch), *settings] for epoch in epochs]) - arrays["low"]) / arrays["span"]
    hidden = inputs.astype(np.float32) @ arrays["w"] + bias
    for block in range(3):
        values, gates = np.split(hidden @ arrays[f"w{block}a"] + arrays[f"b{block}a"], 2, axis=1)
        hidden += (values * gates.clip(min=0)) @ arrays[f"w{block}b"] + arrays[f"b{block}b"]
    logits = (hidden * arrays["scale"] + arrays["shift"]).clip(min=0) @ arrays["head"] + arrays["head_bias"]
    span, offset = arrays["out"]
    return 100 - np.exp(offset + span / (1 + np.exp(-logits.astype(float))))
