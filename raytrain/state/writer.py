"""Keeps a sweep's folder current, off the training path.

Each save writes new checkpoints and weights, then the state that names them, then what follows from the
state, and only then deletes what is no longer named. A kill or a full disk always leaves a whole state.
"""

import re
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

from raytrain.errors import Failure, RunError
from raytrain.output import logger
from raytrain.state.storage import PARTIAL_SUFFIX, Folder
from raytrain.state.summary import BEST, CODE, CONFIG_FILE, SUMMARY_FILE, WEIGHTS_FILE, summary_of
from raytrain.state.sweep_state import STATE_FILE, SweepState
from raytrain.state.tables import parquet_files
from raytrain.state.trial import Trial

Export = Callable[[SweepState, Trial, bytes], dict[str, bytes]]

_KINDS = ("checkpoints", "weights", "figures")
_LOCAL_GAP_SECONDS, _REMOTE_GAP_SECONDS = 1.0, 5.0
# Saving the state takes at most about one part in this many of a core, however long the sweep grows.
_GAP_PER_CPU_SECOND = 40
# With more than this in memory, the sweep waits for the storage.
_MOST_UNWRITTEN_BYTES = 2**28
_LAST_SAVE_TRIES = 3
# Training on without saving only adds to what would be lost.
_FAILING_SECONDS = 600.0
_OURS = re.compile(r"-[0-9a-f]{8}\.(safetensors|png)$")


