"""`Sweep`: a config, a space over it, and how to search that."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raytrain import seeds
from raytrain.config.loader import shipped_file
from raytrain.config.trees import flatten, within
from raytrain.config.yaml_text import parse_overrides
from raytrain.driver.check_worker import CheckWorker
from raytrain.driver.dry_run import preview, quote
from raytrain.driver.jobs import SweepJob, sweep_job
from raytrain.driver.options import Options
from raytrain.driver.run import run_job
from raytrain.driver.stopping import parse_duration
from raytrain.errors import InputError, require, suggest
from raytrain.model.lookup import under_import
from raytrain.output import logger, results
from raytrain.search.dimensions import is_swept
from raytrain.search.space import Space, entries
from raytrain.trainables.family.trainable import FamilyTrainable


class Sweep:
    """A search for a config's best values.

    Args:
        config: A config file, relative to the file that makes this `Sweep`, or a built-in's name.
        space: Ray Tune domains by dotted config key. A plain value overrides the config.
        trials: How many to train, the baseline included. By default 16, or a whole grid.
        scheduler: asha, hyperband, median, pbt, pb2 or fifo, or a Ray Tune scheduler.
        search: zoom (the default), sobol, random, grid or tpe, or a Ray Tune searcher.
        objective: A metric and "min" or "max", in place of the family's own.
        only_if: Per swept key, the values that other keys must have for it to be set.
        track_decays: Whether each trial tracks every swept `ema.decay`, or draws one.
    """

    def __init__(
        self,
        config: str | Path,
        space: Mapping[str, Any],
        *,
        trials: int | None = None,
        scheduler: Any = "asha",
        search: Any = None,
        objective: tuple[str, str] | None = None,
        only_if: Mapping[str, Mapping[str, Any]] | None = None,
        track_decays: bool = True,
    ) -> None:
        require(
            isinstance(space, Mapping), f"space must be a dict of Ray Tune domains by key, got {space!r:.60}"
        )
        require(
            objective is None or (isinstance(objective, tuple | list) and len(objective) == 2),
            f'objective must be (metric, "min" or "max"), got {objective!r}',
        )
        caller = sys._getframe(1).f_globals.get("__file__")
        self._file, self._cwd = Path(caller).resolve() if caller else None, Path.cwd()
        self._config, self._space, self._objective = str(config), space, objective
        self._only_if, self._track_decays = only_if or {}, track_decays
        self._search: dict[str, Any] = {"trials": trials, "scheduler": scheduler, "search": search}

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
        )
        typed = parse_overrides(overrides)
        with seeds.globals_kept():
            with ExitStack() as checks:
                # A dry run measures on this machine.
                checker = None if dry_run or no_ray else CheckWorker(options, checks)
                job = self._job(typed, config, checker, trials=trials, scheduler=scheduler, search=search)
            if dry_run:
                results.info("\n".join(quote(job, options)))
                return {}
            logger.info("\n".join(preview(job)))
            return run_job(job, options)

    def _job(
        self,
        overrides: dict[str, Any],
        config: str | Path | None = None,
        checker: CheckWorker | None = None,
        **flags: Any,
    ) -> SweepJob:
        folder, given = self._file.parent if self._file else self._cwd, entries(self._space)
        file = shipped_file(str(config or self._config), "configs", ".yaml", Path.cwd() if config else folder)
        fixed = {key: value for key, value in given.items() if not is_swept(value)}
        if self._objective:
            fixed |= {"objective.metric": self._objective[0], "objective.mode": self._objective[1]}
        domains = {k: d for k, d in given.items() if k not in fixed and not within(k, *flatten(overrides))}
        for key in self._only_if:
            require(is_swept(given.get(key)), f"only_if: '{key}' is not swept: {suggest(key, domains)}")
        conditions = {key: needs for key, needs in self._only_if.items() if key in domains}
        trainable = FamilyTrainable(file, overrides, fixed, folder, checker=checker)
        space = Space(trainable, domains, conditions, self._track_decays)
        search = self._search | {name: value for name, value in flags.items() if value is not None}
        return sweep_job(space, **search, file=self._file)
