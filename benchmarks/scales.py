"""Replays public runs of language models as a script with proxies, beside Optuna at full size.

    python -m benchmarks.scales RUNS.csv

The file has the columns parameters, tokens, lr, batch_size and loss, as the runs of Step Law do
(arXiv 2503.04715). A run costs its parameters times its tokens, and tells only its final loss.
"""

import argparse
import csv
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import optuna
from optuna.distributions import IntDistribution
from optuna.samplers import GPSampler
from ray import tune
from threadpoolctl import threadpool_limits

from benchmarks.replay import CurveScript, Done, replay
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.search.space import Space
from raytrain.state.objective import Objective

_TARGETS, _TRAININGS, _LONGEST, _RESAMPLES = 4, 12, 24, 1000
_GRID = np.arange(20, _LONGEST * 20 + 1) / 20
# Each evaluation that a search pays for has its cost in full trainings, and its loss if it is at full size.
Log = list[tuple[float, float]]


@dataclass(frozen=True)
class Size:
    cost: float
    # A row has the logarithms of a run's rate and batch size, and its loss.
    runs: np.ndarray

    def loss(self, place: np.ndarray) -> float:
        return self.runs[np.square(self.runs[:, :2] - place).sum(axis=1).argmin(), 2]


@dataclass(frozen=True)
class Task:
    """The keys are the numbers of the rates and the batch sizes that the full size was run with."""

    full: Size
    proxies: list[Size]

    @property
    def levels(self) -> list[np.ndarray]:
        return [np.unique(column.round(1)) for column in self.full.runs[:, :2].T]

    def loss(self, size: Size, values: dict) -> float:
        return size.loss(np.array([self.levels[0][values["lr"]], self.levels[1][values["batch"]]]))

    def baseline(self, seed: int) -> dict:
        rng = np.random.default_rng(seed)
        return {
            key: int(rng.integers(len(own))) for key, own in zip(("lr", "batch"), self.levels, strict=True)
        }


def read_tasks(file: Path) -> list[Task]:
    """The dearest sizes are the targets. Their proxies are the sizes nearest to 1/40 and 1/10 of the cost."""
    runs = defaultdict(list)
    with file.open(newline="") as lines:
        for row in csv.DictReader(lines):
            place = [math.log(float(row[key])) for key in ("lr", "batch_size")]
            runs[float(row["parameters"]), float(row["tokens"])].append([*place, float(row["loss"])])
    sizes = sorted((Size(math.prod(key), np.array(own)) for key, own in runs.items()), key=lambda s: s.cost)

    def nearest(cost: float) -> Size:
        return min(sizes, key=lambda size: abs(math.log(size.cost / cost)))

    return [Task(full, [nearest(full.cost / 40), nearest(full.cost / 10)]) for full in sizes[-_TARGETS:]]


def _ours(task: Task, seed: int, proxies: Sequence[Size]) -> Log:
    log: Log = []
    sizes = [*proxies, task.full]

    def look_up(values: dict, number: int) -> float:
        if sum(cost for cost, _ in log) >= _LONGEST:
            raise Done
        loss = task.loss(size := sizes[values.get("size", -1)], values)
        log.append((size.cost / task.full.cost, loss if size is task.full else math.inf))
        return loss

    baseline = task.baseline(seed) | {"seed": seed, "size": len(proxies)}
    script = CurveScript(baseline, Objective("loss", "min", score="last"), lambda params: 1)
    script.seconds_of = lambda values: 3600 * sizes[values.get("size", -1)].cost / task.full.cost
    domains = {key: tune.randint(0, len(own)) for key, own in zip(("lr", "batch"), task.levels, strict=True)}
    space = Space(script, domains, proxies=[{"size": number} for number in range(len(proxies))])
    replay(plan_sweep(space, Request(trials=10_000)), look_up)
    return log


def _optuna(task: Task, seed: int) -> Iterator[tuple[float, float]]:
    """raytrain repeats no trial, so a repeat costs the peer nothing either."""
    study = optuna.create_study(sampler=GPSampler(seed=seed, n_startup_trials=5))
    ranges = {
        k: IntDistribution(0, len(own) - 1) for k, own in zip(("lr", "batch"), task.levels, strict=True)
    }
    study.enqueue_trial(task.baseline(seed))
    tried: list[dict] = []
    while True:
        trial = study.ask(ranges)
        study.tell(trial, loss := task.loss(task.full, trial.params))
        if trial.params in tried:
            study.enqueue_trial(task.baseline(seed + 1000 * trial.number))
        else:
            tried.append(trial.params)
            yield 1, loss


SIDES: dict[str, Callable[[Task, int], Log]] = {
    "optuna": lambda task, seed: list(islice(_optuna(task, seed), _TRAININGS)),
    "default": lambda task, seed: _ours(task, seed, []),
    "proxies": lambda task, seed: _ours(task, seed, task.proxies),
    "smallest-proxy": lambda task, seed: _ours(task, seed, task.proxies[:1]),
}


def excess(task: Task, log: Log) -> np.ndarray:
    """At each point of the grid, by how many percent the best loss so far is above the best recorded one."""
    costs, losses = np.array(log).T
    best = np.minimum.accumulate(losses)[np.searchsorted(np.cumsum(costs), _GRID + 1e-9) - 1]
    return 100 * (best / task.full.runs[:, 2].min() - 1)


def compute_to_match(ours: np.ndarray, other: np.ndarray) -> str:
    """The arrays are by task, seed and point of the grid. The interval resamples the seeds."""
    seeds = np.random.default_rng(0).integers(ours.shape[1], size=(_RESAMPLES, ours.shape[1]))
    found = []
    for chosen in [np.arange(ours.shape[1]), *seeds]:
        goal = other[:, chosen][..., _GRID == _TRAININGS].mean()
        found.append(min(_GRID[ours[:, chosen].mean(axis=(0, 1)) <= goal + 1e-9], default=math.inf))
    return "{:.1f} ({:.1f} to {:.1f})".format(
        found[0], *np.quantile(found[1:], [0.05, 0.95], method="nearest")
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path, metavar="RUNS.csv")
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args(arguments)
    logging.getLogger("raytrain").setLevel(logging.ERROR)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tasks, seeds = read_tasks(options.runs), range(options.first_seed, options.first_seed + options.seeds)
    print("| Search | Excess loss at 3 | 6 | 12 | Trainings to Optuna's loss at 12 | To the default's |")
    print("|---" * 6 + "|")
    found: dict[str, np.ndarray] = {}
    for name, search in SIDES.items():
        with threadpool_limits(1):
            found[name] = own = np.array([[excess(t, search(t, seed)) for seed in seeds] for t in tasks])
        means = [f"{own[..., budget == _GRID].mean():.3f}%" for budget in (3, 6, _TRAININGS)]
        needs = [
            compute_to_match(own, found[other]) if other in found else "" for other in ("optuna", "default")
        ]
        print(f"| {' | '.join([name, *means, *needs])} |", flush=True)


if __name__ == "__main__":
    main()
