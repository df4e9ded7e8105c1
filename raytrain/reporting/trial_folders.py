"""Keeps `trials/ID/` current: the files that run a trial again, and its TensorBoard events."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from raytrain.reporting.tensorboard import EVENTS_FILE, EventFile
from raytrain.state.storage import Folder
from raytrain.state.summary import TRIALS
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial

RerunFiles = Callable[[SweepState, Trial], dict[str, bytes]]


@dataclass
class _Written:
    segments: int = 0
    progress: tuple[object, ...] = ()
    events: EventFile = field(default_factory=EventFile)


class TrialFolders:
    def __init__(self, folder: Folder, rerun_files: RerunFiles) -> None:
        self._folder, self._rerun_files = folder, rerun_files
        self._written: dict[str, _Written] = {}

    def update(self, state: SweepState, seconds: float = math.inf) -> None:
        """Newest trials first, for at most about that long. After a resume, every trial is checked once."""
        deadline = time.monotonic() + seconds
        for trial in reversed(state.trials + state.seed_runs):
            if time.monotonic() > deadline:
                return
            written = self._written.setdefault(trial.id, _Written())
            if written.segments != len(trial.segments):
                for name, content in self._rerun_files(state, trial).items():
                    self._put(trial, name, content)
                written.segments = len(trial.segments)
            progress = trial.status, trial.step, len(trial.evaluations), len(trial.log_points)
            if written.progress != progress:
                self._put(trial, EVENTS_FILE, written.events.content(state, trial))
                written.progress = progress
                if trial.status != "running":
                    written.events = EventFile()

    def _put(self, trial: Trial, file: str, content: bytes) -> None:
        name, stored = f"{TRIALS}/{trial.id}/{file}", b""
        with suppress(FileNotFoundError):
            stored = self._folder.read(name)
        if content == stored:
            return
        if stored and content.startswith(stored) and self._folder.local:
            # TensorBoard keeps the file open, and would not notice a replacement.
            with (self._folder.local / name).open("ab") as opened:
                opened.write(content[len(stored) :])
        else:
            self._folder.write(name, content)
