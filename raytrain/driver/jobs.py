"""From what a user has asked for to a checked job, without starting any worker."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from raytrain.driver.continuing import Origin
from raytrain.errors import require
from raytrain.output import logger
from raytrain.search.schedulers.registry import SchedulerSpec, make_scheduler
from raytrain.search.search_queue import SearchQueue
from raytrain.search.searchers.registry import DEFAULT_SEARCH, make_searcher
from raytrain.search.space import Space
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.sweep_state import SweepSpec, SweepState
from raytrain.state.trial import ConfigSegment, Trial
from raytrain.trainables.protocol import PreflightResult, SweptKey, Trainable

_DEFAULT_TRIALS = 16


@dataclass(frozen=True)
class Job:
    """What to train, checked and ready. `make_queue` gives the trials that a state still lacks."""

    trainable: Trainable
    spec: SweepSpec
    preflight: PreflightResult
    make_queue: Callable[[SweepState], TrialQueue]
    origin: Origin | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class SweepJob(Job):
    space: Space
    scheduler: SchedulerSpec


def single_job(trainable: Trainable, origin: Origin | None = None) -> Job:
    """Training one config is a sweep of only the baseline."""
    run = trainable.preflight()
    trainable.check_trials([], {}, run.total_steps)
    if origin and origin.winner.status == "completed":
        key = "train.steps" if origin.config["train"]["steps"] else "train.epochs"
        require(
            run.total_steps > origin.winner.step,
            f"{origin.winner.id} of {origin.folder} has completed its {origin.winner.step} steps: "
            f"set {key} to a longer run",
        )

    def make_queue(state: SweepState) -> TrialQueue:
        state.trials = state.trials or [Trial("t000", [ConfigSegment({}, {})], is_baseline=True)]
        return TrialQueue(state.trials)

    return Job(trainable, run.spec, run, make_queue, origin=origin)


def sweep_job(
    space: Space, trials: int | None, scheduler: Any = "asha", search: Any = None, file: Path | None = None
) -> SweepJob:
    """The arguments are those of a `Sweep`, and the file that made it."""
    space.check()
    chosen = search or _default_search(space)
    count = _trial_count(trials, space, chosen == "grid")
    run = space.trainable.preflight()
    scheduler = make_scheduler(scheduler, space, run)
    rungs = scheduler.rules.rungs(run)
    new_searcher = partial(make_searcher, chosen, space, run.spec.objective)
    # A bad choice is refused before anything is written.
    new_searcher()
    keys = {key: _swept_key(space, key, key in scheduler.mutated) for key in space.dimensions}
    samples = [segment.values for segment in space.samples]
    space.trainable.check_trials(samples, keys, min(rungs or [run.total_steps]))
    if rungs == [] and scheduler.name != "fifo" and "{}" in scheduler.rules.text:
        logger.warning(
            f"the scheduler's first decision would come after the last of the {run.evaluations} evaluations, "
            "so no trial is stopped early. Evaluate more often, or shorten the warm-up. "
            "A W&B file's min_iter counts evaluations"
        )
    if scheduler.is_synchronous and search in ("tpe", "zoom"):
        logger.warning(f"this scheduler needs all trials at once, so {search} has no results to learn from")

    spec = replace(run.spec, command="tune", trials=count, scheduler=scheduler.name, rungs=rungs)
    spec.space_file, (spec.space, spec.decays) = str(file) if file else None, space.axes()
    spec.search = chosen if isinstance(chosen, str) else type(chosen).__name__

    def make_queue(state: SweepState) -> TrialQueue:
        return SearchQueue(state, space, new_searcher(), scheduler)

    return SweepJob(space.trainable, spec, run, make_queue, space, scheduler)


def _swept_key(space: Space, key: str, is_mutated: bool) -> SweptKey:
    for other, needs in space.conditions.items() if is_mutated else ():
        require(key not in needs, f"the scheduler cannot mutate {key}: only_if makes {other} depend on it")
    trials = []
    for params in space.variations(key):
        # Such a trial would fail alone, and say why.
        with nullcontext() if is_mutated else suppress(Exception):
            trials.append(space.segment(params).values)
    return SweptKey(trials, is_mutated)


def _default_search(space: Space) -> str:
    grids = [key for key in space.dimensions if isinstance(space.domains[key], dict)]
    if grids and len(grids) == len(space.dimensions) and space.size():
        return "grid"
    if grids:
        logger.warning(f"beside a range, the grid_search of {grids[0]} is drawn from like a choice")
    return DEFAULT_SEARCH


def _trial_count(asked: int | None, space: Space, is_grid: bool) -> int:
    if asked is not None:
        require(type(asked) is int and asked > 0, f"trials must be a whole number above 0, got {asked!r}")
        return asked
    if not is_grid:
        return _DEFAULT_TRIALS
    space.grid()
    if not space.trainable.has_baseline:
        return space.size() or 0
    own = space.baseline().params
    holds_baseline = all(own.get(key) in (d.points() or []) for key, d in space.dimensions.items())
    return (space.size() or 0) + (0 if holds_baseline else 1)
