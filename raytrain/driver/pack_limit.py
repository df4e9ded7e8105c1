"""How many trials may share a worker."""

from raytrain.cluster.pool import WorkerLost
from raytrain.formatting import counted
from raytrain.output import logger
from raytrain.state.trial import Trial


class PackLimit:
    """Without a `size`, trials train alone until one has measured it, and the least that any names holds.

    Nobody can tell whose fault it is when a pack crashes or runs out of memory. So packs are halved
    until the trials of that pack have ended. A trial that is to blame ends up alone, and fails there.
    """

    def __init__(self, size: int | None) -> None:
        self._size, self._is_measured = size, size is None
        self._limits: list[tuple[Trial, int]] = []

    def current(self) -> int:
        self._limits = [(trial, limit) for trial, limit in self._limits if trial.status == "running"]
        return min([self._size or 1, *(limit for _, limit in self._limits)])

    def measured(self, size: int | None) -> None:
        if size and self._is_measured:
            if self._size is None and size > 1:
                logger.info(f"One trial leaves the GPU mostly idle, so up to {size} now share each worker")
            self._size = min(size, self._size or size)

    def lower(self, trial: Trial, lost: WorkerLost) -> None:
        assert lost.pack_limit
        limit = 1 if lost.is_lasting else lost.pack_limit
        if limit < self.current():
            span = "From now on" if lost.is_lasting else "Until they have ended"
            logger.warning(
                f"the trials of a pack go back to their last checkpoints: {lost.reason}. "
                f"{span}, a worker trains {counted(limit, 'trial')} at a time"
            )
        if lost.is_lasting:
            self._size = limit
        self._limits.append((trial, limit))
