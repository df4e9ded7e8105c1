"""The flags of `tune` and `train` that leave the search as it is."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrain.config.schema import LARGEST_PACK, ScalingConfig
from raytrain.errors import require
from raytrain.formatting import retyped
from raytrain.state.sweep_state import CONFIRMING_SEEDS, FINALISTS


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
    audit: int | None = None
    refine_ema: bool = False
    # The arguments of `tune`, if it was typed.
    typed: Sequence[str] | None = None

    def __post_init__(self) -> None:
        count, seeds = self.concurrency, self.confirm
        require(count is None or count > 0, f"--concurrency must be 1 or more, got {count}")
        require(seeds is None or seeds > 1, f"--confirm needs 2 or more seeds for an interval, got {seeds}")
        require(self.audit is None or self.audit > 0, f"--audit needs 1 or more trials, got {self.audit}")
        require(self.use_ray or not self.address, "--no-ray and --address exclude each other")

    @property
    def extra_trainings(self) -> int:
        """At most, after the search."""
        return (self.confirm or 0) * (FINALISTS + 1) + (self.audit or 0)

    def confirm_command(self, out: str) -> str:
        if self.typed is None:
            return f"the same sweep.run(...) with out={out!r} and confirm={CONFIRMING_SEEDS}"
        return retyped(
            "tune", self.typed, {"--out": out, "--confirm": str(CONFIRMING_SEEDS), "--time-budget": None}
        )

    def resume_command(self, out: str) -> str:
        if self.typed is None:
            return f"the same sweep.run(...) with out={out!r}"
        return retyped("tune", self.typed, {"--out": out})

    def pack_size(self, scaling: ScalingConfig, has_gpu: bool) -> int | None:
        """None leaves it to the workers. Without Ray, all trials on the GPU form one pack."""
        if scaling.trials_per_worker != "auto":
            return min(scaling.pack_size, self.concurrency or scaling.pack_size)
        return (
            min(self.concurrency, LARGEST_PACK) if self.concurrency and has_gpu and not self.use_ray else None
        )


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
