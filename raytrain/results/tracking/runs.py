"""Brings a sweep's W&B runs up to date with its record. Every call may block or fail, and can be repeated."""

import json
import math
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from raytrain.results.archive import BEST, read_checked
from raytrain.results.model_folder import summary_of
from raytrain.results.record import Record, Trial
from raytrain.results.storage import Folder
from raytrain.results.tables import shown_status
from raytrain.results.tracking.process import ClientProcess
from raytrain.training.orders import Evaluation

RECEIPTS_FILE = "wandb.json"
FORMAT_VERSION = 1

# W&B shows 1 as failed, and 255 as killed.
_EXIT_CODES = {"completed": 0, "stopped": 0, "diverged": 1, "failed": 1, "interrupted": 255}


@dataclass(frozen=True)
class Destination:
    mode: str
    project: str
    entity: str | None


class Receipts:
    """What W&B has acknowledged. It is kept in the sweep's folder, so that no later command repeats it."""

    def __init__(self, folder: Folder, sweep_id: str, destination: Destination) -> None:
        self._folder = folder
        self._head = {"format_version": FORMAT_VERSION, "sweep": sweep_id, **asdict(destination)}
        # By trial: its count of points and its status, when its run was last finished.
        self.runs: dict[str, list[Any]] = {}
        # The weights that went into the artifact.
        self.winner: str | None = None
        # Without receipts each run is opened again, which repeats no point.
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(folder.read(RECEIPTS_FILE))
            if all(stored[key] == value for key, value in self._head.items()):
                self.runs, self.winner = stored["runs"], stored["winner"]

    def save(self) -> None:
        content = json.dumps(self._head | {"runs": self.runs, "winner": self.winner})
        self._folder.write(RECEIPTS_FILE, content.encode())

    def owed_trials(self, record: Record) -> list[Trial]:
        begun = [trial for trial in record.trials if trial.step or trial.status != "running"]
        return [trial for trial in begun if self.runs.get(trial.id) != _progress(record, trial)]

    def owed_winner(self, record: Record) -> Trial | None:
        winner = record.winner() if record.state in ("finished", "out_of_time") else None
        return winner if winner and winner.weights != self.winner else None


@dataclass
class _OpenRun:
    points: int
    # What was last sent.
    phases: int = 0
    status: str = ""
    figures: tuple[str, ...] = ()


