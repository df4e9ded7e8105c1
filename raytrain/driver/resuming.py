"""Opening an output folder: a new state, or the stored one if its scores stay comparable."""

import math
import re
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from raytrain.config.schema import DECAY
from raytrain.config.trees import differences, flatten
from raytrain.driver.confirming import forget_repeats
from raytrain.driver.plan import Plan, SweepPlan
from raytrain.driver.request import Request
from raytrain.errors import Failure, require
from raytrain.formatting import counted
from raytrain.model.user_code import UserCode, stored_code
from raytrain.output import logger
from raytrain.reporting.trial_folders import delete_trial
from raytrain.search.schedulers.rules import LISTED_RUNGS
from raytrain.search.space import Space
from raytrain.state.objective import Objective
from raytrain.state.spec import SweepSpec, proxy_name
from raytrain.state.state_file import has_state, read_state
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial
from raytrain.storage.folder import Folder
from raytrain.storage.hashes import is_same_digest
from raytrain.storage.layout import BEST, CODE, CODE_COPY, TRIALS
from raytrain.trainables.protocol import Values


def check_resume(state: SweepState | None, folder: Folder, plan: Plan, request: Request) -> SweepState | None:
    """The stored state, or None if there is none worth keeping. Refuses one that the plan conflicts with."""
    otherwise = "choose another --out"
    if plan.origin:
        otherwise += f", or give {folder} in place of {plan.origin.folder} to resume it as it was"
    return _fit(state, folder, plan, request, otherwise) if state else None


def _fit(
    state: SweepState, folder: Folder, plan: Plan, request: Request, otherwise: str
) -> SweepState | None:
    spec = plan.spec
    old, has_failed = state.spec, any(trial.status == "failed" for trial in state.trials)
    require(old.command == spec.command, f"{folder} belongs to `raytrain {old.command}`: use another --out")
    # A single run goes on after the bug that ended it is fixed.
    is_mended = has_failed and not spec.is_sweep
    if old.code_digest != spec.code_digest and _has_same_code(folder, plan.preflight.code):
        old.code_digest = spec.code_digest
    has_gained_seed = old.accept_added_seed(spec)
    conflicts, changes = plan.trainable.conflicts(old, spec), _changed_content(old, spec, is_mended)
    # A winner that is trained further has only the first objective.
    was = old.objective if spec.is_sweep else Objective(old.objective.metric, old.objective.mode)
    if was.score != spec.objective.score:
        conflicts.append(f"a trial's score was its {was.score}, now its {spec.objective.score}")
    elif was != spec.objective:
        conflicts.append(f"the objective was {was}, now {spec.objective}")
    if old.average_over != spec.average_over:
        conflicts.append(f"it averaged over {old.averaged or 'nothing'}, now {spec.averaged or 'nothing'}")
    if old.train_baseline != spec.train_baseline and (state.baseline or spec.train_baseline):
        conflicts.append(f"it began {'with' if state.baseline else 'without'} a trial of the baseline")
    for index, proxy in enumerate(old.proxies):
        if proxy not in spec.proxies and any(t.objective is not None for t in state.at_size(index)):
            conflicts.append(f"it has scores of {proxy_name(proxy)}, which is no longer listed")
    if old.scheduler != spec.scheduler:
        conflicts.append(f"the scheduler was {old.scheduler}, now {spec.scheduler}")
    elif old.rungs is not None and spec.rungs not in (None, old.rungs[:LISTED_RUNGS]) and not conflicts:
        # The rungs lie past the longest warm-up in the space, so an edited range can move them.
        conflicts.append(f"the scheduler's rungs were at steps {old.rungs}, now {spec.rungs}")
    runs = [each for trial in state.trials for each in (trial, *trial.runs)]
    has_results = any(run.objective is not None or run.checkpoints for run in runs)
    if not has_results and (conflicts or changes or has_failed):
        logger.info(f"{folder} holds no result yet, so the work starts afresh")
        return None
    require(
        not conflicts and (request.accept_changes or not changes),
        f"{folder} was made with other settings, so the scores would not be comparable: "
        f"{'; '.join(conflicts + changes)}. Undo that, "
        f"{f'or {otherwise}' if conflicts else f'{otherwise}, or pass --accept-changes'}",
    )
    state.accepted_changes += [f"after {counted(len(state.trials), 'trial')}, {change}" for change in changes]
    if has_gained_seed or changes:
        forget_repeats(state)
    return state


