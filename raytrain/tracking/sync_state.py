"""`wandb.json`: each trial's run, and what W&B has acknowledged, so that no later command repeats it."""

import json
from dataclasses import asdict
from typing import Any

from raytrain.errors import require
from raytrain.reporting.status import trial_status
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial
from raytrain.storage.folder import Folder
from raytrain.tracking.destination import Destination

SYNC_FILE = "wandb.json"
FORMAT_VERSION = 1


class SyncState:
    """The runs that are finished in W&B, and the weights that were uploaded."""

    def __init__(self, folder: Folder, sweep_id: str, destination: Destination) -> None:
        self._folder = folder
        self._owner = {"sweep_id": sweep_id, **asdict(destination)}
        stored = _read(folder)
        if not stored.items() >= self._owner.items():
            stored = {}
        # Each trial's entry has its count of points and its status from when its run was last finished.
        self._runs: dict[str, dict[str, Any]] = stored.get("runs", {})
        self._uploaded_weights: str | None = stored.get("uploaded")
        # Each trial's entry numbers its present run, and marks the points that this may have been sent.
        self._attempts: dict[str, dict[str, Any]] = stored.get("attempts", {})

    def attempt_of(self, trial: Trial) -> int:
        return self._attempts[trial.id]["number"] if trial.id in self._attempts else 1

    def follow(self, trials: list[Trial]) -> None:
        """Call before sending. A trial whose curve does not extend that of its run gets a new run."""
        before = dict(self._attempts)
        for trial in trials:
            if self._has_begun_anew(trial):
                self.renew(trial)
            self._attempts[trial.id] = {"number": self.attempt_of(trial), "mark": _mark(trial)}
        if self._attempts != before:
            self._write()

    def renew(self, trial: Trial) -> None:
        self._attempts[trial.id] = {"number": self.attempt_of(trial) + 1, "mark": _mark(trial)}
        self._runs.pop(trial.id, None)
        self._write()

    def _has_begun_anew(self, trial: Trial) -> bool:
        if not (attempt := self._attempts.get(trial.id)):
            return self.points_of(trial) > _count(trial)
        return attempt["mark"] != _mark(trial, *attempt["mark"][:2])

    def add(self, state: SweepState, trial: Trial, uploaded: str | None) -> None:
        """Record that the trial's run is finished. `uploaded` names the weights of its artifact."""
        self._runs[trial.id] = _progress(state, trial)
        self._uploaded_weights = uploaded or self._uploaded_weights
        self._write()

    def _write(self) -> None:
        content = {"format_version": FORMAT_VERSION, **self._owner}
        content |= {"runs": self._runs, "uploaded": self._uploaded_weights, "attempts": self._attempts}
        self._folder.write(SYNC_FILE, json.dumps(content).encode())

    def points_of(self, trial: Trial) -> int:
        return self._runs[trial.id]["points"] if trial.id in self._runs else 0

    def pending_trials(self, state: SweepState) -> list[Trial]:
        started = [trial for trial in state.trials if trial.step or trial.status != "running"]
        return [t for t in started if self._runs.get(t.id) != _progress(state, t) or self._has_begun_anew(t)]

    def pending_winner(self, state: SweepState) -> Trial | None:
        winner = state.winner() if state.status in ("finished", "out_of_time") else None
        return winner if winner and winner.weights != self._uploaded_weights else None


def _read(folder: Folder) -> dict[str, Any]:
    """A missing or damaged file counts as empty, since each run can be sent again under its own id."""
    try:
        stored = json.loads(folder.read(SYNC_FILE))
        version = int(stored["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    path = folder / SYNC_FILE
    require(version <= FORMAT_VERSION, f"{path} has format {version}, which needs a newer raytrain")
    return stored


def _progress(state: SweepState, trial: Trial) -> dict[str, Any]:
    return {"points": _count(trial), "status": trial_status(state, trial)}


def _count(trial: Trial) -> int:
    return len(trial.curve) + len(trial.log_points)


def _mark(trial: Trial, evaluations: int | None = None, log_points: int | None = None) -> list[int]:
    """How many points of each kind a trial begins with, and their checksum."""
    scores = [(each.step, each.objective) for each in trial.curve[:evaluations]]
    losses = [(each.step, each.values.get("loss") or 0.0) for each in trial.log_points[:log_points]]
    # The hash of numbers is the same in every process.
    return [len(scores), len(losses), hash((*scores, *losses))]