class StateWriter:
    """Saves snapshots of the state on a thread of its own. `export` gives the files of `best/`."""

    def __init__(self, folder: Folder, export: Export, on_saved: Callable[[SweepState], None]) -> None:
        self.folder, self._model_files, self._on_saved = folder, export, on_saved
        self._unwritten: dict[str, bytes] = {}
        stored = [name for kind in _KINDS for name in folder.names(kind)]
        self._written = set(filter(_OURS.search, stored))
        self._exported: Any = "unknown"
        self._thread = ThreadPoolExecutor(1, "writer")
        self._saving: Future | None = None
        self._next_save = self._state_cpu_seconds = 0.0
        # What to do after the next save, and how much of it the save under way is good for.
        self._actions: list[Callable[[], None]] = []
        self._covered = 0
        self._is_stale = False
        self._failing_since: float | None = None
        self._tables_are_behind = False
        for name in folder.names() + stored:
            if name.endswith(PARTIAL_SUFFIX):
                folder.delete(name)

    def put(self, name: str, content: bytes) -> str:
        """Take a file for the next save. Its stored name holds a checksum, so a file is never overwritten."""
        path = PurePosixPath(name)
        stored = str(path.with_stem(f"{path.stem}-{zlib.crc32(content):08x}"))
        self._unwritten[stored] = content
        return stored

    def get(self, name: str) -> bytes | None:
        """None if the file is missing or damaged."""
        return self._unwritten.get(name) or read_checked(self.folder, name)

    def repair(self, state: SweepState) -> None:
        """Deal with stored weights that are damaged: `best/` may have a copy."""
        for trial in state.trials:
            if not trial.weights or self.get(trial.weights):
                continue
            exported = f"{BEST}/{WEIGHTS_FILE}"
            if self.folder.has(exported) and _fits(trial.weights, copy := self.folder.read(exported)):
                self._unwritten[trial.weights] = copy
            else:
                logger.warning(f"{trial.weights} is missing or damaged, so {trial.id} cannot win with it")
                trial.weights = state.confirmation = None

    def changed(self, state: SweepState) -> None:
        self._is_stale = True
        for name in self._unwritten.copy().keys() - state.files():
            self._unwritten.pop(name, None)

    def once_saved(self, action: Callable[[], None]) -> None:
        """Call `action`, on this thread, when the state as it is now would survive a kill."""
        self._actions.append(action)

    def save_when_due(self, state: SweepState) -> None:
        # While saves fail, waiting would free nothing.
        is_full = self._failing_since is None and self._unwritten_bytes() > _MOST_UNWRITTEN_BYTES
        if self._saving and (is_full or self._saving.done()):
            self._finish_saving()
        if self._is_stale and not self._saving and (is_full or time.monotonic() >= self._next_save):
            self._start_saving(state)

    def flush_actions(self, state: SweepState) -> None:
        """Try one save at once, if an action waits for that."""
        self._finish_saving()
        if self._actions:
            self._start_saving(state)
            self._finish_saving()

    def _unwritten_bytes(self) -> int:
        return sum(map(len, self._unwritten.copy().values()))

    def _start_saving(self, state: SweepState) -> None:
        self._is_stale, self._covered = False, len(self._actions)
        self._saving = self._thread.submit(self._save_or_warn, state.snapshot(), self._unwritten.copy())

    def _act(self, count: int) -> None:
        actions, self._actions = self._actions[:count], self._actions[count:]
        for action in actions:
            action()

    def save_now(self, state: SweepState) -> None:
        self._finish_saving()
        for tries_left in reversed(range(_LAST_SAVE_TRIES)):
            try:
                self._save(state.snapshot(), self._unwritten.copy(), table_tries=_LAST_SAVE_TRIES)
                return self._act(len(self._actions))
            except OSError as error:
                if not tries_left:
                    raise self._refusal(error) from error
                time.sleep(1)

    def close(self) -> None:
        self._thread.shutdown()

    def _refusal(self, error: OSError) -> RunError:
        return RunError(
            f"cannot write to {self.folder}: {error}. What was saved before is intact, "
            "and the same command goes on from there"
        )

    def _finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
            self._act(self._covered if self._failing_since is None else 0)

    def _save_or_warn(self, state: SweepState, files: dict[str, bytes]) -> None:
        try:
            self._save(state, files)
        except OSError as error:
            if self._failing_since is None:
                self._failing_since = time.monotonic()
                logger.warning(f"cannot write to {self.folder}: {error}. The last save stays in use")
            elif time.monotonic() - self._failing_since > _FAILING_SECONDS:
                raise self._refusal(error) from error
            self._is_stale = True
        else:
            if self._failing_since is not None:
                logger.info(f"Writing to {self.folder} works again")
            self._failing_since = None
        shortest = _LOCAL_GAP_SECONDS if self.folder.local else _REMOTE_GAP_SECONDS
        self._next_save = time.monotonic() + max(shortest, _GAP_PER_CPU_SECOND * self._state_cpu_seconds)

    def _save(self, state: SweepState, files: dict[str, bytes], table_tries: int = 1) -> None:
        needed = state.files()
        try:
            for name in sorted(needed & files.keys()):
                self.folder.write(name, files[name])
                self._written.add(name)
            started = time.thread_time()
            self.folder.write(STATE_FILE, state.to_json())
        except OSError:
            # On a full disk, files that no stored state names would only add to the trouble.
            self._delete(self._written & files.keys() if self.folder.local else set())
            raise
        for name in needed & files.keys():
            self._unwritten.pop(name, None)
        self._delete(self._written - needed)
        self._write_tables(state, table_tries)
        # Checkpoints and the export do not count: a longer pause would only keep them in memory.
        self._state_cpu_seconds = time.thread_time() - started
        self._export(state, files)
        self._on_saved(state)

    def _write_tables(self, state: SweepState, tries: int) -> None:
        """They follow from the state and nothing reads them back, so a fault here is no reason to stop."""
        try:
            for name, content in parquet_files(state).items():
                self.folder.write(name, content)
        except Exception as error:
            if error is self.folder.refusal:
                raise
            if tries > 1 and isinstance(error, OSError):
                time.sleep(1)
                return self._write_tables(state, tries - 1)
            if not self._tables_are_behind:
                reason = Failure.of(error).message
                logger.warning(f"cannot write the tables to {self.folder}: {reason}. Each save tries again")
            self._tables_are_behind = True
        else:
            self._tables_are_behind = False

    def _delete(self, names: set[str]) -> None:
        for name in names:
            self.folder.delete(name)
            self._written.remove(name)

    def _export(self, state: SweepState, files: dict[str, bytes]) -> None:
        winner = state.winner()
        wanted = winner and (winner.weights, summary_of(state, winner))
        if wanted == self._exported:
            return
        if winner and winner.weights:
            weights = files.get(winner.weights) or self.get(winner.weights)
            if weights is None:
                raise RunError(f"the weights of {winner.id} are missing or damaged: {winner.weights}")
            model = self._model_files(state, winner, weights)
            if not self._holds(model):
                self.folder.write_folder(BEST, model)
        else:
            ours = {f"{BEST}/{name}" for name in (SUMMARY_FILE, CONFIG_FILE, WEIGHTS_FILE, CODE)}
            for name in ours if set(self.folder.names(BEST)) - ours else [BEST]:
                self.folder.delete(name)
        self._exported = wanted

    def _holds(self, model: dict[str, bytes]) -> bool:
        """Whether an earlier process has exported this model already. The user may have edited its config."""
        is_complete = self._exported == "unknown" and all(self.folder.has(f"{BEST}/{name}") for name in model)
        return is_complete and all(
            self.folder.read(f"{BEST}/{name}") == model[name] for name in (SUMMARY_FILE, WEIGHTS_FILE)
        )


def read_checked(folder: Folder, name: str) -> bytes | None:
    """A file that `StateWriter.put` named, or None if it is missing or damaged."""
    content = folder.read(name) if folder.has(name) else None
    return content if content is not None and _fits(name, content) else None


def _fits(name: str, content: bytes) -> bool:
    return PurePosixPath(name).stem.endswith(f"-{zlib.crc32(content):08x}")
