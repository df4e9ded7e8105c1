"""The flags of `tune` and `train` that leave the search as it is."""

from dataclasses import dataclass
from pathlib import Path

from raytrain.config.schema import ScalingConfig
from raytrain.errors import require


@dataclass(frozen=True)
class Options:
    """Where a job runs, for how long, and what a resume may do."""

    out: str | Path | None = None
    address: str | None = None
    concurrency: int | None = None
    budget_seconds: float | None = None
    confirm: int | None = None
    use_ray: bool = True
    timeout_seconds: float | None = None
    retry_failed: bool = False
    accept_changes: bool = False

    def __post_init__(self) -> None:
        count, seeds = self.concurrency, self.confirm
        require(count is None or count > 0, f"--concurrency must be 1 or more, got {count}")
        require(seeds is None or seeds > 1, f"--confirm needs 2 or more seeds for an interval, got {seeds}")
        require(self.use_ray or not self.address, "--no-ray and --address exclude each other")

    def pack_size(self, scaling: ScalingConfig) -> int:
        """Without Ray there is one worker, so all trials that run at once form its pack."""
        if self.use_ray or scaling.trials_per_worker != "auto":
            return min(scaling.pack_size, self.concurrency or scaling.pack_size)
        return self.concurrency or 1
