"""`summary.json`: which trial a model folder holds, and how it scored."""

from dataclasses import asdict
from typing import Any

from raytrain.config.schema import CHANGES
from raytrain.config.trees import within
from raytrain.state.objective import Objective
from raytrain.state.sweep_state import SweepState
from raytrain.state.tables import shown_status, swept_values
from raytrain.state.trial import Trial, set_decay
from raytrain.state.versions import versions

FORMAT_VERSION = 1
# A sweep's model folder, and what it holds.
BEST = "best"
# With several objectives, this has a model folder for each trial of the front.
PARETO = "pareto"
# The model folder of a post-hoc average that has beaten the winner.
REFINED = "refined"
SUMMARY_FILE, CONFIG_FILE, WEIGHTS_FILE, CODE = "summary.json", "config.yaml", "weights.safetensors", "code"
# A folder for each trial.
TRIALS = "trials"
# What a script has written, what it has printed, and what runs it again.
FILES, LOG_FILE, COMMAND_FILE = "files", "log.txt", "command.sh"


def summary_of(state: SweepState, trial: Trial) -> dict[str, Any]:
    spec, best, baseline = state.spec, trial.best, state.baseline
    assert best
    has_own_data = any(within(key, *spec.data_keys) for key in trial.best_segment.values)
    # Beside a full training's score, that of a shorter one would overstate the gain.
    is_ahead = trial.status == "completed" and baseline and baseline.status == "running"
    tested, written, written_test = (
        state.test_result_of(trial),
        state.as_written(),
        state.written_test_result(),
    )
    confirmation = None
    if (found := state.confirmation) and not _post_hoc(state, trial):
        contenders = [asdict(contender) for contender in found.contenders]
        confirmation = {"verdict": found.verdict, "seeds": found.seeds, "contenders": contenders}
    return {
        "format_version": FORMAT_VERSION,
        "objective": best.objective,
        "metric": spec.objective.metric,
        "mode": spec.objective.mode,
        "baseline_objective": written.objective if written and not is_ahead else None,
        "baseline_test": written_test.test if written_test else None,
        "trial_id": trial.id,
        "status": shown_status(state, trial),
        "step": best.step,
        "ema_decay": set_decay(best.weights),
        "post_hoc": _post_hoc(state, trial),
        "params": swept_values(state, trial),
        "val": best.scores[best.weights],
        "test": tested.test if tested else None,
        "confirmation": confirmation,
        "pareto_front": [_point(state, each) for each in state.pareto_front()] or None,
        "parameter_count": trial.parameter_count,
        "versions": versions(),
        "data_fingerprint": None if has_own_data else spec.data_fingerprint,
        # What only loading needs. It is no part of the public format.
        "internal": {
            "stand_in": _input_spec(state, trial),
            "notes": epoch_notes(best.step, trial.epoch_steps),
        },
    }


def epoch_notes(step: int, epoch_steps: int) -> dict[str, int]:
    """Published layouts name a checkpoint by its epoch."""
    return {"epoch": -(-step // epoch_steps)} if epoch_steps else {}


def unscored_summary(objective: Objective, parameter_count: int) -> dict[str, Any]:
    """For weights that no trial has trained."""
    unknown = [
        "objective",
        "baseline_objective",
        "baseline_test",
        "trial_id",
        "status",
        "ema_decay",
        "post_hoc",
    ]
    unknown += ["val", "test", "confirmation", "pareto_front", "data_fingerprint"]
    known = {"metric": objective.metric, "mode": objective.mode, "step": 0, "params": {}}
    known |= {"parameter_count": parameter_count, "versions": versions()}
    return {"format_version": FORMAT_VERSION} | known | dict.fromkeys(unknown)


def _post_hoc(state: SweepState, trial: Trial) -> dict[str, Any] | None:
    refinement = state.refinement
    if not (refinement and refinement.result and refinement.result.weights == trial.weights):
        return None
    best = refinement.best(state.spec.objective)
    return {"weights": best.weights, "residual": best.residual}


def _point(state: SweepState, trial: Trial) -> dict[str, Any]:
    return {
        "trial_id": trial.id,
        "params": swept_values(state, trial),
        "val": trial.best and trial.best.metrics,
    }


def _input_spec(state: SweepState, trial: Trial) -> Any:
    """The form of an item, if it is proved that this very model can be built from that alone."""
    if tested := state.test_result_of(trial):
        return tested.input_spec
    keys = ("model", CHANGES, *state.spec.data_keys)
    return None if any(within(key, *keys) for key in trial.best_segment.values) else state.spec.input_spec
