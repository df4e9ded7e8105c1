"""Replays searches on recorded learning curves: raytrain's through its real controller, and Optuna's.

Every search gets the same ranges and the same baseline as its first trial. A budget counts full trainings.
Regret is that of the best evaluation so far: 0 at a task's best config, and 1 at its median one.
"""

import argparse
import json
import logging
import math
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from threadpoolctl import threadpool_limits

from benchmarks.curve_sets import EVALUATIONS, FIVE_KEYS, Task, one_key_tasks, read_set
from benchmarks.peers import optuna_curves, other_curves
from benchmarks.replay import CurveScript, CurveTrainable, Done, replay
from raytrain.driver.plan import Plan, plan_sweep
from raytrain.driver.request import Request
from raytrain.search.curve_model.warm_start import warm_start_from
from raytrain.search.space import Space
from raytrain.state.objective import Objective
from raytrain.state.spec import SweepSpec, WarmStart
from raytrain.state.sweep_state import SweepState
from raytrain.trainables.protocol import PreflightResult

BUDGETS = (5, 10, 20)
# The default is timed until it has what another search has after this many trainings.
_GOAL_BUDGET = 10
_RESAMPLES, _PROXIES_PER_TRAINING = 1000, 20
_RUN = PreflightResult(SweepSpec("train", {}, Objective("cost", "min"), "curves"), EVALUATIONS, 1)


def job_for(
    task: Task, seed: int, trials: int, is_script: bool = False, proxies: Sequence[dict] = (), **search: Any
) -> Plan:
    baseline = task.values(task.baseline(seed)) | {"seed": _seed_for(task, seed), "share": 1}
    domains = {f"x{k}": tune.randint(0, n) if n else tune.uniform(0, 1) for k, n in enumerate(task.levels)}
    script = CurveScript(baseline, replace(_RUN.spec.objective, score="last"), lambda params: EVALUATIONS)
    trainable = script if is_script else CurveTrainable(baseline, _RUN)
    trainable.seconds_of = lambda values: 60 * values.get("share", 1)
    return plan_sweep(Space(trainable, domains, proxies=proxies), Request(trials=trials, **search))


def sweep(
    task: Task, seed: int, trainings: float, workers: int = 1, trials: int = 10_000, **search: Any
) -> tuple[list[float], SweepState]:
    """The cost at each evaluation that was paid for, and the sweep's state."""
    costs: list[float] = []
    curve_at = cache(lambda *values: task.curve(dict(values)))

    def look_up(params: dict, number: int) -> float:
        if len(costs) >= trainings * EVALUATIONS:
            raise Done
        costs.append(curve_at(*params.items())[number - 1])
        return costs[-1]

    return costs, replay(job_for(task, seed, trials, **search), look_up, slots=workers)


def _seed_for(task: Task, seed: int) -> int:
    return zlib.crc32(f"{task.name}/{seed}".encode()) % 2**31


def _earlier(tasks: list[Task], task: Task, seed: int, is_related: bool) -> WarmStart:
    """A sweep of 20 trainings on another task of the same source. To be unrelated, its keys are mixed up."""
    rng = np.random.default_rng(_seed_for(task, seed))
    kin = [other for other in tasks if other is not task and other.levels == task.levels]
    other = rng.choice([each for each in kin if each.source == task.source] or kin)
    start = warm_start_from(sweep(other, seed, BUDGETS[-1])[1], other.name)
    if is_related:
        return start
    ranges = [f"x{key}" for key, n in enumerate(task.levels) if not n]
    moves = list(zip(ranges, rng.permutation(ranges), rng.integers(2, size=len(ranges)), strict=True))
    levels = {f"x{key}": rng.permutation(n).tolist() for key, n in enumerate(task.levels) if n}
    mixed = [
        {key: abs(flip - params[old]).item() for key, old, flip in moves}
        | {key: shuffled[params[key]] for key, shuffled in levels.items()}
        for params in start.params
    ]
    return replace(start, params=mixed)


def _ours(tasks: list[Task], task: Task, seed: int, trainings: int, **search: Any) -> list[float]:
    return sweep(task, seed, trainings, **search)[0]


def _warm(tasks: list[Task], task: Task, seed: int, trainings: int, is_related: bool) -> list[float]:
    return sweep(task, seed, trainings, warm_start=_earlier(tasks, task, seed, is_related))[0]


def _misled(tasks: list[Task], task: Task, seed: int, trainings: int) -> list[float]:
    """The proxy has every key mirrored. Each evaluation's worth of its compute counts as an infinite cost."""
    costs: list[float] = []
    proxy_evaluations, curve_at = count(1), cache(lambda *values: task.curve(dict(values)))

    def look_up(params: dict, number: int) -> float:
        if len(costs) >= trainings * EVALUATIONS:
            raise Done
        if params["share"] == 1:
            costs.append(curve_at(*params.items())[number - 1])
            return costs[-1]
        if next(proxy_evaluations) % _PROXIES_PER_TRAINING == 1:
            costs.append(math.inf)
        mirrored = ((f"x{k}", (n - 1 if n else 1) - params[f"x{k}"]) for k, n in enumerate(task.levels))
        return curve_at(*mirrored)[number - 1]

    replay(job_for(task, seed, 10_000, proxies=[{"share": 1 / _PROXIES_PER_TRAINING}]), look_up)
    return costs[: trainings * EVALUATIONS]


def _peer(
    search: Callable[..., Any], tasks: list[Task], task: Task, seed: int, trainings: int
) -> list[float]:
    costs = search(task, task.baseline(seed), _seed_for(task, seed))
    return list(islice(costs, trainings * EVALUATIONS))


