"""Sweeps three real models with and without proxies, and beside Optuna's GPSampler with successive halving.

    python -m benchmarks.proxies [--run SIDE ...] [--seeds N] [--cache FOLDER]

Every side starts from the same baseline, and trains in this process on one thread. Compute is the CPU time of
the steps and the evaluations, in full trainings. A side's score is its best at full size so far.
"""

import argparse
import json
import logging
import math
import statistics
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import torch
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState
from threadpoolctl import threadpool_limits

from benchmarks.peers.optuna_curves import SETTINGS
from benchmarks.proxies_models import TASKS, Task
from benchmarks.replay import CurvePool, Done, replay
from raytrain.config.loader import RawConfig
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.messages import CheckRequest, WorkerResult
from raytrain.model.config import config_from
from raytrain.model.splits import DatasetCache
from raytrain.search.space import Space
from raytrain.state.trial import RAW, ConfigSegment, Evaluation
from raytrain.trainables.family.runner import FamilyRunner
from raytrain.trainables.family.trainable import FamilyTrainable
from raytrain.trainables.protocol import Worker
from raytrain.training.loop import Trainer
from raytrain.training.nan_policy import Diverged

_TRAININGS, _RESAMPLES = 12, 1000
# Scores are compared after each of these amounts of compute.
_GRID = np.arange(1, 15 * 20 + 1) / 20


class _ChecksHere:
    is_on_cluster = False

    def answer(self, trainable: Any, request: CheckRequest, on_worker: bool = False) -> WorkerResult:
        list(FamilyRunner(Worker()).work(request, result := WorkerResult()))
        return result


def trainable_of(task: Task, seed: int) -> FamilyTrainable:
    return FamilyTrainable(
        Path(__file__), {"seed": seed}, _ChecksHere(), raw=RawConfig().updated(task.baseline)
    )


class Trainings:
    """Trains one side's trials, and notes each evaluation. It raises `Done` once the budget is spent."""

    def __init__(self, task: Task, seed: int, budget: float) -> None:
        self.trainable, self._budget, self._data = trainable_of(task, seed), budget, DatasetCache()
        self.evaluations = self.trainable.preflight().evaluations
        self._log: list[dict[str, Any]] = []
        # What a process pays only once must not count, so a throwaway trial comes first.
        first = self._train(ConfigSegment({}, {}))
        self._full_seconds = [next(first)[1].seconds["compute"] for _ in range(2)][1:]

    @property
    def training_seconds(self) -> float:
        return self.evaluations * statistics.median(self._full_seconds)

    def _train(self, segment: ConfigSegment) -> Iterator[tuple[float, WorkerResult]]:
        config = config_from(self.trainable.baseline | segment.values)
        trainer = Trainer(config, self._data.load(config))
        schedule, (metric, _) = trainer.schedule, trainer.state.family.objective
        for step in filter(schedule.evaluates_at, range(schedule.total_steps + 1)):
            started, cost = time.process_time(), math.inf
            with suppress(Diverged):
                while trainer.state.counters.step < step:
                    trainer.step()
                cost = trainer.score_weight_sets()[RAW][metric]
                trainer.state.mark_good()
            result = WorkerResult(
                step, schedule.total_steps, seconds={"compute": time.process_time() - started}
            )
            if math.isfinite(cost):
                number = schedule.evaluation_number(step)
                result.evaluation = Evaluation(step, number, {RAW: {metric: cost}}, RAW, cost, {})
            else:
                cost, result.divergence = math.inf, "not finite"
            yield cost, result

    def run(self, trial: object, segment: ConfigSegment) -> Iterator[tuple[float, WorkerResult]]:
        for cost, result in self._train(segment):
            seconds = result.seconds["compute"]
            self._full_seconds += [seconds] if segment.proxy is None and result.evaluation else []
            about = {"trial": trial, "proxy": segment.proxy, "params": segment.params, "step": result.step}
            self._log.append(about | {"seconds": seconds, "cost": cost})
            if sum(entry["seconds"] for entry in self._log) >= self._budget * self.training_seconds:
                raise Done
            yield cost, result

    def record(self) -> dict[str, Any]:
        return {"training_seconds": self.training_seconds, "evaluations": self._log}


