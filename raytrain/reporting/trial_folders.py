"""Keeps `trials/ID/` current: the files that run a trial again, and its TensorBoard events."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from raytrain.reporting.tensorboard import EVENTS_FILE, EventFile, records_in
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial
from raytrain.storage.folder import PARTIAL_SUFFIX, Folder
from raytrain.storage.layout import TRIALS

RerunFiles = Callable[[SweepState, Trial], dict[str, bytes]]
# A resume checks the trials that ended last again, since a kill may have left their files incomplete.
_RECHECKED_TRIALS = 100


@dataclass
class _Contents:
    segments: int = 0
    progress: tuple[object, ...] = ()
    events: EventFile = field(default_factory=EventFile)


class TrialFolders:
    def __init__(self, folder: Folder, rerun_files: RerunFiles) -> None:
        self._folder, self._rerun_files = folder, rerun_files
        self._written: dict[str, _Contents] | None = None

    def update(self, state: SweepState, seconds: float = math.inf) -> None:
        """Write the newest trials first, and stop after about `seconds`."""
        deadline = time.monotonic() + seconds
        if self._written is None:
            self._written = self._written_before(state)
        for trial in reversed(state.trials + state.seed_runs):
            if time.monotonic() > deadline:
                return
            written = self._written.setdefault(trial.id, _Contents())
            if written.segments != len(trial.segments):
                for name, content in self._rerun_files(state, trial).items():
                    self._folder.write(_name(trial, name), content)
                written.segments = len(trial.segments)
            if written.progress != (progress := _progress(trial)):
                self._add_events(_name(trial, EVENTS_FILE), written.events.records(state, trial))
                written.progress = progress
                if trial.status != "running":
                    written.events = EventFile()

    def _written_before(self, state: SweepState) -> dict[str, _Contents]:
        """Find what earlier commands wrote, and delete what a kill has left half written."""
        names = set(self._folder.names(TRIALS, recursive=True))
        for name in names:
            # Deeper down lie a script's own files.
            if name.endswith(PARTIAL_SUFFIX) and name.count("/") == 2:
                self._folder.delete(name)
        rechecked = set([trial_id for event, trial_id in state.events if event == "end"][-_RECHECKED_TRIALS:])
        return {
            trial.id: _Contents(len(trial.segments), _progress(trial))
            for trial in state.trials
            if trial.status != "running" and trial.id not in rechecked and _name(trial, EVENTS_FILE) in names
        }

    def _add_events(self, name: str, records: list[bytes]) -> None:
        """Records are only appended, since TensorBoard reads on from where it was."""
        content = b""
        with suppress(FileNotFoundError):
            content = self._folder.read_once(name)
        stored = list(records_in(content))
        whole, known = b"".join(stored), set(stored)
        if not (new := b"".join(record for record in records if record not in known)):
            return
        if stored and self._folder.local:
            # TensorBoard keeps a local file open, and would not notice if it were replaced.
            with (self._folder.local / name).open("r+b") as file:
                file.seek(len(whole))
                file.write(new)
        else:
            self._folder.write(name, whole + new)


def _progress(trial: Trial) -> tuple[object, ...]:
    return trial.status, trial.step, trial.evaluations[-1:], len(trial.log_points)


def _name(trial: Trial, file: str) -> str:
    return f"{TRIALS}/{trial.id}/{file}"
