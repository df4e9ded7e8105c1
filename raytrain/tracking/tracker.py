"""Sends saved states to Weights & Biases from a thread, so that training never waits for it."""

import shlex
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from raytrain.config.schema import WandbConfig
from raytrain.formatting import counted
from raytrain.output import logger
from raytrain.state.sweep_state import SweepState
from raytrain.stopping import handling_signals
from raytrain.storage.folder import Folder
from raytrain.tracking.destination import destination_of
from raytrain.tracking.runs import Runs, group_of, offline_home
from raytrain.tracking.sync_state import SyncState

_CLOSE_SECONDS, _INTERRUPTED_CLOSE_SECONDS = 120.0, 5.0
# The wait at the end allows for uploading the winner, with 4 bytes a parameter at 1 MB/s.
_UPLOAD_SECONDS_PER_PARAMETER = 4e-6
_RETRY_SECONDS = 30.0
_SILENT_WAIT_SECONDS = 5.0


class Tracker:
    """Sends a sweep to W&B, if its config asks for that, and tries again after any error."""

    def __init__(self, config: WandbConfig, folder: Folder, state: SweepState) -> None:
        destination = destination_of(config)
        self.is_on = destination is not None
        if not destination:
            return
        self._destination, self._tags, self._folder, self._state = destination, config.tags, folder, state
        self._synced = SyncState(folder, state.id, destination)
        self._saved: SweepState | None = None
        self._runs: Runs | None = None
        self._last_error: str | None = None
        self._failed_ids: set[str] = set()
        self._wake_up, self._is_closing, self._is_abandoned = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._work, name="wandb", daemon=True)
        self._thread.start()
        where = f"W&B: project {destination.project}, group {group_of(state)}"
        if destination.mode == "offline":
            where += f". To upload: wandb sync {shlex.quote(str(offline_home(folder)))}/wandb/offline-run-*"
        logger.info(where)

    def update(self, state: SweepState) -> None:
        """The writer's thread calls this with each state that it has saved."""
        if self.is_on:
            self._saved = state
            self._wake_up.set()

    def close(self) -> None:
        """Wait for the last saved state to be sent, and warn of whatever W&B still lacks."""
        if not self.is_on:
            return
        self._is_closing.set()
        self._wake_up.set()
        # The sweep's own handler only sets a flag, so the default one is needed for Ctrl-C to end the wait.
        with suppress(KeyboardInterrupt), handling_signals(signal.default_int_handler):
            self._wait()
        self._is_abandoned.set()
        if runs := self._runs:
            runs.client.kill()
        self._thread.join(1)
        if unsent := self._unsent():
            reason = self._last_error or "there was no time left"
            logger.warning(f"W&B lacks {unsent} ({reason}). Run again with --out {self._folder} to send that")

    def _wait(self) -> None:
        winner = self._state.winner()
        limit = _CLOSE_SECONDS + _UPLOAD_SECONDS_PER_PARAMETER * (winner.parameter_count if winner else 0)
        if self._state.status == "interrupted":
            limit = _INTERRUPTED_CLOSE_SECONDS
        deadline = time.monotonic() + limit
        self._thread.join(min(limit, _SILENT_WAIT_SECONDS))
        if self._thread.is_alive() and limit > _SILENT_WAIT_SECONDS:
            logger.info(
                f"Waiting up to {limit:.0f} s for W&B. All results are saved, and Ctrl-C ends the wait"
            )
            self._thread.join(deadline - time.monotonic())

    def _unsent(self) -> str:
        if not self._saved:
            return ""
        ids = [trial.id for trial in self._synced.pending_trials(self._saved)]
        shown = ", ".join([*ids[:5], "..."] if len(ids) > 5 else ids)
        parts = [f"all or part of {counted(len(ids), 'trial')}: {shown}"] if ids else []
        if self._synced.pending_winner(self._saved):
            parts.append("the winner's artifact")
        return ", and ".join(parts)

    def _work(self) -> None:
        with TemporaryDirectory(prefix="raytrain-wandb-", ignore_cleanup_errors=True) as scratch:
            is_last = False
            while not (is_last or self._is_abandoned.is_set()):
                self._wake_up.wait()
                self._wake_up.clear()
                is_last = self._is_closing.is_set()
                try:
                    self._send(Path(scratch), is_last)
                except Exception as error:
                    # Ending the client loses no point, since the next one resumes each run from what W&B has.
                    self._end_client(0)
                    if self._is_abandoned.is_set():
                        return
                    if not (self._last_error or self._is_closing.is_set()):
                        logger.warning(
                            f"W&B does not work, and will be tried again. Training goes on: {error}"
                        )
                    self._last_error = str(error)
                    self._is_closing.wait(_RETRY_SECONDS)
                    self._wake_up.set()
            self._end_client(_INTERRUPTED_CLOSE_SECONDS)

    def _send(self, scratch: Path, is_last: bool) -> None:
        if not (state := self._saved):
            return
        # The client is slow to start, so it is started as soon as any trial is expected.
        if not self._runs and (self._unsent() or len(state.trials) < state.planned_trials):
            self._runs = Runs(self._destination, self._tags, self._folder, self._synced, scratch)
        if self._runs and not self._is_abandoned.is_set():
            self._runs.send(state, is_last, self._failed_ids)
            self._last_error = None

    def _end_client(self, wait_seconds: float) -> None:
        if runs := self._runs:
            runs.client.close(wait_seconds)
            self._runs = None
