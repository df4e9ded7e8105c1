"""What a sweep trains, in order: its search, its audit and its confirmation."""

from raytrain.driver import confirming
from raytrain.driver.auditing import to_audit
from raytrain.driver.controller import Controller
from raytrain.driver.options import Options
from raytrain.driver.stopping import StopCondition
from raytrain.formatting import duration
from raytrain.output import logger
from raytrain.search.search_queue import SearchQueue
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.sweep_state import SweepState


def train_all(
    controller: Controller, queue: TrialQueue, state: SweepState, stop: StopCondition, options: Options
) -> None:
    is_done = controller.train(queue, slots_to_keep=options.extra_trainings or 1)
    if is_done and options.audit and isinstance(queue, SearchQueue):
        is_done = _audit(controller, queue, state, options.audit)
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
        logger.info("There is nothing to confirm: no trial that differs from the baseline came through")
        return True
    seeds = confirming.fresh_seeds(state, count)
    runs = confirming.seed_runs_for(state, seeds)
    against = " against the baseline" if state.baseline else ""
    logger.info(f"Confirming {', '.join(finalists)}{against} on {count} fresh seeds")
    if not controller.train(TrialQueue(runs)):
        return False
    state.confirmation = confirming.conclude(state, runs, seeds)
    return True