def _changed_content(old: SweepSpec, new: SweepSpec, may_edit_code: bool) -> list[str]:
    digests = differences(old.file_digests, new.file_digests)
    digests |= {
        key: pair for key, pair in differences(old.data_digests, new.data_digests).items() if all(pair)
    }
    changed = [key.splitlines()[0] for key, pair in digests.items() if not is_same_digest(*pair)]
    found = [f"the content of {key} has changed" for key in changed]
    if not is_same_digest(old.data_fingerprint, new.data_fingerprint):
        found.append(f"the data has changed (fingerprint {old.data_fingerprint}, now {new.data_fingerprint})")
    if old.start_digest != new.start_digest:
        found.append("train.init_from names other weights")
    if old.code_digest != new.code_digest and not may_edit_code:
        found.append("your code has changed")
    return found


def open_state(folder: Folder, plan: Plan, request: Request) -> SweepState:
    """Call with the folder locked. It is read anew, since another process may have used it until then."""
    spec, stored = plan.spec, read_state(folder) if has_state(folder) else None
    if spec.is_sweep:
        _note_command(spec, request, str(folder))
    if state := check_resume(stored, folder, plan, request):
        ended = counted(sum(trial.status != "running" for trial in state.trials), "trial")
        logger.info(f"Resuming {folder}: {ended} ended already" if spec.is_sweep else f"Resuming {folder}")
    elif (origin := plan.origin) and (
        state := _fit(origin.as_single_run(spec), origin.folder, plan, request, origin.advice)
    ):
        logger.info(f"Training {origin.winner.id} of {origin.folder} further, from step {origin.winner.step}")
    else:
        if stored:
            for trial in stored.trials + stored.seed_runs:
                delete_trial(folder, stored.spec, trial.id)
        return SweepState(uuid.uuid4().hex[:8], spec, started_at=time.time())
    _delete_forgotten_runs(folder, state)
    for edit in _edits(state.spec, spec):
        logger.info(f"Applied: {edit}")
        state.edits.append(f"{date.today()}, after {counted(len(state.trials), 'trial')}: {edit}")
    moved = _renumber_proxies(state, spec.proxies)
    state.spec, state.status, state.error, state.in_training = spec, "running", None, []
    state.started_at = state.started_at or time.time()
    for trial in [] if spec.is_sweep else state.trials:
        is_longer = trial.status == "completed" and trial.step < plan.preflight.total_steps
        if trial.status == "failed" or is_longer:
            trial.status, trial.failure = "running", None
    if isinstance(plan, SweepPlan):
        # A trial that began anew would be stopped at once.
        retries = request.retry_failed and not state.trial_at_target()
        failed = [trial for trial in state.trials + state.seed_runs if retries and trial.status == "failed"]
        _run_again(state, plan.space, moved + failed)
    return state


def _renumber_proxies(state: SweepState, proxies: list[Values]) -> list[Trial]:
    """Gives the trials of each proxy that has gone without a score. They move to the one in its place."""
    moved, old = [], state.spec.proxies
    for trial in state.trials:
        if (proxy := trial.proxy) is None:
            continue
        if old[proxy] in proxies:
            index: int | None = proxies.index(old[proxy])
        else:
            index = min(proxy, len(proxies) - 1) if proxies else None
            moved.append(trial)
            # It has not begun at this size, so its settings are worked out anew.
            trial.total_steps = 0
        for each in (trial, *trial.runs):
            each.segments = [replace(each.segments[0], proxy=index)]
    return moved


