"""Any weights of a stored run: the last, those of a kept step, or an average that is rebuilt."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.config.typed import plain
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.errors import InputError, require
from raytrain.formatting import number
from raytrain.model.build import build_family, dump_tensors, load_weights
from raytrain.model.config import config_at, config_from
from raytrain.model.devices import available_device
from raytrain.model.folder import Model, open_model
from raytrain.model.input_spec import infer_input_spec
from raytrain.model.members import set_step
from raytrain.model.scoring import score
from raytrain.model.splits import DatasetCache
from raytrain.output import logger, results
from raytrain.state.findings import ROUGH_RESIDUAL
from raytrain.state.state_file import read_state
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import SnapshotRef, finite_or_none, set_decay
from raytrain.storage.files import File, read_checked
from raytrain.storage.folder import Folder
from raytrain.storage.layout import BEST, SUMMARY_FILE, epoch_notes
from raytrain.training import snapshots
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.distributed import DistributedContext
from raytrain.training.posthoc import weight_set_named
from raytrain.training.state import TrainingState

_LISTED_STEPS = 12


def model_of_run(
    folder: Folder, overrides: Mapping[str, Any], weights: str, step: int | None, epoch: int | None
) -> Model:
    """The run's model, or that of a sweep's winner, scored on the validation split."""
    name, state = weight_set_named(weights), read_state(folder)
    require(not state.spec.script, f"{folder} swept a script, whose files are in {folder / BEST}")
    if not (trial := state.winner()):
        raise InputError(f"{folder} has no winner whose weights could be converted")
    # Opening the best model finds the family's code as it was, also if the original has changed or gone.
    family_name = open_model(str(folder / BEST), overrides).config.family
    values = {"family": family_name, "train.init_from": None, **overrides}
    first = config_from(state.config_of(trial.segments[-1]), values)
    data = DatasetCache().load(first)
    # The data that is scored may be other than the run's.
    epoch_steps = trial.epoch_steps or BatchSchedule(first, data["train"]).epoch_steps or 0
    require(epoch is None or epoch_steps, "--epoch needs a split 'train' with a length: use --step")
    step = step if epoch is None else epoch * epoch_steps

    kept, loaded = {each.step: each for each in trial.snapshots}, {}
    if trial.checkpoints and step not in kept:
        checkpoint = Checkpoint.from_file(_loaded(folder, state, trial.checkpoints[-1]))
        last = TrainingState(config_at(first, trial.step - 1), data["train"], DistributedContext())
        last.load(checkpoint)
        counters, loaded = last.counters, {"": snapshots.snapshot_of(last)}
        kept.setdefault(counters.step, SnapshotRef(counters.step, counters.updates, last.resets, ""))
    require(kept, f"{folder} has kept no weights of {trial.id} but its best, which are in {folder / BEST}")
    step, steps = max(kept) if step is None else step, sorted(kept)
    shown = steps if len(steps) <= _LISTED_STEPS else [*steps[:3], "...", *steps[-3:]]
    require(
        step in kept,
        f"{folder} has no weights of step {step}, only of {', '.join(map(str, shown))}. "
        "train.keep_every_steps and train.keep_every_epochs keep more",
    )
    config, read = config_at(first, step - 1), partial(_snapshot, folder, state, loaded)
    history = snapshots.History(
        config, config.ema.in_steps(epoch_steps), [kept[s] for s in steps if s <= step], read
    )
    average = history.average(name)

    family = build_family(config, data["train"])
    load_weights(family, [dump_tensors(average.tensors)], str(folder))
    set_step(family, step)
    input_spec = infer_input_spec(config, family, data["train"])
    val = finite_or_none(score(family.to(available_device(config.scaling)), data["val"]))
    objective, is_rebuilt = state.spec.objective, name not in history.tracked
    how = f", rebuilt with a residual of {average.residual:.1%}" if is_rebuilt else ""
    results.info(f"{name} at step {step}{how}: {objective.metric} {number(val.get(objective.metric))}")
    if average.residual > ROUGH_RESIDUAL:
        logger.warning(f"these weights only resemble {name}: keep more steps, or track a decay near it")
    summary = json.loads(folder.read(f"{BEST}/{SUMMARY_FILE}")) | {
        "objective": val.get(objective.metric),
        "step": step,
        "ema_decay": set_decay(name),
        "post_hoc": {"weights": name, "residual": average.residual} if is_rebuilt else None,
        "val": val,
        **dict.fromkeys(["test", "confirmation", "pareto_front"]),
    }
    summary["internal"] = {"stand_in": input_spec, "notes": epoch_notes(step, epoch_steps)}
    return Model(config_from(plain(first), {DECAY: set_decay(name)}), family.cpu(), summary)


def _snapshot(
    folder: Folder, state: SweepState, loaded: dict[str, snapshots.Snapshot], kept: SnapshotRef
) -> snapshots.Snapshot:
    return loaded.get(kept.file) or snapshots.from_file(_loaded(folder, state, kept.file))


def _loaded(folder: Folder, state: SweepState, name: str) -> File:
    file = state.file(name)
    for part in file.with_needs():
        part.content = read_checked(folder, part.name)
        require(part.content is not None, f"{folder / part.name} is missing or damaged")
    return file
