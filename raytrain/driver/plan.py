"""From what a user has asked for to a checked plan, without starting any worker."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raytrain.config.typed import plain
from raytrain.driver.continuing import Origin
from raytrain.driver.proxies import check_proxies, naming
from raytrain.driver.request import Request
from raytrain.errors import InputError, require
from raytrain.output import logger
from raytrain.search.curve_model.curves import REDUCTION
from raytrain.search.curve_model.model import CurveModel
from raytrain.search.curve_model.warm_start import warm_start_from
from raytrain.search.initial import initial_segments
from raytrain.search.planned_trials import USUAL_COST, planned_trials
from raytrain.search.schedulers.base import Run, Scheduler
from raytrain.search.schedulers.registry import FORECAST, NAMES, make_scheduler, name_of
from raytrain.search.schedulers.rules import Rules
from raytrain.search.search_queue import SearchQueue
from raytrain.search.searchers.registry import GP, SEARCHES, make_searcher
from raytrain.search.sizes import Size
from raytrain.search.space import Space
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.objective import Objective
from raytrain.state.spec import SweepSpec, WarmStart
from raytrain.state.state_file import has_state, read_state
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Trial
from raytrain.storage.folder import Folder
from raytrain.storage.hashes import swept_file_digests
from raytrain.trainables.protocol import PreflightResult, SweptKey, Trainable, Values

_DEFAULT_TRIALS, _TRIALS_WITH_PROXIES, _MOST_AT_ONCE = 16, 64, 10_000
_MOST_AT_FULL_SIZE = 12


@dataclass(frozen=True)
class Plan:
    """What to train, checked and ready. `make_queue` gives the trials that a state still lacks."""

    trainable: Trainable
    spec: SweepSpec
    preflight: PreflightResult
    make_queue: Callable[[SweepState], TrialQueue]
    origin: Origin | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class PlannedSize:
    run: PreflightResult
    rules: Rules

    def trainings(self, trials: int) -> float:
        """The work of so many trials, in whole trainings at this size."""
        rungs = self.rules.rungs(self.run) or []
        return self.rules.expected_trainings(rungs, self.run.total_steps, trials) if trials else 0


@dataclass(frozen=True)
class SweepPlan(Plan):
    space: Space
    # The scheduler is that of the full size, which is the last of the sizes.
    scheduler: Scheduler
    sizes: list[PlannedSize]


@dataclass(frozen=True)
class _Course:
    """A trial at one size as its scheduler sees it. Its steps may be whole runs."""

    proxy: int | None
    run: PreflightResult
    first_rung: int
    samples: list[Values]


def plan_run(trainable: Trainable, origin: Origin | None = None) -> Plan:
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

    return Plan(trainable, run.spec, run, make_queue, origin=origin)


def plan_sweep(
    space: Space,
    request: Request,
    initial: Sequence[Mapping[str, Any]] = (),
    file: Path | None = None,
    average_over: dict[str, list[Any]] | None = None,
) -> SweepPlan:
    """The last three are the `Sweep`'s. By default, a resume keeps its search and its scheduler."""
    space.check()
    stored, trainable = request.stored_spec, space.trainable
    search = request.search or _default_search(space, stored)
    chosen = request.scheduler or (stored.scheduler if stored and stored.scheduler in NAMES else None)
    check_proxies(space, search, chosen, request.overrides)
    warm_start = _warm_start(request, space, search)
    first_trials = initial_segments(space, initial)
    given = [space.baseline()] if trainable.has_baseline and request.trains_baseline else []
    count = _trial_count(request.trials, space, search == "grid", given + first_trials)
    preflight = trainable.preflight()
    spec = replace(preflight.spec, command="tune", trials=count, average_over=average_over or {})
    spec.train_baseline, spec.target = request.trains_baseline, plain(request.target)
    if space.proxies and request.trials is None:
        spec.most_at_full_size = _MOST_AT_FULL_SIZE + len(first_trials)
    courses = [_proxy_course(space, spec, proxy) for proxy in range(len(space.proxies))]
    courses.append(full := _course(space, spec, preflight, None))
    objective, length = spec.curve_objective, full.run.evaluations
    chosen = chosen or _default_scheduler(search, spec)

    # A pause between the runs of an average loses nothing.
    keeps_progress = trainable.keeps_progress or bool(spec.average_over)

    def new_sizes() -> list[Size]:
        sizes: list[Size] = []
        for course in courses:
            evaluations, rung = course.run.evaluations, course.first_rung
            has_model = search == GP or chosen == FORECAST
            earlier = sizes[-1].scheduler.run.model if sizes else warm_start
            model = CurveModel(space, objective, evaluations, rung, earlier) if has_model else None
            searcher = make_searcher(search, space, objective, model)
            run = Run(objective, evaluations, rung, trainable.has_checkpoints, model, keeps_progress)
            sizes.append(Size(course.proxy, searcher, make_scheduler(chosen, run, space, searcher)))
        return sizes

    # An unused search shows what is wrong with the choice before anything is written.
    *_, scheduler = schedulers = [size.scheduler for size in new_sizes()]
    _refuse_unsuited(search, chosen, objective)
    require(
        not scheduler.is_synchronous or count <= _MOST_AT_ONCE,
        f"this scheduler needs all trials at once, so --trials can be at most {_MOST_AT_ONCE:,}, got {count}",
    )
    rungs = (rules := scheduler.rules()).rungs(full.run)
    keys = {key: _swept_key(space, key, key in scheduler.mutated) for key in space.dimensions}
    samples = [values for course in reversed(courses) for values in course.samples]
    for key, listed in spec.average_over.items():
        require(not scheduler.mutated, f"this scheduler clones trials, so they cannot be averaged over {key}")
        own = space.samples[0].params if space.samples else {}
        keys[key] = SweptKey([space.segment(own | {key: value}).values for value in listed])
    early_steps = [] if spec.average_over else rungs
    trainable.check_trials(samples, keys, min(early_steps or [preflight.total_steps]))
    for key, swept in keys.items() if trainable.has_checkpoints else ():
        spec.data_digests |= swept_file_digests(key, [values.get(key) for values in swept.trials])
    if rungs == [] and "{}" in rules.text and not spec.average_over:
        logger.warning(
            f"the scheduler's first decision would come after the last of the {length} evaluations, "
            "so no trial is stopped early. Evaluate more often, or shorten the warm-up. "
            "A W&B file's min_iter counts evaluations"
        )
    if scheduler.is_synchronous and request.search in (GP, "tpe"):
        logger.warning(f"this scheduler needs all trials at once, so {search} has no results to learn from")

    spec.scheduler, spec.rungs, spec.proxies = name_of(chosen), rungs, space.proxies
    spec.space_file, (spec.space, spec.decays) = str(file) if file else None, space.axes()
    spec.search, spec.warm_start = search if isinstance(search, str) else type(search).__name__, warm_start
    sizes = [PlannedSize(course.run, each.rules()) for course, each in zip(courses, schedulers, strict=True)]
    if rungs is not None:
        costs = [USUAL_COST] * len(space.proxies)
        counts = planned_trials(costs, count, spec.most_at_full_size)
        spec.expected_trainings = sum(
            cost * size.trainings(trials)
            for size, cost, trials in zip(sizes, [*costs, 1], counts, strict=True)
        )

    def make_queue(state: SweepState) -> TrialQueue:
        return SearchQueue(state, space, new_sizes(), first_trials)

    return SweepPlan(trainable, spec, preflight, make_queue, space, scheduler, sizes)


