"""From what a user asked for to a checked job, without starting any worker."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raytrain.config.reading import read_draft, shipped_file
from raytrain.config.trees import flatten, within
from raytrain.errors import require, suggest
from raytrain.results.progress import say
from raytrain.search.dimensions import is_swept
from raytrain.search.preflight import inspect
from raytrain.search.schedulers.choosing import Scheduling, make_scheduling
from raytrain.search.searchers.choosing import DEFAULT_SEARCH, make_searcher
from raytrain.search.session import Job
from raytrain.search.space import Space, entries
from raytrain.search.space_checks import check_space
from raytrain.search.strategy import Strategy
from raytrain.training.ema import ema_warnings

_DEFAULT_TRIALS = 16


@dataclass(frozen=True)
class Request:
    """The arguments of a `Sweep`, the file that made it, and the folder that its paths are relative to."""

    config: str
    space: Mapping[str, Any]
    file: Path | None
    folder: Path
    trials: int | None
    scheduler: Any
    search: Any
    objective: tuple[str, str] | None
    only_if: Mapping[str, Mapping[str, Any]]
    track_decays: bool


@dataclass(frozen=True)
class SweepJob(Job):
    space: Space
    scheduling: Scheduling


def prepare(request: Request, overrides: Mapping[str, Any]) -> SweepJob:
    config_file = shipped_file(request.config, "configs", ".yaml", request.folder)
    given = entries(request.space)
    fixed = {key: value for key, value in given.items() if not is_swept(value)}
    if request.objective:
        fixed |= {"objective.metric": request.objective[0], "objective.mode": request.objective[1]}
    pinned = flatten(overrides)
    domains = {key: value for key, value in given.items() if key not in fixed and not within(key, *pinned)}
    for key in request.only_if:
        require(key in given and key not in fixed, f"only_if: '{key}' is not swept: {suggest(key, domains)}")
    draft = read_draft(config_file).updated(fixed, request.folder).updated(overrides)
    conditions = {key: needs for key, needs in request.only_if.items() if key in domains}
    space = Space(draft, domains, conditions, request.track_decays, request.folder)
    space.check()
    search = request.search or _default_search(space)
    trials = _trial_count(request.trials, space, search == "grid")

    inspection = inspect(space.config)
    scheduling = make_scheduling(request.scheduler, space, inspection.plan, inspection.objective)
    searcher = make_searcher(search, space, inspection.objective)
    check_space(space, scheduling.mutated, inspection)
    total_steps = inspection.plan.total_steps
    ema = replace(space.config.ema, decay=space.decays or space.config.ema.decay)
    for warning in ema_warnings(ema, total_steps, min(scheduling.rungs, default=total_steps)):
        say(f"Warning: {warning}")
    if scheduling.is_synchronous and request.search in ("tpe", "zoom"):
        say(f"Warning: this scheduler needs all its trials at once, so {search} has no results to learn from")

    setup = inspection.setup("tune", config_file, fixed | pinned)
    setup.space_file = str(request.file) if request.file else None
    setup.space, setup.decays = space.axes()
    setup.trials, setup.scheduler, setup.rungs = trials, scheduling.name, scheduling.rungs
    setup.search = search if isinstance(search, str) else type(search).__name__
    name = (request.file or config_file).stem
    if name == "space":
        name = request.folder.name or name
    return SweepJob(
        name,
        setup,
        inspection,
        lambda record: Strategy(record, space, searcher, scheduling),
        space,
        scheduling,
    )


def _default_search(space: Space) -> str:
    grids = [key for key in space.dimensions if isinstance(space.domains[key], dict)]
    if grids and len(grids) == len(space.dimensions) and space.size():
        return "grid"
    if grids:
        say(
            f"Warning: beside other kinds of range, the grid_search of {grids[0]} is drawn from like a choice"
        )
    return DEFAULT_SEARCH


def _trial_count(asked: int | None, space: Space, is_grid: bool) -> int:
    if asked is not None:
        require(type(asked) is int and asked > 0, f"trials must be a whole number above 0, got {asked!r}")
        return asked
    if not is_grid:
        return _DEFAULT_TRIALS
    space.grid()
    own = space.baseline().params
    holds_baseline = all(own.get(key) in (d.points() or []) for key, d in space.dimensions.items())
    return (space.size() or 0) + (not holds_baseline)
