"""One command's work on an output folder, from taking its lock to the last line printed."""

import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from raytrain.cluster.pool import LocalPool, Pool
from raytrain.errors import InputError, Interrupted, RunError, require
from raytrain.results.archive import BEST, Archive
from raytrain.results.locking import locked
from raytrain.results.model_folder import summary_of
from raytrain.results.progress import say
from raytrain.results.record import FINALISTS, Record, Setup
from raytrain.results.reporting.writing import REPORT_FILE, write_report
from raytrain.results.storage import Folder
from raytrain.results.tracking.destination import check_tracking
from raytrain.results.tracking.tracker import Tracker
from raytrain.results.verdict import tally, verdict
from raytrain.results.wording import duration
from raytrain.search import confirming
from raytrain.search.agenda import Agenda
from raytrain.search.controller import Controller
from raytrain.search.ledger import Ledger
from raytrain.search.preflight import Inspection
from raytrain.search.resuming import open_record, refuse_foreign
from raytrain.search.stopping import Stopwatch


@dataclass(frozen=True)
class Job:
    name: str
    setup: Setup
    inspection: Inspection
    agenda: Callable[[Record], Agenda]


@dataclass(frozen=True)
class Options:
    out: str | Path | None = None
    address: str | None = None
    concurrency: int | None = None
    budget_seconds: float | None = None
    confirm: int | None = None
    use_ray: bool = True

    def __post_init__(self) -> None:
        require(
            self.concurrency is None or self.concurrency > 0,
            f"--concurrency must be 1 or more, got {self.concurrency}",
        )
        require(
            self.confirm is None or self.confirm > 1,
            f"--confirm needs 2 or more seeds for an interval, got {self.confirm}",
        )


def run_job(job: Job, options: Options) -> dict[str, Any]:
    """The winner's summary, with the folder under "out". Raises `InputError`, `RunError`, `Interrupted`."""
    folder = Folder(options.out or _new_folder(job.name))
    refuse_foreign(folder)
    check_tracking(job.inspection.config.wandb)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder))
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error}") from error
        record = open_record(folder, job.setup, job.inspection.plan.total_steps)
        clock = Stopwatch(record.wall_seconds, options.budget_seconds)
        stack.enter_context(clock.listening())
        tracker = Tracker(job.inspection.config.wandb, folder, record)
        stack.callback(tracker.close)
        archive = Archive(folder, job.inspection.code, tracker.update)
        stack.callback(archive.close)
        archive.mend(record)
        agenda = job.agenda(record)
        archive.save_now(record)
        say(f"Writing to {folder}")
        with ExitStack() as cluster:
            pool = cache(lambda: _open_pool(job, options, folder, cluster))
            ledger = Ledger(record, archive, job.inspection.data_checksum, figures_at_end=tracker.is_on)
            try:
                _work(Controller(record, archive, ledger, clock, pool), agenda, record, clock, options)
            except (InputError, RunError):
                _save_last(record, archive, clock)
                raise
            # Any other exception may leave the record half updated, so the last save stands, as after a kill.
            _save_last(record, archive, clock)
        if clock.is_interrupted:
            raise Interrupted(str(folder))
        return _conclude(record, folder)


def _save_last(record: Record, archive: Archive, clock: Stopwatch) -> None:
    if record.state == "running" or clock.is_interrupted:
        record.state = "interrupted"
    record.wall_seconds = clock.seconds()
    archive.save_now(record)


def _new_folder(name: str) -> Path:
    stem = f"runs/{name}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path(f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _open_pool(job: Job, options: Options, folder: Folder, stack: ExitStack) -> Pool:
    inspection = job.inspection
    if not options.use_ray:
        return LocalPool(inspection.config.scaling, inspection.data, options.concurrency or 1)
    from raytrain.cluster.opening import ray_pool

    # Workers load their own.
    inspection.data.release()
    return stack.enter_context(
        ray_pool(inspection.config.scaling, inspection.code, options.address, options.concurrency, folder)
    )


def _work(controller: Controller, agenda: Agenda, record: Record, clock: Stopwatch, options: Options) -> None:
    is_done = controller.train(agenda, slots_to_keep=(options.confirm or 0) * (FINALISTS + 1) or 1)
    if is_done and options.confirm:
        is_done = _confirm(controller, record, options.confirm)
    if clock.is_interrupted:
        return
    if is_done:
        record.repeats = [run for run in record.repeats if run.status != "running"]
    else:
        say(f"The time budget is spent after {duration(clock.seconds())}. A larger one goes on from here")
    record.state = "finished" if is_done else "out_of_time"
    controller.examine_winner()


def _confirm(controller: Controller, record: Record, count: int) -> bool:
    """Whether it came to its end."""
    if not (finalists := [trial.id for trial in record.finalists()]):
        say("There is nothing to confirm: no trial with other settings than the baseline's came through")
        return True
    seeds = confirming.fresh_seeds(record, count)
    runs = confirming.repeats_for(record, seeds)
    say(f"Confirming {', '.join(finalists)} against the baseline on {count} fresh seeds")
    if not controller.train(Agenda(runs)):
        return False
    record.confirmation = confirming.conclude(
        runs, seeds, record.setup.objective, bool(record.trials[0].weights)
    )
    if not record.confirmation:
        say("Warning: nothing is confirmed, since every contender diverged or failed on a fresh seed")
    return True


def _conclude(record: Record, folder: Folder) -> dict[str, Any]:
    winner, is_sweep = record.winner(), record.setup.command == "tune"
    advice = write_report(record, folder) if is_sweep else []
    for line in advice:
        print(line, file=sys.stdout if winner else sys.stderr)
    if winner:
        print(*[f"{tally(record)}."] * is_sweep, *verdict(record), f"Model:   {folder / BEST}", sep="\n")
        if is_sweep and folder.has(REPORT_FILE):
            print(f"Report:  {folder / REPORT_FILE}")
        print(f"Results: {folder}")
    if not is_sweep and (failure := record.trials[0].failure):
        raise RunError(f"the run {record.trials[0].status}: {failure.message}")
    if not winner:
        raise RunError(f"no winner: {tally(record)}. See {folder}")
    summary = summary_of(record, winner)
    return {name: value for name, value in summary.items() if name != "internal"} | {"out": str(folder)}
