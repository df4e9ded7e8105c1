"""One command's work on an output folder, from taking its lock to the last line printed."""

import itertools
import math
from contextlib import ExitStack, closing
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from raytrain.cluster.pool import LocalPool, Pool
from raytrain.driver import confirming
from raytrain.driver.controller import Controller
from raytrain.driver.jobs import Job
from raytrain.driver.options import Options
from raytrain.driver.resuming import open_state, refuse_foreign, store_code
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.driver.winner_test import test_winner
from raytrain.errors import InputError, Interrupted, RunError, require
from raytrain.formatting import duration
from raytrain.output import logger, results
from raytrain.reporting.report_files import REPORT_FILE, write_report
from raytrain.reporting.tracking.destination import check_tracking
from raytrain.reporting.tracking.tracker import Tracker
from raytrain.reporting.verdict import tally, verdict
from raytrain.search.trial_queue import TrialQueue
from raytrain.signals import handling_signals
from raytrain.state.locking import locked
from raytrain.state.spool import Spool, open_spool
from raytrain.state.storage import Folder
from raytrain.state.summary import BEST, summary_of
from raytrain.state.sweep_state import FINALISTS, SweepSpec, SweepState, write_state
from raytrain.state.writer import StateWriter
from raytrain.trainables.protocol import Trainable
from raytrain.trainables.script.process import GRACE_SECONDS


def check_job(job: Job, options: Options) -> Folder:
    """Refuse what cannot run, without writing anything. Gives the output folder."""
    workers = job.trainable.scaling.workers
    require(options.use_ray or workers == 1, f"--no-ray has one worker, but scaling.workers is {workers}")
    can_end = options.use_ray or job.trainable.is_script
    require(can_end or not options.timeout_seconds, "--trial-timeout needs Ray, to end a trial that hangs")
    folder = Folder(options.out or _new_folder(job.spec))
    require(
        not job.origin or str(job.origin.folder) != str(folder),
        f"the winner of {folder} is trained further in a folder of its own: choose another --out",
    )
    refuse_foreign(folder)
    return folder


def run_job(job: Job, options: Options) -> dict[str, Any]:
    """Train until the job is done, and give the winner's summary, with the folder under "out".

    Raises `InputError`, `RunError` and `Interrupted`.
    """
    folder = check_job(job, options)
    check_tracking(job.trainable.wandb)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder))
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error}") from error
        state = open_state(folder, job, options)
        stop = StopCondition(
            state.wall_seconds, options.budget_seconds, GRACE_SECONDS if job.trainable.is_script else 0
        )
        stack.enter_context(handling_signals(stop.interrupt))
        tracker = stack.enter_context(closing(Tracker(job.trainable.wandb, folder, state)))
        spool = stack.enter_context(open_spool(folder))
        writer = stack.enter_context(closing(StateWriter(spool, job.trainable.export, tracker.update)))
        if job.origin:
            # A folder that holds files but no state would be taken for someone else's.
            write_state(folder, state)
            job.origin.copy_files(state, folder)
        writer.repair(state)
        queue = job.make_queue(state)
        writer.save_now(state)
        store_code(folder, job.preflight.code)
        logger.info(f"Writing to {folder}")
        with ExitStack() as cluster:
            pool = cache(lambda: _open_pool(job.trainable, options, spool, cluster))
            store = TrialStore(state, writer, job.preflight.data_checksum, figures_at_end=tracker.is_on)
            timeout_seconds = options.timeout_seconds or math.inf
            scaling = job.trainable.scaling
            controller = Controller(
                store, stop, pool, timeout_seconds, scaling.reuse_workers, options.pack_size(scaling)
            )
            try:
                _train(controller, queue, state, stop, options)
                if not (stop.is_interrupted or job.trainable.is_script):
                    test_winner(store, stop, pool, timeout_seconds)
            except (InputError, RunError):
                _save_last(state, writer, stop)
                raise
            # Any other exception may leave the state half updated, so the last save stands, as after a kill.
            _save_last(state, writer, stop)
        if stop.is_interrupted:
            raise Interrupted(str(folder))
        return _conclude(state, folder, job.trainable)


