"""Two more peers on a task of recorded curves. Each gives the cost at each evaluation that it pays for."""

import math
import random
from collections.abc import Iterator
from datetime import datetime
from itertools import count

import numpy as np

from benchmarks.curve_sets import EVALUATIONS, Task

_FINISHED = 3


def one_epoch(task: Task, baseline: list[float], seed: int, trainings: int) -> Iterator[float]:
    """Random points train for one evaluation, and the best three finish (Egele et al. 2023)."""
    rng = random.Random(seed)
    yield from task.curve(task.values(baseline))
    starts = (trainings - 1) * EVALUATIONS - _FINISHED * (EVALUATIONS - 1)
    curves = [task.curve(task.values([rng.random() for _ in task.levels])) for _ in range(starts)]
    yield from (curve[0] for curve in curves)
    for curve in sorted(curves, key=lambda curve: (math.isnan(curve[0]), curve[0]))[:_FINISHED]:
        yield from curve[1:]


def asha_cqr(task: Task, baseline: list[float], seed: int) -> Iterator[float]:
    """Syne Tune's `ASHACQR` with its defaults. It needs `pip install syne-tune`."""
    from syne_tune.backend.trial_status import Trial
    from syne_tune.config_space import randint, uniform
    from syne_tune.optimizer.baselines import ASHACQR

    np.random.seed(seed)
    space = {f"x{k}": randint(0, n - 1) if n else uniform(0, 1) for k, n in enumerate(task.levels)}
    first = [task.values(baseline)]
    scheduler = ASHACQR(space, "cost", "number", EVALUATIONS, random_seed=seed, points_to_evaluate=first)
    for trial_id in count():
        trial = Trial(trial_id, scheduler.suggest().config, datetime.now())
        scheduler.on_trial_add(trial)
        for number, cost in enumerate(task.curve(trial.config), 1):
            yield cost
            if math.isnan(cost):
                scheduler.on_trial_error(trial)
                break
            if scheduler.on_trial_result(trial, {"cost": cost, "number": number}) == "STOP":
                break
