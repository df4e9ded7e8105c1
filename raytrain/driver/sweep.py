"""`Sweep`: a script or a config, a space over it, and how to search that."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from raytrain import seeds
from raytrain.config.loader import shipped_file
from raytrain.config.trees import flatten, within
from raytrain.config.typed import plain
from raytrain.config.yaml_text import parse_overrides
from raytrain.driver.averaging import listed_seeds, listed_values
from raytrain.driver.checks import Checks
from raytrain.driver.dry_run import preview, quote
from raytrain.driver.plan import SweepPlan, plan_sweep
from raytrain.driver.proxies import check_keys
from raytrain.driver.request import Request
from raytrain.driver.run import run_plan
from raytrain.errors import InputError, require, suggest
from raytrain.model.importing import under_import
from raytrain.output import logger, results
from raytrain.redaction import concealed
from raytrain.search.dimensions import is_swept, options_of
from raytrain.search.space import Space, entries, routes_in
from raytrain.state.objective import SCORE_RULES, Objective, ScoreRule, constraints_of, objectives_of
from raytrain.trainables.family import PRELOAD
from raytrain.trainables.protocol import Checker, Trainable, Values
from raytrain.trainables.script.command import Command, words_of
from raytrain.trainables.script.script import Routes
from raytrain.trainables.script.trainable import OWN_KEYS, Program, ScriptTrainable
from raytrain.trials.parents import warm_up

_FOR_SCRIPTS = ("pattern", "baseline", "metrics", "resume_with", "shared", "keep_files")
# The flags of `run` that replace the argument of their name.
_REPLACEABLE = ("trials", "scheduler", "search", "warm_start", "proxies", "target", "train_baseline")


class Source(NamedTuple):
    """Where a sweep was written."""

    file: Path | None
    # Relative paths start here.
    folder: Path
    # A W&B sweep file gives a flat space, and the routes say how its keys nest.
    routes: Routes | None = None


@dataclass(eq=False)
class Sweep:
    """A search for the best values of a config, a command or a function.

    Args:
        config: A config file, relative to the file that makes this `Sweep`, or a built-in's name.
        space: Ray Tune domains by dotted key. A plain value holds for every trial.
        trials: How many to train, the baseline included. By default 16, a whole grid, or with proxies 64,
            of which at most 12 are at full size.
        scheduler: forecast (the default with gp), asha, hyperband, median, pbt, pb2, fifo, or one of Tune's.
        search: gp (the default), sobol, random, grid or tpe, or a Ray Tune searcher.
        objective: A metric and "min" or "max", in place of the family's own. A script needs it.
            A list of such pairs gives a Pareto front, and the first chooses the winner.
        constraints: Limits that a winner must meet, by metric, such as `{"latency": ("<=", 5)}`.
        score: Which of a trial's reports counts: "last" (the default for a script or a function), "best"
            (the default for a config) or "mean".
        average_over: Lists by key, such as `{"fold": [0, 1, 2]}`. Each trial runs once for each value, and
            scores the mean. A list of seeds in the space means the same.
        initial: Values to try first, a dict for each trial.
        warm_start: The folder of an earlier sweep to learn from.
        only_if: Per swept key, the values that other keys must have for it to be set.
        track_decays: Whether each trial tracks every swept `ema.decay`, or draws one.
        command: In place of `config`: a string or a list, with placeholders such as `{lr}`.
        function: In place of `config`: takes a dict of values, and logs or returns the objective.
        pattern: A regular expression that finds the objective in what a script prints.
        baseline: A script's present values, which the first trial runs with.
        metrics: A glob for the files in a trial's folder that hold its metrics.
        resume_with: The words that make a script go on from what it has saved, or "" if it needs none.
        shared: Paths of the script's folder that all trials share.
        keep_files: Whose files stay: "all", or "best" for the winner, the finalists and the baseline.
        proxies: Cheaper forms of the training, cheapest first, such as `[{"model.width": 32}]`. Most trials
            run as those, and only a full-size one can win.
        train_baseline: False leaves out the trial with your own values.
        target: The search ends once a completed full-size trial has reached this score.
    """

    config: str | Path | None = None
    space: Mapping[str, Any] = None  # type: ignore[assignment]
    _: KW_ONLY
    trials: int | None = None
    scheduler: Any = None
    search: Any = None
    objective: tuple[str, str] | Sequence[tuple[str, str]] | None = None
    only_if: Mapping[str, Mapping[str, Any]] | None = None
    track_decays: bool = True
    command: str | Sequence[Any] | Command | None = None
    function: Callable | None = None
    pattern: str | None = None
    baseline: Mapping[str, Any] | None = None
    constraints: Mapping[str, tuple[str, float]] | None = None
    initial: Sequence[Mapping[str, Any]] | None = None
    warm_start: str | Path | None = None
    score: ScoreRule | None = None
    average_over: Mapping[str, Iterable[Any]] | None = None
    metrics: str | None = None
    resume_with: str | Sequence[str] | None = None
    shared: Sequence[str | Path] | None = None
    keep_files: Literal["all", "best"] | None = None
    proxies: Sequence[Mapping[str, Any]] | None = None
    train_baseline: bool | None = None
    target: float | None = None
    # By default, the source is the file that calls the constructor.
    _source: Source = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        given = sum(each is not None for each in (self.config, self.command, self.function))
        require(given == 1, f"a Sweep needs one of config, command and function, but has {given or 'none'}")
        is_points = isinstance(self.initial, Sequence) and all(isinstance(p, Mapping) for p in self.initial)
        self.shared = [self.shared] if isinstance(self.shared, str | Path) else self.shared
        is_paths = isinstance(self.shared, Sequence) and all(isinstance(p, str | Path) for p in self.shared)
        for name, is_valid, expected in [
            ("space", isinstance(self.space, Mapping), "a dict of Ray Tune domains by key"),
            ("initial", self.initial is None or is_points, "a list of dicts"),
            ("warm_start", isinstance(self.warm_start, str | Path | None), "a folder"),
            ("baseline", isinstance(self.baseline, Mapping | None), "a dict of values"),
            ("score", self.score in (None, *SCORE_RULES), '"last", "best" or "mean"'),
            ("metrics", self.metrics is None or (isinstance(self.metrics, str) and self.metrics), "a glob"),
            ("resume_with", isinstance(self.resume_with, str | list | tuple | None), "a string or a list"),
            ("shared", self.shared is None or is_paths, "a path or a list of paths"),
            ("keep_files", self.keep_files in (None, "all", "best"), '"all" or "best"'),
        ]:
            require(is_valid, f"{name} must be {expected}, got {getattr(self, name)!r:.60}")
        for name in _FOR_SCRIPTS if self.config is not None else ():
            why = "is its own baseline" if name == "baseline" else "trains a family"
            require(getattr(self, name) is None, f"{name} is for a command or a function: a config {why}")
        self._objectives = [] if self.objective is None else objectives_of(self.objective)
        self._constraints = [] if self.constraints is None else constraints_of(self.constraints)
        self._listed = {} if self.average_over is None else listed_values(self.average_over)
        is_parsed = isinstance(self.command, Command | None)
        self._runs: Any = (self.command or self.function) if is_parsed else Command.of(self.command)
        if not self._source:
            caller = sys._getframe(2).f_globals.get("__file__")
            file = Path(caller).resolve() if caller else None
            self._source = Source(file, file.parent if file else Path.cwd())

    def run(self, *overrides: str, **flags: Any) -> dict[str, Any]:
        """Do what `raytrain tune` does with these KEY=VALUE overrides and flags.

        The flags are out, trials, concurrency, scheduler, search, warm_start, proxies, train_baseline,
        target, config, time_budget, trial_timeout, confirm, audit, refine_ema, address, no_ray, dry_run,
        retry_failed and accept_changes.

        Returns the winner's `summary.json`, with the output folder under "out"; on a dry run, `{}`.
        Raises `ValueError` on bad input, `RuntimeError` when there is no winner, and `KeyboardInterrupt`.
        What it prints goes through the logger "raytrain".
        """
        if under_import:
            # Every worker imports the family's file, and each would start a sweep of its own.
            name = under_import[-1]
            raise InputError(f'{name} calls run() on import: put that under `if __name__ == "__main__":`')
        request = self._request(overrides=parse_overrides(overrides), **flags)
        with seeds.globals_kept(), Checks(request) as checks:
            plan = self._plan(request, checks)
            if request.dry_run:
                results.info("\n".join(quote(plan, request)))
                return {}
            logger.info("\n".join(preview(plan)))
            return run_plan(plan, request, checks)

    def _request(self, **flags: Any) -> Request:
        own = {name: getattr(self, name) for name in _REPLACEABLE}
        return Request(**flags | {name: value for name, value in own.items() if flags.get(name) is None})

    def _plan(self, request: Request, checker: Checker) -> SweepPlan:
        given, pinned, only_if = entries(self.space), list(flatten(request.overrides)), self.only_if or {}
        averaged = {
            key: values for key, values in self._averaged(request).items() if not within(key, *pinned)
        }
        fixed = {key: value for key, value in given.items() if not is_swept(value)}
        fixed |= {key: values[0] for key, values in averaged.items()}
        domains = {
            key: domain for key, domain in given.items() if key not in fixed and not within(key, *pinned)
        }
        for key in only_if:
            is_named = any(name in averaged for name in [key, *only_if[key]])
            require(not is_named, f"only_if: the condition on {key} names a key that is averaged over")
            require(is_swept(given.get(key)), f"only_if: '{key}' is not swept: {suggest(key, domains)}")
        conditions = {key: needs for key, needs in only_if.items() if key in domains}
        check_keys(request.proxies or [], domains, averaged)
        if self.config is not None:
            trainable = self._family(request, fixed, checker)
        else:
            require(request.config is None, "--config is for a family, and this sweep runs a script")
            trainable = self._script(
                request, fixed | request.overrides, [*domains, *averaged], conditions, checker
            )
        for key in averaged:
            is_fixed = within(key, *trainable.fixed_keys, *OWN_KEYS)
            require(not is_fixed, f"{key} cannot be averaged over: it is the same for all runs of a sweep")
        initial = [
            {key: value for key, value in flatten(point).items() if not within(key, *pinned, *averaged)}
            for point in self.initial or []
        ]
        proxies = [concealed(plain(flatten(proxy))) for proxy in request.proxies or []]
        space = Space(trainable, domains, conditions, self.track_decays, proxies)
        plan = plan_sweep(space, request, initial, self._source.file, plain(averaged))
        plan.spec.keep_files = self.keep_files or (request.stored_spec or plan.spec).keep_files
        plan.spec.takes_seed = not isinstance(trainable, ScriptTrainable) or trainable.takes("seed")
        return plan

    def _averaged(self, request: Request) -> dict[str, list[Any]]:
        """Listed seeds are averaged over, unless a stored sweep has swept them."""
        given, stored = entries(self.space), request.stored_spec
        for key in self._listed:
            require(not is_swept(given.get(key)), f"{key} is both in the space and in average_over: keep one")
        listed = [] if stored and "seed" in stored.space else listed_seeds(given.get("seed"))
        return self._listed | ({"seed": listed} if listed else {})

    def _extended(self, request: Request, default: ScoreRule) -> Callable[[Objective], Objective]:
        """Adds the further objectives, the constraints and the rule, which a stored sweep keeps."""
        rule = self.score or (request.stored_spec.objective.score if request.stored_spec else default)
        return partial(replace, others=self._objectives[1:], constraints=self._constraints, score=rule)

    def _family(self, request: Request, fixed: Values, checker: Checker) -> Trainable:
        warm_up(PRELOAD)
        # This import loads torch, which a script does without.
        from raytrain.trainables.family.trainable import FamilyTrainable

        folder, stored = self._source.folder, request.stored_spec
        name, start = (request.config, Path.cwd()) if request.config else (self.config, folder)
        file = shipped_file(str(name), "configs", ".yaml", start)
        for first in self._objectives[:1]:
            fixed = fixed | {"objective.metric": first.metric, "objective.mode": first.mode}
        return FamilyTrainable(
            file,
            request.overrides,
            checker,
            fixed,
            folder,
            extended=self._extended(request, "best"),
            stored=stored,
        )

    def _script(
        self, request: Request, fixed: Values, swept: list[str], conditions: Values, checker: Checker
    ) -> Trainable:
        require(
            self._objectives,
            'a script needs an objective, such as --objective val_loss:min or ("val_loss", "min")',
        )
        objective = self._extended(request, "last")(self._objectives[0])
        file, folder, routes = self._source
        routes = routes or {
            k: route for k, route in routes_in(self.space).items() if k not in OWN_KEYS or k in swept
        }
        routes = routes | {k: r for k, r in routes_in(self.average_over or {}).items() if k not in routes}
        sized = [item for proxy in request.proxies or [] for item in entries(proxy).items()]
        for key, _ in sized:
            require(
                key not in OWN_KEYS, f"a proxy cannot set {key}: it is the same for all trials of a sweep"
            )
        for proxy in request.proxies or []:
            routes = routes | {key: route for key, route in routes_in(proxy).items() if key not in routes}
        baseline = None if self.baseline is None else flatten(self.baseline)
        options = {key: options_of(domain) for key, domain in entries(self.space).items()}
        options |= {key: list(values) for key, values in self._listed.items()}
        for key, value in [*(self.baseline or {}).items(), *sized]:
            options.setdefault(key, []).append(value)
        pattern = getattr(self.pattern, "pattern", self.pattern)
        resume_with = None if self.resume_with is None else words_of(self.resume_with, "resume_with")
        program = Program(
            self._runs,
            folder,
            routes,
            pattern,
            baseline,
            file,
            conditions,
            options,
            self.metrics,
            resume_with,
            list(map(str, self.shared or [])),
            list(dict(sized)),
            request.trains_baseline,
        )
        return ScriptTrainable(program, objective, fixed, swept, checker)
