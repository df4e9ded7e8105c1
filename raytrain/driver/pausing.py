"""Finding out, as a sweep begins, whether a checkpoint holds all of a trial."""

from dataclasses import replace

from raytrain.driver.retries import TRIES
from raytrain.driver.trial_store import TrialStore
from raytrain.messages import PauseCheckRequest, PauseCheckResult, WorkerLost, WorkerResult
from raytrain.state.trial import ConfigSegment


class PauseCheck:
    """The baseline trains a few steps, and a new process repeats the last of them from a checkpoint."""

    def __init__(self, store: TrialStore) -> None:
        # A graph would be captured only to be dropped.
        baseline = ConfigSegment({}, {"train.capture": False})
        config, checksum = store.state.config_of(baseline), store.data_checksum(baseline)
        self._first = PauseCheckRequest(
            "checks", 0, config=config, data_checksum=checksum, must_be_exact=True
        )
        self._store, self._setbacks = store, 0
        self._straight: PauseCheckResult | None = None
        # What to ask next. None once the check is over.
        self.request: PauseCheckRequest | None = self._first

    def take(self, answer: WorkerResult | WorkerLost) -> None:
        """If the baseline fails by itself, the check ends, and its trial will say why."""
        if isinstance(answer, WorkerLost) or answer.is_io_error or answer.damaged_file:
            self._setbacks += 1
            is_timeout = isinstance(answer, WorkerLost) and answer.is_timeout
            return self._next(None if is_timeout or self._setbacks == TRIES else self._first)
        # The trials give the same warnings.
        self._store.receive(replace(answer, warnings=[]))
        if not self._straight and answer.found and answer.checkpoint:
            self._store.writer.hold(answer.checkpoint.name)
            checkpoint = self._store.state.file(answer.checkpoint.name)
            return self._next(replace(self._first, checkpoint=checkpoint), answer.found)
        if self._straight and answer.found:
            self._store.never_pause(self._straight.difference(answer.found))
        elif self._straight and answer.failure and not answer.failure.is_out_of_memory:
            self._store.never_pause(f"after a checkpoint, training fails with {answer.failure.message}")
        return self._next(None)

    def _next(self, request: PauseCheckRequest | None, straight: PauseCheckResult | None = None) -> None:
        if self.request and self.request.checkpoint:
            self._store.writer.adopt(self.request.checkpoint.name)
        self.request, self._straight = request, straight