def _delete_forgotten_runs(folder: Folder, state: SweepState) -> None:
    """A run on a fresh seed that is made again must not continue from the files of the forgotten one."""
    known = {f"{TRIALS}/{run.id}" for run in state.seed_runs}
    for name in folder.names(TRIALS):
        if re.fullmatch(rf"{TRIALS}/t\d+-seed-?\d+", name) and name not in known:
            delete_trial(folder, state.spec, name.removeprefix(f"{TRIALS}/"))


def _note_command(spec: SweepSpec, request: Request, out: str) -> None:
    spec.confirm_command, spec.resume_command = request.confirm_command(out), request.resume_command(out)
    spec.typed_in = None if request.command_line is None else str(Path.cwd())
    spec.extra_trainings = request.extra_trainings
    spec.budget_seconds = None if request.budget_seconds == math.inf else request.budget_seconds


def _run_again(state: SweepState, space: Space, failed: list[Trial]) -> None:
    """Each of these trials begins anew under its id. The scheduler forgets it, and meets it as the newest."""
    parents = {segment.parent_trial for trial in state.trials for segment in trial.segments}
    if kept := [trial.id for trial in failed if trial.id in parents]:
        logger.warning(f"{', '.join(kept)} cannot run again, since other trials are clones of them")
    again = {trial.id for trial in failed} - parents
    for trial in state.trials:
        # A trial that never began may have failed as its settings were worked out, and then has none.
        if trial.id in again and not (trial.total_steps or trial.is_baseline):
            try:
                trial.segments = [space.segment(trial.segments[0].params, trial.draw or 0, trial.proxy)]
            except Exception as error:
                logger.warning(f"{trial.id} cannot run again: {Failure.of(error).message}")
                again.remove(trial.id)
    if not again:
        return
    for trials in (state.trials, state.seed_runs):
        trials[:] = [
            Trial(t.id, t.segments[:1], t.is_baseline, t.source_trial) if t.id in again else t for t in trials
        ]
    state.events = [(event, trial_id) for event, trial_id in state.events if trial_id not in again]
    state.events += [("add", trial.id) for trial in state.trials if trial.id in again]
    state.confirmation, state.audited = None, [name for name in state.audited if name not in again]
    logger.info(f"Running {counted(len(again), 'failed trial')} again")
    state.edits.append(f"{date.today()}: {', '.join(sorted(again))} had failed, and ran again")


def store_code(folder: Folder, code: UserCode) -> None:
    # Without the copy, only a resume under another Python is harder.
    with suppress(OSError):
        if code.files and stored_code(folder, CODE_COPY).files != code.files:
            folder.delete(CODE_COPY)
            folder.write_folder(CODE_COPY, code.files)


def _has_same_code(folder: Folder, code: UserCode) -> bool:
    """A digest can differ between versions of Python, so this takes both here, from a copy of the source."""
    # The first release kept a copy only in `best/`, which appears with the first score.
    copies = (stored_code(folder, name) for name in (CODE_COPY, f"{BEST}/{CODE}"))
    with suppress(SyntaxError):
        return next((copy.digest() for copy in copies if copy.files), None) == code.digest()
    return False


def _edits(old: SweepSpec, new: SweepSpec) -> list[str]:
    def described(spec: SweepSpec) -> dict[str, object]:
        axes = spec.space | ({DECAY: spec.decays} if spec.decays else {})
        ranges = {
            f"the range of {key}": f"{axis.text} if {axis.only_if}" if axis.only_if else axis.text
            for key, axis in axes.items()
        }
        facts = {"trials": spec.trials, "the search": spec.search, "the code": spec.code_digest}
        facts["the target"] = spec.target
        facts["the list of proxies"] = " and ".join(map(proxy_name, spec.proxies)) or None
        facts["the warm start"] = spec.warm_start and spec.warm_start.folder
        return flatten(spec.config) | ranges | facts

    changed = differences(described(old), described(new))
    # Keys that the stored config lacks have come with a later release, unless the user sets them.
    newer = flatten(new.config).keys() - flatten(old.config).keys() - new.overrides.keys()
    return [
        f"{name} was {'unset' if was is None else was}, now {'unset' if now is None else now}"
        for name, (was, now) in changed.items()
        if name not in newer
    ]
