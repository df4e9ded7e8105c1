"""`Sweep`: a script or a config, a space over it, and how to search that."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from raytrain import seeds
from raytrain.config.loader import shipped_file
from raytrain.config.trees import flatten, within
from raytrain.config.yaml_text import parse_overrides
from raytrain.driver.checking import Checks
from raytrain.driver.dry_run import preview, quote
from raytrain.driver.earlier_sweeps import begun_in, read_warm_start
from raytrain.driver.jobs import SweepJob, sweep_job
from raytrain.driver.objectives import constraints_of, objectives_of
from raytrain.driver.options import Options
from raytrain.driver.run import run_job
from raytrain.driver.stopping import parse_duration
from raytrain.errors import InputError, require, suggest
from raytrain.model.importing import under_import
from raytrain.output import logger, results
from raytrain.search.dimensions import is_swept, options_of
from raytrain.search.space import Space, entries, routes_in
from raytrain.state.objective import Constraint, Objective
from raytrain.state.sweep_state import SweepSpec
from raytrain.trainables.family import PRELOAD
from raytrain.trainables.protocol import Checker, Trainable, Values
from raytrain.trainables.script.command import Command
from raytrain.trainables.script.script import Routes
from raytrain.trainables.script.trainable import OWN_KEYS, Program, ScriptTrainable
from raytrain.trials.parents import warm_up


class Sweep:
    """A search for the best values of a config, a command or a function.

    Args:
        config: A config file, relative to the file that makes this `Sweep`, or a built-in's name.
        space: Ray Tune domains by dotted key. A plain value holds for every trial.
        trials: How many to train, the baseline included. By default 16, or a whole grid.
        scheduler: forecast (the default with gp), asha, hyperband, median, pbt, pb2, fifo, or one of Tune's.
        search: gp (the default), zoom, sobol, random, grid or tpe, or a Ray Tune searcher.
        objective: A metric and "min" or "max", in place of the family's own. A script needs it.
            A list of such pairs gives a Pareto front, and the first chooses the winner.
        constraints: Limits that a winner must meet, by metric, such as `{"latency": ("<=", 5)}`.
        initial: Values to try first, a dict for each trial.
        warm_start: The folder of an earlier sweep to learn from.
        only_if: Per swept key, the values that other keys must have for it to be set.
        track_decays: Whether each trial tracks every swept `ema.decay`, or draws one.
        command: In place of `config`: a string or a list, with placeholders such as `{lr}`.
        function: In place of `config`: takes a dict of values, and logs or returns the objective.
        pattern: A regular expression that finds the objective in what a script prints.
        baseline: A script's present values, which the first trial runs with.
    """

    def __init__(
        self,
        config: str | Path | None = None,
        space: Mapping[str, Any] | None = None,
        *,
        trials: int | None = None,
        scheduler: Any = None,
        search: Any = None,
        objective: tuple[str, str] | Sequence[tuple[str, str]] | None = None,
        only_if: Mapping[str, Mapping[str, Any]] | None = None,
        track_decays: bool = True,
        command: str | Sequence[Any] | Command | None = None,
        function: Callable | None = None,
        pattern: str | None = None,
        baseline: Mapping[str, Any] | None = None,
        constraints: Mapping[str, tuple[str, float]] | None = None,
        initial: Sequence[Mapping[str, Any]] | None = None,
        warm_start: str | Path | None = None,
    ) -> None:
        given = sum(each is not None for each in (config, command, function))
        require(given == 1, f"a Sweep needs one of config, command and function, but has {given or 'none'}")
        if not isinstance(space, Mapping):
            raise InputError(f"space must be a dict of Ray Tune domains by key, got {space!r:.60}")
        self._config, self._space = str(config), space
        self._runs = (
            function if command is None else command if isinstance(command, Command) else Command.of(command)
        )
        self._only_if, self._track_decays = only_if or {}, track_decays
        self._search: dict[str, Any] = {"trials": trials, "scheduler": scheduler, "search": search}
        is_list = isinstance(initial, Sequence | None) and all(isinstance(p, Mapping) for p in initial or [])
        require(is_list, f"initial must be a list of dicts, got {initial!r:.60}")
        require(
            isinstance(warm_start, str | Path | None), f"warm_start must be a folder, got {warm_start!r:.60}"
        )
        self._initial, self._warm_start = initial or [], warm_start
        self._objectives: list[Objective] = []
        self._constraints: list[Constraint] = []
        # The arguments of `tune`, if that has made it.
        self._typed: list[str] | None = None
        self._pattern: str | None = None
        self._baseline: Mapping[str, Any] | None = None
        self._amend(objective, constraints, pattern, baseline)
        caller = sys._getframe(1).f_globals.get("__file__")
        file = Path(caller).resolve() if caller else None
        self._place(file, file.parent if file else Path.cwd())

    def _place(self, file: Path | None, folder: Path, routes: Routes | None = None) -> None:
        """Where it was written, where its paths start, and how its keys nest if `space` is flat."""
        self._file, self._folder, self._routes = file, folder, routes

    def _amend(
        self, objective: Any, constraints: Any, pattern: str | None, baseline: Mapping[str, Any] | None
    ) -> None:
        require(
            isinstance(baseline, Mapping | None), f"baseline must be a dict of values, got {baseline!r:.60}"
        )
        require(
            self._runs is not None or (pattern is None and baseline is None),
            "pattern and baseline are for a command or a function: a config is its own baseline",
        )
        self._objectives = self._objectives if objective is None else objectives_of(objective)
        self._constraints = self._constraints if constraints is None else constraints_of(constraints)
        self._pattern = self._pattern if pattern is None else getattr(pattern, "pattern", pattern)
        self._baseline = self._baseline if baseline is None else {**(self._baseline or {}), **baseline}

    def run(
        self,
        *overrides: str,
        out: str | Path | None = None,
        trials: int | None = None,
        concurrency: int | None = None,
        scheduler: Any = None,
        search: Any = None,
        time_budget: str | float | None = None,
        confirm: int | None = None,
        address: str | None = None,
        dry_run: bool = False,
        config: str | Path | None = None,
        no_ray: bool = False,
        trial_timeout: str | float | None = None,
        retry_failed: bool = False,
        accept_changes: bool = False,
        audit: int | None = None,
        warm_start: str | Path | None = None,
        refine_ema: bool = False,
    ) -> dict[str, Any]:
        """Do what `raytrain tune` does with these KEY=VALUE overrides and flags.

        Returns the winner's `summary.json`, with the output folder under "out"; on a dry run, `{}`.
        Raises `ValueError` on bad input, `RuntimeError` when there is no winner, and `KeyboardInterrupt`.
        What it prints goes through the logger "raytrain".
        """
        if under_import:
            # Every worker imports the family's file, and each would start a sweep of its own.
            name = under_import[-1]
            raise InputError(f'{name} calls run() on import: put that under `if __name__ == "__main__":`')
        budget_seconds = None if time_budget is None else parse_duration(time_budget)
        timeout_seconds = None if trial_timeout is None else parse_duration(trial_timeout, "--trial-timeout")
        options = Options(
            out,
            address,
            concurrency,
            budget_seconds,
            confirm,
            not no_ray,
            timeout_seconds,
            retry_failed,
            accept_changes,
            audit,
            refine_ema,
            self._typed,
        )
        typed = parse_overrides(overrides)
        with seeds.globals_kept(), Checks(options, dry_run) as checks:
            flags = {"trials": trials, "scheduler": scheduler, "search": search}
            job = self._job(typed, checks, config, begun_in(out), warm_start, **flags)
            if dry_run:
                results.info("\n".join(quote(job, options)))
                return {}
            logger.info("\n".join(preview(job)))
            return run_job(job, options, checks)

    def _job(
        self,
        overrides: dict[str, Any],
        checker: Checker,
        config: str | Path | None = None,
        begun: SweepSpec | None = None,
        warm_start: str | Path | None = None,
        **flags: Any,
    ) -> SweepJob:
        given = entries(self._space)
        fixed = {key: value for key, value in given.items() if not is_swept(value)}
        domains = {k: d for k, d in given.items() if k not in fixed and not within(k, *flatten(overrides))}
        for key in self._only_if:
            require(is_swept(given.get(key)), f"only_if: '{key}' is not swept: {suggest(key, domains)}")
        conditions = {key: needs for key, needs in self._only_if.items() if key in domains}
        trainable: Trainable
        if self._runs is None:
            trainable = self._family(config, overrides, fixed, checker, begun)
        else:
            require(config is None, "--config is for a family, and this sweep runs a script")
            trainable = self._script(self._runs, fixed | overrides, list(domains), conditions, checker)
        space = Space(trainable, domains, conditions, self._track_decays)
        search = self._search | {name: value for name, value in flags.items() if value is not None}
        pinned = list(flatten(overrides))
        initial = [
            {k: v for k, v in flatten(point).items() if not within(k, *pinned)} for point in self._initial
        ]
        earlier = read_warm_start(warm_start or self._warm_start, space, begun)
        return sweep_job(space, **search, file=self._file, initial=initial, warm_start=earlier, begun=begun)

    def _family(
        self,
        config: str | Path | None,
        overrides: Values,
        fixed: Values,
        checker: Checker,
        begun: SweepSpec | None,
    ) -> Trainable:
        warm_up(PRELOAD)
        # This loads torch, which a script does without.
        from raytrain.trainables.family.trainable import FamilyTrainable

        file = shipped_file(
            str(config or self._config), "configs", ".yaml", Path.cwd() if config else self._folder
        )
        for first in self._objectives[:1]:
            fixed = fixed | {"objective.metric": first.metric, "objective.mode": first.mode}
        extended = partial(replace, others=self._objectives[1:], constraints=self._constraints)
        return FamilyTrainable(file, overrides, checker, fixed, self._folder, extended=extended, begun=begun)

    def _script(
        self, runs: Command | Callable, fixed: Values, swept: list[str], conditions: Values, checker: Checker
    ) -> Trainable:
        require(
            self._objectives,
            'a script needs an objective, such as --objective val_loss:min or ("val_loss", "min")',
        )
        objective = replace(self._objectives[0], others=self._objectives[1:], constraints=self._constraints)
        routes = self._routes or {
            k: route for k, route in routes_in(self._space).items() if k not in OWN_KEYS or k in swept
        }
        baseline = None if self._baseline is None else flatten(self._baseline)
        options = {key: options_of(domain) for key, domain in entries(self._space).items()}
        for key, value in (self._baseline or {}).items():
            options.setdefault(key, []).append(value)
        program = Program(
            runs, self._folder, routes, self._pattern, baseline, self._file, conditions, options
        )
        return ScriptTrainable(program, objective, fixed, swept, checker)
