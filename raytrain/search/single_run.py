"""Training one config is a sweep of only the baseline."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from raytrain.config.reading import read_draft, shipped_file
from raytrain.config.yaml_text import parse_overrides
from raytrain.errors import require
from raytrain.results.progress import say
from raytrain.results.record import Phase, Record, Trial
from raytrain.search.agenda import Agenda
from raytrain.search.preflight import inspect
from raytrain.search.session import Job, Options, run_job
from raytrain.training.ema import ema_warnings


def train(name: str | Path, overrides: Iterable[str], options: Options) -> dict[str, Any]:
    file, typed = shipped_file(str(name), "configs", ".yaml", Path.cwd()), parse_overrides(overrides)
    config = read_draft(file).updated(typed).build()
    if not options.use_ray:
        require(not options.address, "--no-ray and --address exclude each other")
        require(
            config.scaling.workers == 1,
            f"--no-ray has one worker, but scaling.workers is {config.scaling.workers}",
        )
    inspection = inspect(config)
    for warning in ema_warnings(config.ema, inspection.plan.total_steps, inspection.plan.total_steps):
        say(f"Warning: {warning}")
    return run_job(Job(file.stem, inspection.setup("train", file, typed), inspection, _agenda), options)


def _agenda(record: Record) -> Agenda:
    if not record.trials:
        record.trials.append(Trial("t000", [Phase({}, {})], is_baseline=True))
    return Agenda(record.trials)
