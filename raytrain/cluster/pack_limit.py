"""How many trials may share a worker."""

from raytrain.formatting import counted
from raytrain.messages import WorkerLost
from raytrain.output import logger
from raytrain.state.trial import Trial


class PackLimit:
    """Without a `size`, trials train alone until one has measured it, and the least that any names holds.

    Nobody can tell whose fault it is when a pack crashes or runs out of memory. So packs are halved
    until the trials of that pack have ended. A trial that is to blame ends up alone, and fails there.
    """

    def __init__(self, size: int | None) -> None:
        self._size, self._is_measured = size, size is None
        # The trials of a worker may share a process until that has proved unsafe.
        self._may_share = True
        self._limits: list[tuple[Trial, int]] = []

    def current(self) -> int:
        self._limits = [(trial, limit) for trial, limit in self._limits if trial.status == "running"]
        return min([self._size or 1, *(limit for _, limit in self._limits)])

    def is_shared(self) -> bool:
        return self._may_share and self.current() > 1

    def measured(self, size: int | None) -> None:
        if size and self._is_measured:
            if self._size is None and size > 1:
                logger.info(f"One trial leaves the GPU mostly idle, so up to {size} now share each worker")
            self._size = min(size, self._size or size)

    def lower(self, trial: Trial, lost: WorkerLost) -> None:
        assert lost.pack_limit
        going_back = f"the trials of a pack go back to their last checkpoints: {lost.reason}"
        if lost.is_lasting:
            if self._may_share:
                logger.warning(f"{going_back}. From now on, each trial has a process of its own")
            # A size that was measured stands for captured steps in one process.
            self._may_share, self._size = False, 1 if self._is_measured else self._size
            return
        if lost.pack_limit < self.current():
            count = counted(lost.pack_limit, "trial")
            logger.warning(f"{going_back}. Until they have ended, a worker trains {count} at a time")
        self._limits.append((trial, lost.pack_limit))
