"""One command's work on an output folder, from taking its lock to the last line printed."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from raytrain.cluster.pool import LocalPool, Pool
from raytrain.driver import confirming
from raytrain.driver.checks import Checks, PauseCheck
from raytrain.driver.controller import Controller
from raytrain.driver.final_test import Tester
from raytrain.driver.plan import Plan
from raytrain.driver.recorder import Recorder
from raytrain.driver.request import Request
from raytrain.driver.resuming import open_state, store_code
from raytrain.driver.steering import Steering
from raytrain.driver.writer import StateWriter
from raytrain.errors import InputError, Interrupted, RunError, as_utf8, require
from raytrain.formatting import counted, duration, setting
from raytrain.output import logger
from raytrain.reporting.conclusion import conclude
from raytrain.reporting.live import LiveReport
from raytrain.reporting.outputs import Outputs
from raytrain.reporting.report_files import REPORT_FILE
from raytrain.search.auditing import to_audit
from raytrain.search.search_queue import SearchQueue
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.spec import SweepSpec
from raytrain.state.state_file import write_state
from raytrain.state.sweep_state import SweepState
from raytrain.stopping import StopCondition, handling_signals
from raytrain.storage.folder import Folder
from raytrain.storage.locking import locked
from raytrain.storage.requests import Inbox
from raytrain.storage.spool import Spool, open_spool
from raytrain.tracking.destination import check_tracking
from raytrain.tracking.tracker import Tracker
from raytrain.trainables.protocol import NodeFiles, Trainable, Worker
from raytrain.trials.launcher import HostSpec
from raytrain.trials.parents import cool_down


def output_folder(plan: Plan, request: Request) -> Folder:
    """Also refuses a request that cannot run, without writing anything."""
    workers = plan.trainable.scaling.workers
    require(not request.no_ray or workers == 1, f"--no-ray has one worker, but scaling.workers is {workers}")
    plan.trainable.check_options(plan.spec, bool(request.confirm), request.refine_ema)
    require(
        not request.refine_ema or not (plan.spec.objective.score == "mean" or plan.spec.average_over),
        "--refine-ema compares single weights, so it cannot refine a score that is a mean",
    )
    folder = Folder(request.out or _new_folder(plan.spec))
    require(
        not plan.origin or str(plan.origin.folder) != str(folder),
        f"the winner of {folder} is trained further in a folder of its own: choose another --out",
    )
    return folder


def run_plan(plan: Plan, request: Request, checks: Checks) -> dict[str, Any]:
    """Train until the plan is done, and give the winner's summary, with the folder under "out".

    Raises `InputError`, `RunError` and `Interrupted`.
    """
    folder, trainable = output_folder(plan, request), plan.trainable
    check_tracking(trainable.wandb)
    if not request.no_ray:
        # Ray's workers load their own data, so the parents of the checks would only hold memory.
        checks.close()
        cool_down()
    with ExitStack() as stack:
        stack.enter_context(locked(folder))
        state = open_state(folder, plan, request)
        stack.enter_context(trainable.staged(folder))
        stop = StopCondition(state.wall_seconds, request.budget_seconds, trainable.workload().stop_seconds)
        stack.enter_context(handling_signals(stop.interrupt))
        inbox = stack.enter_context(closing(Inbox(folder, stop.interrupt_once)))
        tracker = stack.enter_context(closing(Tracker(trainable.wandb, folder, state)))
        spool = stack.enter_context(open_spool(folder))
        live = stack.enter_context(LiveReport(folder, state, trainable.rerun_files))
        writer = StateWriter(
            spool, Outputs(folder, trainable.export), live.logs, [tracker.update, live.update]
        )
        stack.enter_context(closing(writer))
        queue = _begin(plan, state, writer)
        recorder = Recorder(state, writer, plan, tracker.is_on, checks.shown)
        with ExitStack() as cluster, _saving_last(state, writer, live, stop):
            pool = cache(lambda: _open_pool(trainable, request, spool, checks, cluster))
            check = PauseCheck(recorder) if trainable.needs_pause_check and plan.spec.is_sweep else None
            steering = Steering(inbox, state, writer, queue)
            controller = Controller(recorder, stop, pool, request.pack_size(trainable), check, steering)
            train_all(controller, queue, state, stop, request)
            _test(plan, request, recorder, stop, pool)
        if stop.is_interrupted:
            raise Interrupted(str(folder))
        live.close(with_report=False)
        return conclude(state, folder, trainable, live.logs)


def _begin(plan: Plan, state: SweepState, writer: StateWriter) -> TrialQueue:
    folder = writer.folder
    if plan.origin:
        # A folder that holds files but no state would be taken for someone else's.
        write_state(folder, state)
        plan.origin.copy_files(state, folder)
    writer.repair(state)
    queue = plan.make_queue(state)
    writer.save_now(state)
    store_code(folder, plan.preflight.code)
    logger.info(f"Writing to {folder}")
    if plan.spec.is_sweep:
        logger.info(f"To follow the sweep, open {folder / REPORT_FILE}")
    return queue


def train_all(
    controller: Controller, queue: TrialQueue, state: SweepState, stop: StopCondition, request: Request
) -> None:
    """The search, its audit and its confirmation."""
    is_done = controller.train(queue, slots_to_keep=request.extra_trainings or 1)
    if is_done and (reached := state.trial_at_target()):
        logger.info(
            f"{reached.id} has reached the target of {setting(state.spec.target)}, "
            f"so the search has ended after {counted(len(state.trials), 'trial')}"
        )
    if is_done and request.audit and isinstance(queue, SearchQueue):
        is_done = _audit(controller, queue, state, request.audit)
    if is_done and request.confirm:
        is_done = _confirm(controller, state, request.confirm)
    if not (is_done or stop.must_stop()):
        # A trial was added during the confirmation.
        return train_all(controller, queue, state, stop, request)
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


def _audit(controller: Controller, queue: SearchQueue, state: SweepState, count: int) -> bool:
    if trials := to_audit(state, count):
        logger.info(f"Auditing early stopping: {', '.join(trial.id for trial in trials)} will run to the end")
    elif not state.audited:
        logger.info("There is nothing to audit: no trial was stopped")
    for trial in trials:
        queue.reopen(trial)
    return controller.train(queue)


def _confirm(controller: Controller, state: SweepState, count: int) -> bool:
    """Retrain the finalists and the baseline on fresh seeds. Gives False if that was stopped early."""
    if not (finalists := [trial.id for trial in confirming.challengers(state)]):
        which = (
            "that differs from the baseline "
            if state.baseline
            else "at full size " * bool(state.spec.proxies)
        )
        logger.info(f"There is nothing to confirm: no trial {which}came through")
        return True
    seeds = confirming.fresh_seeds(state, count)
    runs = confirming.seed_runs_for(state, seeds)
    against = " against the baseline" if state.baseline else ""
    logger.info(f"Confirming {', '.join(finalists)}{against} on {count} fresh seeds")
    if not controller.train(queue := confirming.ConfirmingQueue(state, runs)):
        return False
    state.confirmation = confirming.conclude(state, runs, seeds, queue.is_futile())
    return True


def _test(
    plan: Plan, request: Request, recorder: Recorder, stop: StopCondition, pool: Callable[[], Pool]
) -> None:
    if plan.trainable.has_changed(plan.spec):
        recorder.state.accepted_changes.append("your code or its settings changed while trials ran")
    if plan.trainable.has_checkpoints and not stop.is_interrupted:
        tester = Tester(recorder, stop, pool)
        tester.test_winner()
        if request.refine_ema and not stop.must_stop():
            tester.refine_winner()


@contextmanager
def _saving_last(
    state: SweepState, writer: StateWriter, live: LiveReport, stop: StopCondition
) -> Iterator[None]:
    """An unexpected exception may leave the state half updated, so the save before it then stands."""

    def save() -> None:
        # This save deletes partial files, and a page that is being written is one.
        live.stop()
        if state.status == "running" or stop.is_interrupted:
            state.status = "interrupted"
        state.wall_seconds = stop.seconds()
        writer.save_now(state)

    try:
        yield
    except (InputError, RunError) as error:
        state.error = as_utf8(str(error))
        save()
        raise
    save()


def _new_folder(spec: SweepSpec) -> Path:
    stem = f"runs/{spec.name}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path(f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _open_pool(
    trainable: Trainable, request: Request, spool: Spool, checks: Checks, stack: ExitStack
) -> Pool:
    if not request.no_ray:
        # This import loads Ray Train, which `--no-ray` does without.
        from raytrain.cluster.startup import ray_pool

        pool = ray_pool(trainable, request.address, request.concurrency, request.timeout_seconds, spool)
        return stack.enter_context(pool)
    if device := trainable.local_device():
        # This import loads torch, which a script does without.
        from raytrain.trainables.device import show_local_device

        show_local_device(device != "cpu", trainable.scaling.gpus_per_worker)
    worker = Worker(device=device or "cpu", threads=trainable.scaling.threads)
    spec = HostSpec(trainable.workload(), worker, NodeFiles(), spool, request.timeout_seconds)
    return stack.enter_context(closing(LocalPool(spec, checks.parents(trainable), request.concurrency)))
