"""`Sweep`: a config, a space over it, and how to search that."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from raytrain.config.reading import shipped_file
from raytrain.config.yaml_text import parse_overrides
from raytrain.errors import InputError, require
from raytrain.families.lookup import under_import
from raytrain.results.progress import say
from raytrain.search.preparing import Request, prepare
from raytrain.search.quote import preview, quote
from raytrain.search.session import Options, run_job
from raytrain.search.stopping import parse_duration
from raytrain.training import seeds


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
        file = Path(caller).resolve() if caller else None
        folder = file.parent if file else Path.cwd()
        self._request = Request(
            str(config),
            space,
            file,
            folder,
            trials,
            scheduler,
            search,
            objective,
            only_if or {},
            track_decays,
        )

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
    ) -> dict[str, Any]:
        """Do what `raytrain tune` does with these KEY=VALUE overrides and flags.

        Returns the winner's `summary.json`, with the output folder under "out"; on a dry run, `{}`.
        Raises `ValueError` on bad input, `RuntimeError` when there is no winner, and `KeyboardInterrupt`.
        """
        if under_import:
            # Every worker imports the family's file, and each would start a sweep of its own.
            name = under_import[-1]
            raise InputError(f'{name} calls run() on import: put that under `if __name__ == "__main__":`')
        budget_seconds = None if time_budget is None else parse_duration(time_budget)
        options = Options(out, address, concurrency, budget_seconds, confirm)
        config_file = config and str(shipped_file(str(config), "configs", ".yaml", Path.cwd()))
        flags: dict[str, Any] = {
            "trials": trials,
            "scheduler": scheduler,
            "search": search,
            "config": config_file,
        }
        request = replace(
            self._request, **{name: value for name, value in flags.items() if value is not None}
        )
        with seeds.globals_kept():
            job = prepare(request, parse_overrides(overrides))
            if dry_run:
                print(*quote(job, options), sep="\n")
                return {}
            for line in preview(job):
                say(line)
            return run_job(job, options)
