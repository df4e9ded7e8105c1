"""Brings a sweep's W&B runs up to date with its state. Every call may block or fail, and can be repeated."""

import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raytrain.reporting.status import trial_status
from raytrain.reporting.summary import summary_of
from raytrain.reporting.tables import result_of
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Evaluation, LogPoint, Numbers, Trial
from raytrain.storage.files import read_checked
from raytrain.storage.folder import Folder
from raytrain.storage.layout import BEST
from raytrain.tracking.destination import Destination
from raytrain.tracking.process import ClientProcess, TrackingError
from raytrain.tracking.sync_state import SyncState

# W&B shows exit code 1 as failed, and 255 as killed.
_EXIT_CODES = {"completed": 0, "stopped": 0, "diverged": 1, "failed": 1, "running": 255, "paused": 255}
# W&B's server says this of an id that can never be used again.
_DELETED = "previously created and deleted"
_UNMARKED = ("step", "trial_id", "status", "is_baseline", "proxy", "error")


@dataclass
class _OpenRun:
    """What a run that is not finished has been sent so far."""

    id: str
    points: int
    segments: int
    status: str = ""
    figures: tuple[str, ...] = ()


class Runs:
    """The runs that one client process has open. After an error, a new instance takes over."""

    def __init__(
        self, destination: Destination, tags: list[str], folder: Folder, synced: SyncState, scratch: Path
    ) -> None:
        self._destination, self._tags, self._folder = destination, tags, folder
        self._synced, self._scratch = synced, scratch
        # An online run's local files are temporary, since whatever W&B lacks is sent again from the state.
        self._home = offline_home(folder) if destination.mode == "offline" else scratch
        # An offline artifact waits in the data folder until it is synced.
        self.client = ClientProcess(WANDB_DATA_DIR=str(self._home / "wandb"))
        self._open: dict[str, _OpenRun] = {}

    def send(self, state: SweepState, is_last: bool, failed_ids: set[str]) -> None:
        """A trial whose run fails joins `failed_ids` and is sent last, so that it holds up no other."""
        self._synced.follow(state.trials)
        for trial in state.trials:
            if trial.id in self._open and self._open[trial.id].id != self._run_id(state, trial):
                self._give_up(trial)
        winner = self._synced.pending_winner(state) if is_last else None
        # Every open run is due, since it must be finished at the end even if nothing has changed.
        due = {trial.id for trial in self._synced.pending_trials(state)} | self._open.keys()
        current = [winner if winner and trial.id == winner.id else trial for trial in state.trials]
        trials = [trial for trial in current if trial.id in due or trial is winner]
        for trial in sorted(trials, key=lambda trial: (trial.id in failed_ids, trial is winner)):
            failed_ids.add(trial.id)
            self._update(state, trial, is_last)
            if trial is winner:
                self._upload(state, trial)
                self._finish(state, trial, trial.weights)
            # A trial that keeps its weights may still win, so its run stays open for the artifact.
            elif is_last or (trial.status != "running" and not trial.weights):
                self._finish(state, trial)
            failed_ids.remove(trial.id)

    def _update(self, state: SweepState, trial: Trial, is_last: bool) -> None:
        run = self._open.get(trial.id) or self._start(state, trial)
        status = trial_status(state, trial)
        if run.segments != len(trial.segments):
            self.client.call("configure", run_id=run.id, config=state.config_of(trial.segments[-1]))
            run.segments = len(trial.segments)
        points = [_marked(trial, _point(entry)) for entry in trial.history()[run.points :]]
        if not (points or status != run.status or is_last):
            return
        figures = {f"figures/{name}": file for name, file in trial.figures.items() if file not in run.figures}
        # The summary is set explicitly, since W&B would keep the last objective and not the best.
        self._log(trial, points, figures, _marked(trial, result_of(state, trial)))
        run.points += len(points)
        run.status, run.figures = status, tuple(trial.figures.values())

    def _run_id(self, state: SweepState, trial: Trial) -> str:
        attempt = self._synced.attempt_of(trial)
        return f"{state.id}-{trial.id}" + (f"_{attempt}" if attempt > 1 else "")

    def _give_up(self, trial: Trial) -> None:
        """The score of an earlier attempt must not rank among the trials."""
        self._log(trial, [], {}, {"status": "restarted", "objective": None})
        self.client.call("finish", run_id=self._open.pop(trial.id).id, exit_code=_EXIT_CODES["running"])

    def _start(self, state: SweepState, trial: Trial) -> _OpenRun:
        try:
            return self._open_run(state, trial)
        except TrackingError as error:
            if _DELETED not in str(error):
                raise
        self._synced.renew(trial)
        return self._open_run(state, trial)

    def _open_run(self, state: SweepState, trial: Trial) -> _OpenRun:
        is_sweep, run_id = state.spec.is_sweep, self._run_id(state, trial)
        roles = ["baseline"] * (trial.is_baseline and is_sweep) + ["proxy"] * (trial.proxy is not None)
        points = self.client.call(
            "open",
            run_id=run_id,
            config=state.config_of(trial.segments[-1]),
            known_points=self._synced.points_of(trial),
            dir=str(self._home),
            group=group_of(state),
            name=trial.id if is_sweep else group_of(state),
            job_type=state.spec.command,
            tags=[*self._tags, *roles],
            **asdict(self._destination),
        )
        self._open[trial.id] = _OpenRun(run_id, points, len(trial.segments))
        return self._open[trial.id]

    def _log(self, trial: Trial, points: list[dict], figures: dict[str, str], summary: dict) -> None:
        paths = {}
        for number, (name, file) in enumerate(figures.items()):
            # A missing figure is skipped, since a later state names the newer one that has replaced it.
            if content := read_checked(self._folder, file):
                Folder(self._scratch).write(f"{number}.png", content)
                paths[name] = str(self._scratch / f"{number}.png")
        run = self._open[trial.id]
        self.client.call(
            "log", run_id=run.id, first=run.points, points=points, figures=paths, summary=summary
        )

    def _upload(self, state: SweepState, winner: Trial) -> None:
        summary, result = summary_of(state, winner), state.test_result_of(winner)
        figures = {f"winner/{name}": file for name, file in result.figures.items()} if result else {}
        self._log(winner, [], figures, {f"test/{k}": v for k, v in (summary["test"] or {}).items()})
        if not self._folder.local:
            for name in self._folder.names(BEST, recursive=True):
                Folder(self._scratch).write(name, self._folder.pieces(name))
        self.client.call(
            "upload",
            run_id=self._open[winner.id].id,
            name=f"best-{state.id}",
            folder=str((self._folder.local or self._scratch) / BEST),
            metadata={key: summary[key] for key in ("trial_id", "metric", "objective", "step", "params")},
        )

    def _finish(self, state: SweepState, trial: Trial, uploaded: str | None = None) -> None:
        exit_code = _EXIT_CODES[trial_status(state, trial)]
        self.client.call("finish", run_id=self._open[trial.id].id, exit_code=exit_code)
        del self._open[trial.id]
        self._synced.add(state, trial, uploaded)


def offline_home(folder: Folder) -> Path:
    """The folder that holds `wandb/` is always local, since W&B cannot write to a bucket."""
    return folder.local or Path(os.environ.get("WANDB_DIR", ".")).resolve()


def group_of(state: SweepState) -> str:
    return f"{Path(state.spec.space_file or state.spec.config_file).stem}-{state.id}"


def _marked(trial: Trial, values: dict[str, Any]) -> dict[str, Any]:
    """A proxy's scores get names of their own, so that no sorting or chart puts them among the others."""
    if trial.proxy is None:
        return values
    return {name if name in _UNMARKED else f"proxy{trial.proxy}/{name}": v for name, v in values.items()}


def _point(entry: LogPoint | Evaluation) -> dict[str, float]:
    values: Numbers = {"step": entry.step}
    if isinstance(entry, LogPoint):
        values |= entry.tagged
    else:
        values |= {"objective": entry.objective, **entry.training}
        for weights, metrics in entry.scores.items():
            values |= {f"{weights}/{name}": value for name, value in metrics.items()}
    return {name: math.nan if value is None else value for name, value in values.items()}
