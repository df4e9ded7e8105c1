"""Keeps the report and the trials' folders current while a sweep runs, on a thread of its own."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

from raytrain.errors import Failure, one_line
from raytrain.output import logger
from raytrain.reporting.report_files import write_page, write_report
from raytrain.reporting.status import HEARTBEAT_SECONDS
from raytrain.reporting.trial_folders import RerunFiles, TrialFolders
from raytrain.state.sweep_state import SweepState
from raytrain.storage.folder import Folder
from raytrain.storage.trial_logs import TrialLogs

_LOCAL_GAP_SECONDS, _REMOTE_GAP_SECONDS = 2.0, 15.0
# The wait after a page grows with its cost, so that the page takes about 1% of a core.
_GAP_PER_CPU_SECOND = 100
# An update of the trials' folders stops after this long, and leaves the rest to the next one.
_FOLDER_SECONDS = 5.0


class LiveReport:
    """Writes only logs and what is derived from the state, so a failure warns and the sweep goes on."""

    def __init__(self, folder: Folder, state: SweepState, rerun_files: RerunFiles) -> None:
        self.logs = TrialLogs(folder)
        self._folder, self._folders = folder, TrialFolders(folder, rerun_files)
        self._gap_seconds = _LOCAL_GAP_SECONDS if folder.local else _REMOTE_GAP_SECONDS
        self._saved: SweepState | None = None
        self._page_state: SweepState | None = None
        self._page_written_at, self._page_gap_seconds = -math.inf, 0.0
        self._failing: set[str] = set()
        self._wake_up, self._is_closing = threading.Event(), threading.Event()
        if state.spec.is_sweep:
            # These are imported here, since an import on the other thread could coincide with a fork.
            import_module("raytrain.reporting.html.page")
            import_module("scipy.optimize")
        self._thread = threading.Thread(target=self._work, name="report", daemon=True)
        self._thread.start()

    def __enter__(self) -> "LiveReport":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop()
        if self._saved and isinstance(error, Exception) and not self._saved.error:
            self._saved = replace(self._saved, error=one_line(error) or type(error).__name__)
        self.close()

    def update(self, state: SweepState) -> None:
        """The writer's thread calls this with each state that it has saved."""
        is_milestone = _stage(state) != _stage(self._saved)
        self._saved = state
        if is_milestone:
            self._wake_up.set()

    def stop(self) -> None:
        """End the thread."""
        self._is_closing.set()
        self._wake_up.set()
        self._thread.join()

    def close(self, with_report: bool = True) -> None:
        """Write whatever is outstanding. A second call does nothing."""
        self.stop()
        state, self._saved = self._saved, None
        if not state:
            return
        self._write_trials(state, math.inf if state.has_ended else _FOLDER_SECONDS)
        if state.spec.is_sweep and with_report:
            last = state if state.has_ended else replace(state, status="interrupted")
            self._attempt("the report", lambda: write_report(last, self._folder, self.logs))

    def _work(self) -> None:
        while True:
            self._wake_up.wait(self._gap_seconds)
            self._wake_up.clear()
            if self._is_closing.is_set():
                return
            if state := self._saved:
                self._write_trials(state, _FOLDER_SECONDS)
                if state.spec.is_sweep and state.status == "running" and self._is_page_due(state):
                    self._write_page(state)

    def _is_page_due(self, state: SweepState) -> bool:
        gap = max(self._page_gap_seconds, HEARTBEAT_SECONDS if state is self._page_state else 0)
        return time.monotonic() >= self._page_written_at + gap or _stage(state) != _stage(self._page_state)

    def _write_trials(self, state: SweepState, seconds: float) -> None:
        self._attempt("the trials' logs", self.logs.flush)
        self._attempt("the trials' folders", lambda: self._folders.update(state, seconds))

    def _write_page(self, state: SweepState) -> None:
        started = time.thread_time()
        self._attempt(
            "the report", lambda: write_page(state, self._folder, self.logs, self._page_gap_seconds)
        )
        wanted = max(self._gap_seconds, _GAP_PER_CPU_SECOND * (time.thread_time() - started))
        # The gap at most doubles, since an open page takes a much longer silence for a crash.
        self._page_gap_seconds = min(wanted, 2 * max(self._page_gap_seconds, HEARTBEAT_SECONDS))
        self._page_state, self._page_written_at = state, time.monotonic()

    def _attempt(self, what: str, write: Callable[[], object]) -> None:
        try:
            write()
        except Exception as error:
            if what not in self._failing:
                logger.warning(f"cannot write {what} to {self._folder}: {Failure.of(error).message}")
            self._failing.add(what)
        else:
            self._failing.discard(what)


def _stage(state: SweepState | None) -> int:
    """The stage rises at the sweep's start and at its first score, which the page shows at once."""
    return 1 + any(trial.evaluations for trial in state.trials) if state else 0
