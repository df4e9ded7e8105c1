"""One command's work on an output folder, from taking its lock to the last line printed."""

import itertools
import math
import time
from contextlib import ExitStack, closing
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from raytrain.cluster.pool import LocalPool, Pool
from raytrain.driver.checking import Checks
from raytrain.driver.concluding import conclude
from raytrain.driver.controller import Controller
from raytrain.driver.jobs import Job
from raytrain.driver.options import Options
from raytrain.driver.pausing import PauseCheck
from raytrain.driver.phases import train_all
from raytrain.driver.resuming import open_state, refuse_foreign, store_code
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.driver.winner_test import Tester
from raytrain.driver.writer import StateWriter
from raytrain.errors import InputError, Interrupted, RunError, as_utf8, require
from raytrain.output import logger
from raytrain.reporting.live import LiveReport
from raytrain.reporting.outputs import Outputs
from raytrain.reporting.report_files import REPORT_FILE
from raytrain.signals import handling_signals
from raytrain.state.state_file import write_state
from raytrain.state.sweep_state import SweepSpec, SweepState
from raytrain.storage.folder import Folder
from raytrain.storage.locking import locked
from raytrain.storage.spool import Spool, open_spool
from raytrain.tracking.destination import check_tracking
from raytrain.tracking.tracker import Tracker
from raytrain.trainables.protocol import NodeFiles, Trainable, Worker
from raytrain.trials.launcher import HostSpec
from raytrain.trials.parents import cool_down


def check_job(job: Job, options: Options) -> Folder:
    """Refuse what cannot run, without writing anything. Gives the output folder."""
    workers = job.trainable.scaling.workers
    require(options.use_ray or workers == 1, f"--no-ray has one worker, but scaling.workers is {workers}")
    job.trainable.check_options(job.spec, bool(options.confirm), options.refine_ema)
    folder = Folder(options.out or _new_folder(job.spec))
    require(
        not job.origin or str(job.origin.folder) != str(folder),
        f"the winner of {folder} is trained further in a folder of its own: choose another --out",
    )
    refuse_foreign(folder)
    return folder


def pack_size_for(trainable: Trainable, options: Options) -> int | None:
    has_gpu = not options.use_ray and trainable.local_device() not in (None, "cpu")
    return options.pack_size(trainable.scaling, has_gpu)


def run_job(job: Job, options: Options, checks: Checks) -> dict[str, Any]:
    """Train until the job is done, and give the winner's summary, with the folder under "out".

    Raises `InputError`, `RunError` and `Interrupted`.
    """
    folder, trainable = check_job(job, options), job.trainable
    if options.use_ray:
        # Workers load their own data.
        checks.close()
        cool_down()
    check_tracking(job.trainable.wandb)
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(folder))
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error}") from error
        if job.spec.is_sweep:
            _note_command(job.spec, options, str(folder))
        state = open_state(folder, job, options)
        state.started_at = state.started_at or time.time()
        stop = StopCondition(state.wall_seconds, options.budget_seconds, trainable.workload().stop_seconds)
        stack.enter_context(handling_signals(stop.interrupt))
        tracker = stack.enter_context(closing(Tracker(job.trainable.wandb, folder, state)))
        spool = stack.enter_context(open_spool(folder))
        live = stack.enter_context(LiveReport(folder, state, job.trainable.rerun_files))
        writer = stack.enter_context(
            closing(
                StateWriter(
                    spool, Outputs(folder, trainable.export), live.logs, [tracker.update, live.update]
                )
            )
        )
        if job.origin:
            # A folder that holds files but no state would be taken for someone else's.
            write_state(folder, state)
            job.origin.copy_files(state, folder)
        writer.repair(state)
        queue = job.make_queue(state)
        writer.save_now(state)
        store_code(folder, job.preflight.code)
        logger.info(f"Writing to {folder}")
        if job.spec.is_sweep:
            logger.info(f"To follow the sweep, open {folder / REPORT_FILE}")
        with ExitStack() as cluster:
            pool = cache(lambda: _open_pool(trainable, options, spool, checks, cluster))
            checksum, has_checkpoints = job.preflight.data_checksum, trainable.has_checkpoints
            store = TrialStore(
                state, writer, live.logs, checksum, tracker.is_on, has_checkpoints, checks.shown
            )
            try:
                check = PauseCheck(store) if trainable.needs_pause_check and job.spec.is_sweep else None
                controller = Controller(store, stop, pool, pack_size_for(trainable, options), check)
                train_all(controller, queue, state, stop, options)
                if trainable.has_changed(job.spec):
                    state.accepted_changes.append("your code or its settings changed while trials ran")
                if has_checkpoints and not stop.is_interrupted:
                    tester = Tester(store, stop, pool)
                    tester.test_winner()
                    if options.refine_ema and not stop.must_stop():
                        tester.refine_winner()
            except (InputError, RunError) as error:
                state.error = as_utf8(str(error))
                _save_last(state, writer, live, stop)
                raise
            # Any other exception may leave the state half updated, so the last save stands, as after a kill.
            _save_last(state, writer, live, stop)
        if stop.is_interrupted:
            raise Interrupted(str(folder))
        live.close(with_report=False)
        return conclude(state, folder, job.trainable, live.logs)


def _note_command(spec: SweepSpec, options: Options, out: str) -> None:
    spec.confirm_command, spec.resume_command = options.confirm_command(out), options.resume_command(out)
    spec.typed_in = None if options.typed is None else str(Path.cwd())
    spec.extra_trainings = options.extra_trainings
    spec.budget_seconds = None if options.budget_seconds == math.inf else options.budget_seconds


def _save_last(state: SweepState, writer: StateWriter, live: LiveReport, stop: StopCondition) -> None:
    # This save deletes partial files, which a page that is being written has too.
    live.stop()
    if state.status == "running" or stop.is_interrupted:
        state.status = "interrupted"
    state.wall_seconds = stop.seconds()
    writer.save_now(state)


def _new_folder(spec: SweepSpec) -> Path:
    stem = f"runs/{spec.name}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path(f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _open_pool(
    trainable: Trainable, options: Options, spool: Spool, checks: Checks, stack: ExitStack
) -> Pool:
    if options.use_ray:
        # This loads Ray Train.
        from raytrain.cluster.startup import ray_pool

        pool = ray_pool(trainable, options.address, options.concurrency, options.timeout_seconds, spool)
        return stack.enter_context(pool)
    if device := trainable.local_device():
        # This loads torch, which a script does without.
        from raytrain.trainables.device import show_local_device

        show_local_device(device != "cpu", trainable.scaling.gpus_per_worker)
    worker = Worker(device=device or "cpu", threads=trainable.scaling.threads)
    spec = HostSpec(trainable.workload(), worker, NodeFiles(), spool, options.timeout_seconds or math.inf)
    return stack.enter_context(closing(LocalPool(spec, checks.parents(trainable), options.concurrency)))
