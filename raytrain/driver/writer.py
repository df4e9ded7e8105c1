"""Keeps a sweep's folder current, off the training path.

Workers write their files first. Each save then writes the state that names them, then what follows from the
state, and only then deletes what is no longer named. A kill or a full disk always leaves a whole state.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from raytrain.errors import RunError
from raytrain.output import logger
from raytrain.reporting.outputs import Outputs
from raytrain.state.state_file import write_state
from raytrain.state.sweep_state import SweepState
from raytrain.storage.files import FROZEN, OUR_NAME, SUBFOLDERS, is_intact
from raytrain.storage.folder import PARTIAL_SUFFIX
from raytrain.storage.layout import BEST, WEIGHTS_FILE
from raytrain.storage.retry import OUTAGE_SECONDS, retried
from raytrain.storage.spool import Spool
from raytrain.storage.trial_logs import TrialLogs

_LOCAL_GAP_SECONDS, _REMOTE_GAP_SECONDS = 1.0, 5.0
# Saving the state takes at most about one part in this many of a core, however long the sweep grows.
_GAP_PER_CPU_SECOND = 40


class StateWriter:
    """Saves snapshots of the state on a thread of its own, and passes each on to the `listeners`."""

    def __init__(
        self,
        spool: Spool,
        outputs: Outputs,
        logs: TrialLogs,
        listeners: Sequence[Callable[[SweepState], None]],
    ) -> None:
        self.folder, self._spool, self._listeners = spool.folder, spool, listeners
        self._outputs, self.logs = outputs, logs
        # The files that may be deleted once no state names them, and those that no saved state has seen yet.
        self._known: set[str] = set()
        self._adopted: set[str] = set()
        self._saved_files: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "writer")
        self._saving: Future | None = None
        self._next_save = self._next_deletion = self._state_cpu_seconds = 0.0
        # The actions wait for the next save. The save under way is good for the first `_covered` of them.
        self._actions: list[Callable[[], None]] = []
        self._covered = 0
        self._gap_seconds = _LOCAL_GAP_SECONDS if self.folder.local else _REMOTE_GAP_SECONDS
        self._is_stale = self._is_awaited = False
        self._failing_since: float | None = None

    def adopt(self, name: str) -> None:
        """A worker has written this file. A frozen one stays, since any worker may be about to name it."""
        if not name.startswith(f"{FROZEN}/"):
            self._adopted.add(name)
        self._is_stale = True

    def hold(self, name: str) -> None:
        """Undo `adopt` at once, for a file that is needed although no state names it."""
        self._adopted.discard(name)

    def discard(self, name: str) -> None:
        """Delete a damaged file at once, so that no worker takes it for written."""
        with suppress(OSError):
            self._spool.release(name)
            self.folder.delete(name)

    def repair(self, state: SweepState) -> None:
        """Deal with damaged weights that may be exported: `best/` may have a copy."""
        exported, intact = f"{BEST}/{WEIGHTS_FILE}", set[str]()
        for trial in state.trials:
            for file in state.file(trial.weights).with_needs() if trial.weights else []:
                if file.name in intact or is_intact(file.name, self.folder.pieces(file.name)):
                    intact.add(file.name)
                elif is_intact(file.name, self.folder.pieces(exported)):
                    self._spool.write(file.name, self.folder.pieces(exported))
                else:
                    logger.warning(f"{file.name} is missing or damaged, so {trial.id} cannot win with it")
                    self.discard(file.name)
                    trial.weights = state.confirmation = None
                    break

    def changed(self) -> None:
        self._is_stale = True

    def hurry(self) -> None:
        """Someone is waiting for the next save, so that does not keep the usual gap."""
        self._is_stale = self._is_awaited = True

    def once_saved(self, action: Callable[[], None]) -> None:
        """Call `action`, on this thread, when the state as it is now would survive a kill."""
        self._actions.append(action)

    def save_when_due(self, state: SweepState) -> None:
        if self._saving and self._saving.done():
            self._finish_saving()
        if self._saving or not self._is_stale:
            return
        if self._is_awaited or time.monotonic() >= self._next_save:
            self._start_saving(state)
        elif time.monotonic() >= self._next_deletion:
            # A long sweep saves seldom, and the files that its workers write would pile up in between.
            self._take_adopted()
            self._covered, self._saving = 0, self._thread.submit(self._delete_between_saves, state.files())

    def flush_actions(self, state: SweepState) -> None:
        """Try one save at once, if an action waits for that."""
        self._finish_saving()
        if self._actions:
            self._start_saving(state)
            self._finish_saving()

    def _start_saving(self, state: SweepState) -> None:
        self._is_stale, self._is_awaited, self._covered = False, False, len(self._actions)
        self._saving = self._thread.submit(self._save_or_warn, self._snapshot(state))

    def _snapshot(self, state: SweepState) -> SweepState:
        self._take_adopted()
        return state.snapshot()

    def _take_adopted(self) -> None:
        self._known |= self._adopted
        self._adopted = set()

    def _act(self, count: int) -> None:
        actions, self._actions = self._actions[:count], self._actions[count:]
        for action in actions:
            action()

    def save_now(self, state: SweepState) -> None:
        """For when no worker is training. It also clears away what lost workers have left."""
        self._finish_saving()

        def save() -> None:
            # Partial files go first, since they may be what fills the disk.
            self._delete_partial_files()
            self._save(self._snapshot(state), is_last=True)

        try:
            retried(save, f"cannot write to {self.folder}")
        except OSError as error:
            raise self._refusal(error.__cause__ or error) from error
        self._act(len(self._actions))

    def _delete_partial_files(self) -> None:
        for name in self.folder.names() + self._stored():
            if name.endswith(PARTIAL_SUFFIX):
                self.folder.delete(name)

    def _stored(self) -> list[str]:
        return [name for subfolder in SUBFOLDERS for name in self.folder.names(subfolder)]

    def close(self) -> None:
        self._thread.shutdown()

    def _refusal(self, error: BaseException) -> RunError:
        return RunError(
            f"cannot write to {self.folder}: {error}. What was saved before is intact, "
            "and the same command goes on from there"
        )

    def _finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
            self._act(self._covered if self._failing_since is None else 0)

    def _save_or_warn(self, state: SweepState) -> None:
        try:
            self._save(state, is_last=False)
        except OSError as error:
            if self._failing_since is None:
                self._failing_since = time.monotonic()
                logger.warning(f"cannot write to {self.folder}: {error}. The last save stays in use")
            elif time.monotonic() - self._failing_since > OUTAGE_SECONDS:
                raise self._refusal(error) from error
            self._is_stale = True
        else:
            if self._failing_since is not None:
                logger.info(f"Writing to {self.folder} works again")
            self._failing_since = None
        now, cpu_gap = time.monotonic(), _GAP_PER_CPU_SECOND * self._state_cpu_seconds
        self._next_deletion, self._next_save = now + self._gap_seconds, now + max(self._gap_seconds, cpu_gap)

    def _delete_between_saves(self, needed: set[str]) -> None:
        # The next save meets the same fault, and reports it.
        with suppress(OSError):
            self._delete_unnamed(needed)
        self._next_deletion = time.monotonic() + self._gap_seconds

    def _delete_unnamed(self, needed: set[str]) -> None:
        """The files that neither the present state nor the stored one names."""
        for name in (self._spool.waiting() & self._known) - needed:
            self._spool.release(name)
        self._delete(self._known - needed - self._saved_files)

    def _save(self, state: SweepState, is_last: bool) -> None:
        needed = state.files()
        # Deleting comes first, since that is the only way to make room on a full disk.
        self._delete_unnamed(needed)
        for name in sorted(self._spool.waiting() & needed):
            self._spool.upload(name)
        # A trial that the state gives as ended never runs again, so its log must be there first.
        self.logs.flush(only_ended=True)
        started = time.thread_time()
        self._saved_files |= needed
        write_state(self.folder, state)
        self._saved_files = needed
        self._outputs.write_tables(state, is_last)
        self._state_cpu_seconds = time.thread_time() - started
        if is_last:
            self._known = set(filter(OUR_NAME.search, self._stored()))
        self._delete(self._known - needed)
        self._known = {name for name in self._known if not name.startswith(f"{FROZEN}/")}
        if not self._outputs.write_models(state, is_last):
            self._is_stale = True
        for listener in self._listeners:
            listener(state)

    def _delete(self, names: set[str]) -> None:
        for name in names:
            self.folder.delete(name)
            self._known.remove(name)
