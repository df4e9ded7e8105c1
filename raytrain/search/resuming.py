"""Opening an output folder: a new record, or the stored one if its scores stay comparable."""

import uuid
from datetime import date

from raytrain.config.schema import DECAY
from raytrain.config.trees import differences, flatten, within
from raytrain.errors import InputError, require
from raytrain.results.progress import say
from raytrain.results.record import RECORD_FILE, Record, Setup, read_record
from raytrain.results.storage import Folder
from raytrain.results.wording import counted

# These change where and how fast a trial runs, not what it learns. Code and data are compared by content.
_FREE = ["wandb", "data.cache", "data.loader_workers", "data.prefetch_batches", "ema.on_cpu"]
_FREE += ["train.checkpoint_every_steps", "train.figures_every_steps", "train.compile", "train.init_from"]
_FREE += [
    f"scaling.{key}" for key in ("cpus_per_worker", "gpus_per_worker", "accelerator_type", "wait_seconds")
]
_LENGTHS = ("train.steps", "train.epochs")


def refuse_foreign(folder: Folder) -> None:
    try:
        require(not folder.is_file(), f"--out must be a folder, but {folder} is a file")
        names = [name for name in folder.names() if not name.startswith(".")]
    except OSError as error:
        raise InputError(f"cannot use {folder}: {error}") from error
    if RECORD_FILE in names:
        read_record(folder)
    else:
        require(not names, f"{folder} holds files that are not a sweep's, such as {min(names, default='')}")


def open_record(folder: Folder, setup: Setup, total_steps: int) -> Record:
    if not folder.has(RECORD_FILE):
        return Record(uuid.uuid4().hex[:8], setup)
    record = read_record(folder)
    old = record.setup
    require(
        old.command == setup.command, f"{folder} belongs to `raytrain {old.command}`: choose another --out"
    )
    has_failed = any(trial.status == "failed" for trial in record.trials)
    is_single = setup.command == "train"
    conflicts = _conflicts(old, setup, is_mended=is_single and has_failed)
    if not any(t.objective is not None or t.checkpoints for t in record.trials) and (conflicts or has_failed):
        say(f"{folder} holds no result yet, so the work starts afresh")
        return Record(uuid.uuid4().hex[:8], setup)
    if conflicts:
        raise InputError(
            f"{folder} was made with other settings, so the scores would not be comparable: "
            f"{'; '.join(conflicts)}. Undo that, or choose another --out"
        )
    edits = _edits(old, setup)
    ended = sum(trial.status != "running" for trial in record.trials)
    say(f"Resuming {folder}" + f": {counted(ended, 'trial')} ended already" * (not is_single))
    for edit in edits:
        say(f"Applied: {edit}")
        record.edits.append(f"{date.today()}, after {counted(len(record.trials), 'trial')}: {edit}")
    record.setup, record.state = setup, "running"
    for trial in record.trials if is_single else []:
        is_longer = trial.status == "completed" and trial.step < total_steps
        if trial.status == "failed" or is_longer:
            trial.status, trial.failure = "running", None
    return record


def _conflicts(old: Setup, new: Setup, is_mended: bool) -> list[str]:
    """With `is_mended`, the code may differ: a single run goes on after the bug that ended it is fixed."""
    scaling = new.config["scaling"]
    free = _FREE + ["scaling.workers"] * (not scaling["scale_batch"] and not scaling["scale_lr"])
    conflicts = []
    for key, (was, now) in differences(flatten(old.config), flatten(new.config)).items():
        is_longer = new.command == "train" and key in _LENGTHS and was and now and now > was
        is_moved = key == "family" and was.rpartition("/")[2] == now.rpartition("/")[2]
        is_moved |= within(key, "data") and key.endswith("path")
        is_moved |= any(within(named, key) for named in old.file_digests.keys() & new.file_digests.keys())
        if not (within(key, *free) or is_longer or is_moved):
            conflicts.append(f"{key} was {was}, now {now}")
    if old.objective != new.objective:
        conflicts.append(f"the objective was {_goal(old)}, now {_goal(new)}")
    if old.data_fingerprint != new.data_fingerprint:
        conflicts.append(
            f"the data has changed (fingerprint {old.data_fingerprint}, now {new.data_fingerprint})"
        )
    for key in differences(old.file_digests, new.file_digests):
        conflicts.append(f"the content of {key} has changed")
    if old.start_digest != new.start_digest:
        conflicts.append("train.init_from names other weights")
    if old.code_digest != new.code_digest and not is_mended:
        conflicts.append(f"the code of {new.config['family']} has changed")
    if old.scheduler != new.scheduler:
        conflicts.append(f"the scheduler was {old.scheduler}, now {new.scheduler}")
    elif old.rungs != new.rungs and not conflicts:
        # They lie past the longest warm-up in the space, so an edited range can move them.
        conflicts.append(f"the scheduler's rungs were at steps {old.rungs}, now {new.rungs}")
    return conflicts


def _goal(setup: Setup) -> str:
    return f"{setup.objective.metric} ({setup.objective.mode})"


def _edits(old: Setup, new: Setup) -> list[str]:
    def described(setup: Setup) -> dict[str, object]:
        axes = setup.space | ({DECAY: setup.decays} if setup.decays else {})
        ranges = {
            f"the range of {key}": axis.text + f" if {axis.only_if}" * bool(axis.only_if)
            for key, axis in axes.items()
        }
        facts = {"trials": setup.trials, "the search": setup.search, "the code": setup.code_digest}
        return flatten(setup.config) | ranges | facts

    changed = differences(described(old), described(new))
    return [
        f"{name} was {'unset' if was is None else was}, now {'unset' if now is None else now}"
        for name, (was, now) in changed.items()
    ]