def _save_last(state: SweepState, writer: StateWriter, stop: StopCondition) -> None:
    if state.status == "running" or stop.is_interrupted:
        state.status = "interrupted"
    state.wall_seconds = stop.seconds()
    writer.save_now(state)


def _new_folder(spec: SweepSpec) -> Path:
    file = Path(spec.space_file or spec.config_file)
    name = file.parent.name or file.stem if spec.is_sweep and file.stem == "space" else file.stem
    stem = f"runs/{name}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path(f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _open_pool(trainable: Trainable, options: Options, spool: Spool, stack: ExitStack) -> Pool:
    if not options.use_ray:
        runners = [trainable.local_runner() for _ in range(options.pack_size(trainable.scaling))]
        return stack.enter_context(closing(LocalPool(runners, spool)))
    # This loads Ray Train.
    from raytrain.cluster.startup import ray_pool

    return stack.enter_context(ray_pool(trainable, options.address, options.concurrency, spool))


def _train(
    controller: Controller, queue: TrialQueue, state: SweepState, stop: StopCondition, options: Options
) -> None:
    is_done = controller.train(queue, slots_to_keep=(options.confirm or 0) * (FINALISTS + 1) or 1)
    if is_done and options.confirm:
        is_done = _confirm(controller, state, options.confirm)
    if stop.is_interrupted:
        return
    if is_done:
        state.seed_runs = [run for run in state.seed_runs if run.status != "running"]
    else:
        logger.info(
            f"The time budget is spent after {duration(stop.seconds())}. "
            "To continue, run again with a larger --time-budget and the same --out"
        )
    state.status = "finished" if is_done else "out_of_time"


def _confirm(controller: Controller, state: SweepState, count: int) -> bool:
    """Retrain the finalists and the baseline on fresh seeds. Gives False if that was stopped early."""
    if not (finalists := [trial.id for trial in state.finalists()]):
        logger.info("There is nothing to confirm: no trial that differs from the baseline came through")
        return True
    seeds = confirming.fresh_seeds(state, count)
    runs = confirming.seed_runs_for(state, seeds)
    against = " against the baseline" if state.baseline else ""
    logger.info(f"Confirming {', '.join(finalists)}{against} on {count} fresh seeds")
    if not controller.train(TrialQueue(runs)):
        return False
    state.confirmation = confirming.conclude(runs, seeds, state.spec.objective, state.baseline)
    if not state.confirmation:
        logger.warning("nothing is confirmed, since every contender diverged or failed on a fresh seed")
    return True


def _conclude(state: SweepState, folder: Folder, trainable: Trainable) -> dict[str, Any]:
    winner, is_sweep = state.winner(), state.spec.is_sweep
    try:
        lines = write_report(state, folder) if is_sweep else []
    except OSError as error:
        # A full disk must not cost a finished sweep its answer.
        logger.warning(f"cannot write the report to {folder}: {error}. `raytrain report` tries again")
        lines = []
    summary = (
        (trainable.export(state, winner).summary if trainable.is_script else summary_of(state, winner))
        if winner
        else {}
    )
    if winner:
        if is_sweep:
            lines.append(f"{tally(state)}.")
        lines += verdict(state) + ([f"Command: {summary['command']}"] if summary.get("command") else [])
        lines.append(f"{'Files:' if trainable.is_script else 'Model:'}   {folder / BEST}")
        if is_sweep and folder.has(REPORT_FILE):
            lines.append(f"Report:  {folder / REPORT_FILE}")
        lines.append(f"Results: {folder}")
    if not is_sweep and (failure := state.trials[0].failure):
        kept = f". Its best weights until then are in {folder / BEST}" if winner else ""
        raise RunError(f"the run {state.trials[0].status}: {failure.message}{kept}")
    for line in lines:
        (results if winner else logger).info(line)
    if not winner:
        why = "" if any(trial.evaluations for trial in state.trials) else ", and none got as far as a score"
        raise RunError(f"no winner: {tally(state)}{why}. See {folder}")
    return {name: value for name, value in summary.items() if name != "internal"} | {"out": str(folder)}