def _ours(trainings: Trainings, task: Task, proxies: Callable[[list[dict]], list[dict]]) -> None:
    runs: dict[str, Iterator[tuple[float, WorkerResult]]] = {}

    class TrainingPool(CurvePool):
        def _next_result(self, trial_id: str) -> WorkerResult:
            run = runs.setdefault(trial_id, trainings.run(trial_id, self._trial(trial_id).segments[-1]))
            return next(run)[1]

    space = Space(trainings.trainable, task.space, proxies=proxies(task.proxies))
    replay(plan_sweep(space, Request(trials=10_000)), lambda *unused: math.nan, kind=TrainingPool)


def _optuna(trainings: Trainings, task: Task) -> None:
    """Its ranges are the unit cube, which raytrain's `Space` maps to each key's own scale."""
    space = Space(trainings.trainable, task.space)
    sampler, pruner = SETTINGS["gp-halving"](space.seed)
    study = optuna.create_study(sampler=sampler, pruner=pruner)
    study.enqueue_trial(space.positions(space.baseline().params))
    while True:
        trial, costs = study.ask(dict.fromkeys(space.dimensions, FloatDistribution(0, 1))), []
        drawn = space.at([trial.params[key] for key in space.dimensions])
        for cost, _ in trainings.run(
            trial.number, space.segment(drawn) if trial.number else space.baseline()
        ):
            costs.append(cost)
            trial.report(cost, len(costs))
            if math.isinf(cost) or (len(costs) < trainings.evaluations and trial.should_prune()):
                break
        # GPSampler learns only from completed trials, so it is given a pruned one's best as its result.
        if math.isfinite(min(costs)):
            study.tell(trial, min(costs))
        else:
            study.tell(trial, state=TrialState.PRUNED)


def _unscaled(proxies: list[dict]) -> list[dict]:
    """Without scaled rates, a proxy's best rate is several times too high."""
    return [proxy | {"proxy_of.model": None} for proxy in proxies]


# Each side has its search and its budget in full trainings.
SIDES: dict[str, tuple[Callable[[Trainings, Task], None], float]] = {
    "optuna": (_optuna, _TRAININGS),
    "default": (partial(_ours, proxies=lambda proxies: []), _TRAININGS),
    "proxies": (partial(_ours, proxies=list), 8),
    "smallest-proxy": (partial(_ours, proxies=lambda proxies: proxies[:1]), 8),
    "unscaled": (partial(_ours, proxies=_unscaled), 15),
}


def sweep(task: Task, side: str, seed: int, budget: float | None = None) -> dict[str, Any]:
    search, usual_budget = SIDES[side]
    trainings = Trainings(task, seed, budget or usual_budget)
    with suppress(Done):
        search(trainings, task)
    return trainings.record()


def _folder(cache: Path, model: str, side: str) -> Path:
    """The name follows from what the side sweeps, so that an edit cannot mix old results with new ones."""
    task = TASKS[model]
    ranges = {key: (d.lower, d.upper, str(d.sampler)) for key, d in task.space.items()}
    swept = task.baseline, ranges, side not in ("optuna", "default") and task.proxies
    return cache / model / f"{side}-{zlib.crc32(repr(swept).encode()):08x}"


def best_so_far(record: dict[str, Any]) -> np.ndarray:
    """At each point of the grid. It is infinite until the first evaluation at full size."""
    log = record["evaluations"]
    compute = np.cumsum([entry["seconds"] for entry in log]) / record["training_seconds"]
    costs = [entry["cost"] if entry["proxy"] is None else math.inf for entry in log]
    return np.minimum.accumulate([math.inf, *costs])[np.searchsorted(compute, _GRID, side="right")]


def _compute_to(curve: np.ndarray, other: np.ndarray) -> float:
    """When `curve` reaches what `other` has after its whole budget."""
    reached = np.flatnonzero(curve <= other[_GRID == _TRAININGS])
    return _GRID[reached[0]] if len(reached) else math.inf


def figures(means: dict[str, np.ndarray], side: str) -> list[float]:
    """The columns of the table, from each side's mean scores."""
    to_optuna, default = _compute_to(means[side], means["optuna"]), means.get("default")
    if default is None or side == "default":
        return [to_optuna, math.nan, math.nan]
    share = (
        math.inf
        if math.isinf(to_optuna)
        else to_optuna / min(_compute_to(default, means["optuna"]), _TRAININGS)
    )
    return [to_optuna, share, _compute_to(means[side], default)]