def _course(space: Space, spec: SweepSpec, run: PreflightResult, proxy: int | None) -> _Course:
    """The first rung is at about a ninth of the evaluations, but past the longest warm-up in the space."""
    samples = [segment.values for segment in (space.samples if proxy is None else space.samples_at(proxy))]
    if spec.average_over:
        # Trials can be compared on one fold, but the same seed brings each its own luck.
        first = 2 if list(spec.average_over) == ["seed"] else 1
        return _Course(
            proxy, replace(run, total_steps=spec.runs_per_trial, eval_every_steps=1), first, samples
        )
    warmup = max(map(space.trainable.warmup_steps, [{}, *samples] if proxy is None else samples))
    ninth = round(run.evaluations / REDUCTION**2)
    return _Course(proxy, run, min(max(ninth, warmup // run.eval_every_steps + 1), run.evaluations), samples)


def _proxy_course(space: Space, spec: SweepSpec, proxy: int) -> _Course:
    with naming(space.proxies[proxy]):
        if not space.samples_at(proxy):
            # This raises the reason why no trial is valid at this size.
            space.segment(space.at([0.5] * len(space.dimensions)), proxy=proxy)
        return _course(space, spec, space.trainable.proxy_run(space.proxies[proxy]), proxy)


def _warm_start(request: Request, space: Space, search: Any) -> WarmStart | None:
    """A resume keeps what it has learned, also if the earlier sweep's folder has since changed or gone."""
    given, learned = request.warm_start, request.stored.spec.warm_start if request.stored else None
    if isinstance(given, WarmStart):
        return given
    folder = Folder(given) if given else None
    if not folder or (learned and learned.folder == str(folder)):
        return learned if search == GP else None
    require(search == GP, f"only the search {GP} can learn from a warm_start")
    try:
        if learned and not has_state(folder):
            logger.warning(f"{folder} holds no sweep, so the warm start stays that of {learned.folder}")
            return learned
        start = warm_start_from(read_state(folder), str(folder))
    except (InputError, OSError) as error:
        raise InputError(f"warm_start: {error}") from error
    earlier = list(dict.fromkeys(key for params in start.params for key in params))
    require(
        space.dimensions.keys() & earlier,
        f"warm_start: {folder} has swept {', '.join(earlier) or 'no key'}, and none of this space's keys",
    )
    if unknown := [key for key in space.dimensions if key not in earlier]:
        logger.info(
            f"{folder} has not swept {', '.join(unknown)}, so the warm start knows only the other keys"
        )
    return start


def _swept_key(space: Space, key: str, is_mutated: bool) -> SweptKey:
    for other, needs in space.conditions.items() if is_mutated else ():
        require(key not in needs, f"the scheduler cannot mutate {key}: only_if makes {other} depend on it")
    trials = []
    for params in space.variations(key):
        # Such a trial would fail alone, and say why.
        with nullcontext() if is_mutated else suppress(Exception):
            trials.append(space.segment(params).values)
    return SweptKey(trials, is_mutated)


def _default_search(space: Space, stored: SweepSpec | None) -> str:
    if stored and stored.search in SEARCHES and (stored.search != "grid" or space.size()):
        return stored.search
    if space.proxies:
        return GP
    grids = [key for key in space.dimensions if isinstance(space.domains[key], dict)]
    if grids and len(grids) == len(space.dimensions) and space.size():
        return "grid"
    if grids:
        logger.warning(f"beside a range, the grid_search of {grids[0]} is drawn from like a choice")
    return GP


def _default_scheduler(search: Any, spec: SweepSpec) -> str:
    """Searches other than `gp` find better models under ASHA: docs/benchmarks.md has the figures."""
    # ASHA would let a lucky first run decide, where the forecast allows for the noise among runs.
    return FORECAST if search == GP or spec.objective.is_compound or spec.average_over else "asha"


def _refuse_unsuited(search: Any, scheduler: Any, objective: Objective) -> None:
    if objective.is_compound:
        why = f"would follow {objective.metric} alone. With several objectives or constraints, use"
        suited = (GP, "sobol", "random", "grid")
        require(search in suited, f"this search {why} {', '.join(suited[:-1])} or {suited[-1]}")
        require(scheduler in (FORECAST, "fifo"), f"this scheduler {why} {FORECAST} or fifo")


def _trial_count(asked: int | None, space: Space, is_grid: bool, given: list[ConfigSegment]) -> int:
    """`given` has the baseline and the initial points."""
    given = list({space.identity(segment): segment for segment in given}.values())
    if asked is not None:
        require(type(asked) is int and asked > 0, f"trials must be a whole number above 0, got {asked!r}")
        if asked < len(given):
            logger.warning(f"{len(given) - asked} of the initial points are left out, as trials is {asked}")
        return asked
    if space.proxies:
        return max(_TRIALS_WITH_PROXIES, len(given))
    if not is_grid:
        return max(_DEFAULT_TRIALS if space.domains else 1, len(given))
    space.grid()
    points = {key: dimension.points() or [] for key, dimension in space.dimensions.items()}
    beside = [s for s in given if any(s.params.get(key) not in values for key, values in points.items())]
    return (space.size() or 0) + len(beside)
