"""From what a user has asked for to a checked job, without starting any worker."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raytrain.driver.continuing import Origin
from raytrain.errors import require
from raytrain.output import logger
from raytrain.search.curve_model.model import CurveModel
from raytrain.search.initial import initial_segments
from raytrain.search.schedulers.registry import FORECAST, NAMES, SchedulerSpec, first_rung, make_scheduler
from raytrain.search.search_queue import SearchQueue
from raytrain.search.searchers.base import Searcher
from raytrain.search.searchers.registry import GP, SEARCHES, make_searcher
from raytrain.search.space import Space
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.objective import Objective
from raytrain.state.sweep_state import SweepSpec, SweepState, WarmStart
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
    space: Space,
    trials: int | None,
    scheduler: Any = None,
    search: Any = None,
    file: Path | None = None,
    initial: Sequence[Mapping[str, Any]] = (),
    warm_start: WarmStart | None = None,
    begun: SweepSpec | None = None,
) -> SweepJob:
    """The arguments are those of a `Sweep`, the file that made it, and what the output folder holds."""
    space.check()
    chosen = search or _default_search(space, begun)
    first_trials = initial_segments(space, initial)
    count = _trial_count(trials, space, chosen == "grid", first_trials)
    run = space.trainable.preflight()
    objective = run.spec.objective
    if scheduler is None:
        scheduler = _default_scheduler(chosen == GP and bool(space.dimensions), objective, begun)
    scheduler = make_scheduler(scheduler, space, run)
    rungs = scheduler.rules.rungs(run)
    if begun and warm_start is begun.warm_start and chosen != GP:
        warm_start = None
    _refuse_unsuited(chosen, scheduler, objective, warm_start)
    first = first_rung(space, run) if chosen == GP or scheduler.name == FORECAST else None

    def new_search() -> tuple[Searcher, CurveModel | None]:
        model = None if first is None else CurveModel(space, objective, run.evaluations, first, warm_start)
        return make_searcher(chosen, space, objective, model), model

    # A bad choice is refused before anything is written.
    new_search()
    keys = {key: _swept_key(space, key, key in scheduler.mutated) for key in space.dimensions}
    samples = [segment.values for segment in space.samples]
    space.trainable.check_trials(samples, keys, min(rungs or [run.total_steps]))
    if rungs == [] and scheduler.name != "fifo" and "{}" in scheduler.rules.text:
        logger.warning(
            f"the scheduler's first decision would come after the last of the {run.evaluations} evaluations, "
            "so no trial is stopped early. Evaluate more often, or shorten the warm-up. "
            "A W&B file's min_iter counts evaluations"
        )
    if scheduler.is_synchronous and search in (GP, "tpe", "zoom"):
        logger.warning(f"this scheduler needs all trials at once, so {search} has no results to learn from")

    spec = replace(run.spec, command="tune", trials=count, scheduler=scheduler.name, rungs=rungs)
    spec.space_file, (spec.space, spec.decays) = str(file) if file else None, space.axes()
    spec.search = chosen if isinstance(chosen, str) else type(chosen).__name__
    spec.warm_start = warm_start
    if rungs is not None:
        spec.expected_trainings = scheduler.rules.expected_trainings(rungs, run.total_steps, count)

    def make_queue(state: SweepState) -> TrialQueue:
        searcher, model = new_search()
        return SearchQueue(state, space, searcher, scheduler, model, first_trials)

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


def _default_search(space: Space, begun: SweepSpec | None) -> str:
    if begun and begun.search in SEARCHES and (begun.search != "grid" or space.size()):
        return begun.search
    grids = [key for key in space.dimensions if isinstance(space.domains[key], dict)]
    if grids and len(grids) == len(space.dimensions) and space.size():
        return "grid"
    if grids:
        logger.warning(f"beside a range, the grid_search of {grids[0]} is drawn from like a choice")
    return GP


def _default_scheduler(has_model: bool, objective: Objective, begun: SweepSpec | None) -> str:
    if begun and begun.scheduler in NAMES:
        return begun.scheduler
    return FORECAST if has_model or objective.is_compound else "asha"


def _refuse_unsuited(
    search: Any, scheduler: SchedulerSpec, objective: Objective, warm_start: WarmStart | None
) -> None:
    require(not warm_start or search == GP, f"only the search {GP} can learn from a warm_start")
    if objective.is_compound:
        why = f"would follow {objective.metric} alone. With several objectives or constraints, use"
        suited = (GP, "sobol", "random", "grid")
        require(search in suited, f"this search {why} {', '.join(suited[:-1])} or {suited[-1]}")
        require(scheduler.name in (FORECAST, "fifo"), f"this scheduler {why} {FORECAST} or fifo")


def _trial_count(asked: int | None, space: Space, is_grid: bool, initial: list[ConfigSegment]) -> int:
    given = [*([space.baseline()] if space.trainable.has_baseline else []), *initial]
    given = list({space.identity(segment): segment for segment in given}.values())
    if asked is not None:
        require(type(asked) is int and asked > 0, f"trials must be a whole number above 0, got {asked!r}")
        if asked < len(given):
            logger.warning(f"{len(given) - asked} of the initial points are left out, as trials is {asked}")
        return asked
    if not is_grid:
        return max(_DEFAULT_TRIALS, len(given))
    space.grid()
    points = {key: dimension.points() or [] for key, dimension in space.dimensions.items()}
    beside = [s for s in given if any(s.params.get(key) not in values for key, values in points.items())]
    return (space.size() or 0) + len(beside)