def _cells(curves: list[dict[str, np.ndarray]], side: str) -> list[str]:
    """`curves` has each model's scores by side and seed. Models weigh alike in what Optuna gains on them."""
    rng = np.random.default_rng(0)
    gains = [
        np.ptp(each["optuna"][:, (_GRID >= 1.2) & (_GRID <= _TRAININGS)].mean(axis=0)) or 1 for each in curves
    ]

    def found(choose: Callable[[np.ndarray], np.ndarray]) -> list[float]:
        sides = [
            name for name in {"optuna": 0, "default": 0, side: 0} if all(name in each for each in curves)
        ]
        pairs = list(zip(curves, gains, strict=True))
        return figures(
            {s: sum(choose(each[s]).mean(axis=0) / gain for each, gain in pairs) for s in sides}, side
        )

    resampled = [found(lambda seeds: rng.choice(seeds, len(seeds))) for _ in range(_RESAMPLES)]
    ends = np.sort(resampled, axis=0)[[_RESAMPLES // 20, -1 - _RESAMPLES // 20]]
    return [
        ""
        if math.isnan(cell[0])
        else "{} ({} to {})".format(*(f"{x:.2f}" if x < math.inf else "never" for x in cell))
        for cell in zip(found(lambda seeds: seeds), *ends, strict=True)
    ]


def print_table(curves: dict[str, dict[str, np.ndarray]]) -> None:
    """`curves` has the scores by model, side and seed."""
    print(
        f"Compute is in full trainings, with 90% intervals over seeds. Goals are scores after {_TRAININGS}.\n"
    )
    goals = "To Optuna's score | As a share of the default's compute | To the default's score"
    print(f"| Model | Side | Seeds | Last score | {goals} |")
    print("|---" * 7 + "|")
    for model, group in {
        **{name: [each] for name, each in curves.items()},
        "all": [*curves.values()],
    }.items():
        for side in (side for side in SIDES if all(side in each for each in group)):
            has_cells = side != "optuna" and all("optuna" in each for each in group)
            last = f"{group[0][side][:, SIDES[side][1] == _GRID].mean():.4f}" if model != "all" else ""
            cells = [model, side, str(min(len(each[side]) for each in group)), last]
            print(f"| {' | '.join(cells + (_cells(group, side) if has_cells else [''] * 3))} |")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--run", nargs="*", choices=SIDES, default=[*SIDES][:3], help="none only prints")
    parser.add_argument("--models", nargs="+", choices=TASKS, default=[*TASKS])
    parser.add_argument("--seeds", type=int, default=4, help="runs the seeds from 0 that the cache lacks")
    parser.add_argument("--again", action="store_true", help="first drops the cached results of those sides")
    parser.add_argument(
        "--cache", type=Path, default=Path.home() / ".cache/raytrain/proxies", metavar="FOLDER"
    )
    options = parser.parse_args(arguments)
    logging.getLogger("raytrain").setLevel(logging.ERROR)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    # A strong weight decay makes denormal numbers, which slow a CPU and no GPU.
    torch.set_flush_denormal(True)
    folders = {pair: _folder(options.cache, *pair) for pair in product(options.models, SIDES)}
    for pair in product(options.models, options.run) if options.again else ():
        for file in folders[pair].glob("*.json"):
            file.unlink()
    for seed, model, side in product(range(options.seeds), options.models, options.run):
        if not (file := folders[model, side] / f"{seed}.json").exists():
            with threadpool_limits(1):
                record = sweep(TASKS[model], side, seed)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(record))
            print(f"{model}, {side}, seed {seed}: {best_so_far(record)[-1]:.4f}", flush=True)
    curves: dict[str, dict[str, np.ndarray]] = {model: {} for model in options.models}
    for (model, side), folder in folders.items():
        if files := sorted(folder.glob("*.json")):
            curves[model][side] = np.array([best_so_far(json.loads(file.read_text())) for file in files])
    print_table(curves)


if __name__ == "__main__":
    main()