METHODS: dict[str, Callable[..., list[float]]] = {
    "default": _ours,
    **{
        f"{name}-{scheduler}": partial(_ours, search=search, scheduler=scheduler)
        for name, search in (("sobol", "sobol"), ("OptunaSearch", OptunaSearch()))
        for scheduler in ("asha", "forecast")
    },
    **{
        f"optuna-{name}": partial(_peer, partial(optuna_curves.evaluations, name))
        for name in optuna_curves.SETTINGS
    },
    "asha-cqr": partial(_peer, other_curves.asha_cqr),
    "one-epoch": partial(_peer, partial(other_curves.one_epoch, trainings=_GOAL_BUDGET)),
    "default-script": partial(_ours, is_script=True),
    "default-script-4-workers": partial(_ours, is_script=True, workers=4),
    "default-4-workers": partial(_ours, workers=4),
    "default-32-workers": partial(_ours, workers=32),
    "misleading-proxy": _misled,
    "warm-related": partial(_warm, is_related=True),
    "warm-unrelated": partial(_warm, is_related=False),
}


@cache
def tasks_in(folder: Path | None) -> list[Task]:
    return read_set(folder) if folder else one_key_tasks()


def _regret(folder: Path | None, method: str, trainings: int, run: tuple[int, int]) -> np.ndarray:
    logging.getLogger("raytrain").setLevel(logging.ERROR)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tasks, (index, seed) = tasks_in(folder), run
    with threadpool_limits(1):
        best = np.fmin.accumulate([math.inf, *METHODS[method](tasks, tasks[index], seed, trainings)])[1:]
    return tasks[index].regret(np.pad(best, (0, trainings * EVALUATIONS - len(best)), "edge"))


def regrets(
    folder: Path | None, indices: Sequence[int], method: str, seeds: int, trainings: int
) -> np.ndarray:
    """By task, seed and evaluation."""
    with ProcessPoolExecutor() as pool:
        runs = pool.map(partial(_regret, folder, method, trainings), product(indices, range(seeds)))
        return np.array(list(runs)).reshape(len(indices), seeds, -1)


def compute_to_match(other: np.ndarray, default: np.ndarray) -> str:
    """How many times sooner the default reaches `other`'s mean regret at 10 trainings, with a 90% interval.

    The interval resamples the tasks, or the seeds of a single task.
    """
    at = _GOAL_BUDGET * EVALUATIONS
    other, default = (each.mean(axis=1) if len(each) > 1 else each[0] for each in (other, default))
    resamples = np.random.default_rng(0).integers(len(other), size=(_RESAMPLES, len(other)))
    ratios = []
    for rows in [np.arange(len(other)), *resamples]:
        reached = np.flatnonzero(default[rows].mean(axis=0) <= other[rows, at - 1].mean() + 1e-12)
        ratios.append(at / (reached[0] + 1) if len(reached) else 0)
    found = [ratios[0], *np.quantile(ratios[1:], [0.05, 0.95], method="nearest")]
    return "{} ({} to {})".format(*(f"{r:.2f}" if r else f"under {at / default.shape[1]:g}" for r in found))


def _print_table(folder: Path | None, indices: list[int], methods: list[str], seeds: int) -> None:
    print(f"\n{folder or 'The recordings with one key'}: {len(indices)} tasks, {seeds} seeds each\n")
    print(f"| Search | Regret at {' | '.join(map(str, BUDGETS))} | The default's speed over it |")
    print("|---" * (len(BUDGETS) + 2) + "|")
    default = regrets(folder, indices, "default", seeds, BUDGETS[-1])
    for method in methods:
        trainings = BUDGETS[-1] if method.startswith(("default", "warm")) else _GOAL_BUDGET
        found = default if method == "default" else regrets(folder, indices, method, seeds, trainings)
        means = " | ".join(
            f"{found[:, :, b * EVALUATIONS - 1].mean():.3f}" if b <= trainings else "" for b in BUDGETS
        )
        ratio = "1" if found is default else compute_to_match(found, default)
        print(f"| {method} | {means} | {ratio} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", type=Path, metavar="FOLDER", help="default: the project's own recordings")
    parser.add_argument("--json", action="store_true", help="only the default search's mean regrets")
    parser.add_argument("--methods", nargs="+", choices=METHODS, metavar="NAME", help=", ".join(METHODS))
    parser.add_argument("--seeds", type=int, help="for each task; default: 4 for a set")
    parser.add_argument("--held-out", action="store_true", help="every third task, from the third on")
    options = parser.parse_args(arguments)
    if options.set and not (options.set / "tasks.json").is_file():
        parser.error(f"{options.set} has no tasks.json")
    peers = [
        "optuna-tpe-median",
        "optuna-tpe-halving",
        *["optuna-gp-halving", "one-epoch"] * bool(options.set),
    ]
    for folder, seeds in ({options.set: 4} if options.set else {None: 32, FIVE_KEYS: 64}).items():
        indices = list(range(len(tasks_in(folder))))[slice(2, None, 3) if options.held_out else slice(None)]
        if options.json:
            found = regrets(folder, indices, "default", options.seeds or seeds, BUDGETS[-1])
            print(json.dumps({"default": {b: found[:, :, b * EVALUATIONS - 1].mean() for b in BUDGETS}}))
        else:
            _print_table(folder, indices, options.methods or ["default", *peers], options.seeds or seeds)


if __name__ == "__main__":
    main()