class Runs:
    def __init__(
        self, destination: Destination, tags: list[str], folder: Folder, receipts: Receipts, scratch: Path
    ) -> None:
        self._destination, self._tags, self._folder = destination, tags, folder
        self._receipts, self._scratch = receipts, scratch
        # Online, W&B's local files are of no use later: what it lacks is sent again from the record.
        self._home = offline_home(folder) if destination.mode == "offline" else scratch
        # An offline artifact waits in the data folder until it is synced.
        self.client = ClientProcess({"WANDB_DATA_DIR": str(self._home / "wandb")})
        self._open: dict[str, _OpenRun] = {}

    def send(self, record: Record, is_last: bool, refused: set[str]) -> None:
        """A trial that fails joins `refused`. Those go last, so that one bad run holds up no other."""
        winner = self._receipts.owed_winner(record) if is_last else None
        # An open run is finished at the end, also if it has no news.
        due = {trial.id for trial in self._receipts.owed_trials(record)} | self._open.keys()
        trials = [trial for trial in record.trials if trial.id in due or trial is winner]
        for trial in sorted(trials, key=lambda trial: (trial.id in refused, trial is winner)):
            refused.add(trial.id)
            self._update(record, trial, is_last)
            if trial is winner:
                self._upload(record, trial)
                self._finish(record, trial, trial.weights)
            # A trial that keeps its weights may yet win, and then its run takes the artifact.
            elif is_last or (trial.status != "running" and not trial.weights):
                self._finish(record, trial)
            refused.remove(trial.id)

    def _update(self, record: Record, trial: Trial, is_last: bool) -> None:
        run = self._open.get(trial.id) or self._start(record, trial)
        run_id, status = _run_id(record, trial), _status(record, trial)
        if run.phases != len(trial.phases):
            self.client.call("configure", run_id=run_id, config=record.config_of(trial.phases[-1]))
            run.phases = len(trial.phases)
        points = [_point(evaluation) for evaluation in trial.evaluations[run.points :]]
        if not (points or status != run.status or is_last):
            return
        figures = {f"figures/{name}": file for name, file in trial.figures.items() if file not in run.figures}
        self._log(record, trial, points, figures, _summary(record, trial))
        run.points += len(points)
        run.status, run.figures = status, tuple(trial.figures.values())

    def _start(self, record: Record, trial: Trial) -> _OpenRun:
        is_sweep = record.setup.command == "tune"
        points = self.client.call(
            "open",
            run_id=_run_id(record, trial),
            config=record.config_of(trial.phases[-1]),
            known_points=self._receipts.runs.get(trial.id, [0])[0],
            dir=str(self._home),
            group=group_of(record),
            name=trial.id if is_sweep else group_of(record),
            job_type=record.setup.command,
            tags=self._tags + ["baseline"] * (trial.is_baseline and is_sweep),
            **asdict(self._destination),
        )
        self._open[trial.id] = _OpenRun(points, len(trial.phases))
        return self._open[trial.id]

    def _log(
        self, record: Record, trial: Trial, points: list[dict], figures: dict[str, str], summary: dict
    ) -> None:
        paths = {}
        for number, (name, file) in enumerate(figures.items()):
            # If it is gone, a newer figure has replaced it, and a later record names that one.
            with suppress(FileNotFoundError):
                if content := read_checked(self._folder, file):
                    Folder(self._scratch).write(f"{number}.png", content)
                    paths[name] = str(self._scratch / f"{number}.png")
        run_id, first = _run_id(record, trial), self._open[trial.id].points
        self.client.call("log", run_id=run_id, first=first, points=points, figures=paths, summary=summary)

    def _upload(self, record: Record, winner: Trial) -> None:
        facts = summary_of(record, winner)
        final = record.final_of(winner)
        figures = {f"winner/{name}": file for name, file in final.figures.items()} if final else {}
        self._log(record, winner, [], figures, {f"test/{k}": v for k, v in (facts["test"] or {}).items()})
        if not self._folder.local:
            for name in self._folder.names(BEST, recursive=True):
                Folder(self._scratch).write(name, self._folder.read(name))
        self.client.call(
            "upload",
            run_id=_run_id(record, winner),
            name=f"best-{record.id}",
            folder=str((self._folder.local or self._scratch) / BEST),
            metadata={key: facts[key] for key in ("trial_id", "metric", "objective", "step", "params")},
        )

    def _finish(self, record: Record, trial: Trial, uploaded: str | None = None) -> None:
        exit_code = _EXIT_CODES.get(_status(record, trial), _EXIT_CODES["interrupted"])
        self.client.call("finish", run_id=_run_id(record, trial), exit_code=exit_code)
        del self._open[trial.id]
        self._receipts.runs[trial.id] = _progress(record, trial)
        self._receipts.winner = uploaded or self._receipts.winner
        self._receipts.save()


def offline_home(folder: Folder) -> Path:
    """Where `wandb/` is made. W&B can only write to a local disk."""
    return folder.local or Path(os.environ.get("WANDB_DIR", ".")).resolve()


def group_of(record: Record) -> str:
    return f"{Path(record.setup.space_file or record.setup.config_file).stem}-{record.id}"


def _run_id(record: Record, trial: Trial) -> str:
    return f"{record.id}-{trial.id}"


def _status(record: Record, trial: Trial) -> str:
    is_cut_short = trial.status == "running" and record.state == "interrupted"
    return "interrupted" if is_cut_short else shown_status(record, trial)


def _progress(record: Record, trial: Trial) -> list[Any]:
    return [len(trial.evaluations), _status(record, trial)]


def _point(evaluation: Evaluation) -> dict[str, float]:
    values = {"step": evaluation.step, "objective": evaluation.objective, **evaluation.training}
    for weights, metrics in evaluation.scores.items():
        values |= {f"{weights}/{name}": value for name, value in metrics.items()}
    return {name: math.nan if value is None else value for name, value in values.items()}


def _summary(record: Record, trial: Trial) -> dict[str, Any]:
    return {
        "status": _status(record, trial),
        "best_objective": trial.objective,
        "best_step": trial.best and trial.best.step,
        "best_weights": trial.best and trial.best.weights,
        "nan_resets": len(trial.reset_steps),
        "error": trial.failure and trial.failure.message,
    }
