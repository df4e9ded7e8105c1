"""How many trials may share a worker, after packs have failed."""

from raytrain.cluster.pool import WorkerLost
from raytrain.formatting import counted
from raytrain.output import logger
from raytrain.state.trial import Trial


class PackLimit:
    """Nobody can tell whose fault it is when a pack crashes or runs out of memory. So packs are halved
    until the trials of that pack have ended. A trial that is to blame ends up alone, and fails there.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._limits: list[tuple[Trial, int]] = []

    def current(self) -> int:
        self._limits = [(trial, limit) for trial, limit in self._limits if trial.status == "running"]
        return min([self._size, *(limit for _, limit in self._limits)])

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
