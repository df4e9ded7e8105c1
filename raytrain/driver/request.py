"""What one command asks for, and what its output folder already holds."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from raytrain.config.paths import refuse_job_folder
from raytrain.config.schema import LARGEST_PACK
from raytrain.driver.proxies import check_listing
from raytrain.errors import InputError, require
from raytrain.formatting import retyped
from raytrain.state.findings import CONFIRMING_SEEDS
from raytrain.state.spec import SweepSpec, WarmStart
from raytrain.state.state_file import has_state, read_state
from raytrain.state.sweep_state import FINALISTS, SweepState
from raytrain.storage.folder import Folder
from raytrain.storage.layout import is_foreign
from raytrain.trainables.protocol import Trainable, Values

# Each seed and each slot is set up before any training, so a count that was mistyped would never end.
_MOST = {"confirm": 1000, "concurrency": 10_000, "audit": 10**9, "trials": 10**9}
_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+\.?\d*|\.\d+)\s*(min|[smhd])\s*"


@dataclass(frozen=True)
class Request:
    """Each flag of `tune` and `train` under its own name, which is also its keyword in `Sweep.run`."""

    out: str | Path | None = None
    overrides: Values = field(default_factory=dict)
    dry_run: bool = False
    # These flags replace the `Sweep`'s own arguments.
    config: str | Path | None = None
    trials: int | None = None
    scheduler: Any = None
    search: Any = None
    warm_start: str | Path | WarmStart | None = None
    proxies: Sequence[Mapping[str, Any]] | None = None
    target: float | None = None
    train_baseline: bool | None = None
    # These flags say where trials run, and for how long.
    address: str | None = None
    no_ray: bool = False
    concurrency: int | None = None
    time_budget: str | float | None = None
    trial_timeout: str | float | None = None
    # These flags say what a resume may do.
    retry_failed: bool = False
    accept_changes: bool = False
    # These flags add work after the search.
    audit: int | None = None
    confirm: int | None = None
    refine_ema: bool = False
    # The arguments of `tune` as they were typed. None in a program.
    command_line: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, most in _MOST.items():
            given = getattr(self, name)
            is_count = given is None or isinstance(given, Integral)
            require(is_count, f"{name} must be a whole number, got {given!r:.60}")
            require(given is None or given <= most, f"--{name} can be at most {most:,}, got {given!s:.60}")
        check_listing([] if self.proxies is None else self.proxies)
        target, is_number = self.target, isinstance(self.target, Real) and not isinstance(self.target, bool)
        is_score = target is None or (is_number and math.isfinite(target))
        require(is_score, f"target must be a finite number, got {target!r:.60}")
        is_switch = isinstance(self.train_baseline, bool | None)
        require(is_switch, f"train_baseline must be True or False, got {self.train_baseline!r:.60}")
        if not self.dry_run:
            refuse_job_folder(self.out or ".")
        count, seeds = self.concurrency, self.confirm
        require(count is None or count > 0, f"--concurrency must be 1 or more, got {count}")
        require(seeds is None or seeds > 1, f"--confirm needs 2 or more seeds for an interval, got {seeds}")
        require(self.audit is None or self.audit > 0, f"--audit needs 1 or more trials, got {self.audit}")
        require(not (self.no_ray and self.address), "--no-ray and --address exclude each other")
        require(self.budget_seconds > 0, f"--time-budget must be above 0, got {self.time_budget}")
        require(self.timeout_seconds > 0, f"--trial-timeout must be above 0, got {self.trial_timeout}")

    @property
    def budget_seconds(self) -> float:
        return seconds_in(self.time_budget, "--time-budget")

    @property
    def timeout_seconds(self) -> float:
        return seconds_in(self.trial_timeout, "--trial-timeout")

    @cached_property
    def stored(self) -> SweepState | None:
        """The sweep in the output folder, read without its lock. Refuses a folder with anything else."""
        if not self.out:
            return None
        folder = Folder(self.out)
        try:
            require(not folder.is_file(), f"--out must be a folder, but {folder} is a file")
            if has_state(folder):
                return read_state(folder, is_quiet=True)
            found = folder.names()
            names = [name for name in found if is_foreign(name, found)]
        except OSError as error:
            raise InputError(f"cannot use {folder}: {error}") from error
        require(not names, f"{folder} holds files that are not a sweep's, such as {min(names, default='')}")
        return None

    @property
    def stored_spec(self) -> SweepSpec | None:
        return self.stored.spec if self.stored else None

    @property
    def trains_baseline(self) -> bool:
        """By default, a resume keeps what its sweep began with."""
        if self.train_baseline is None:
            return self.stored.spec.train_baseline if self.stored else True
        return self.train_baseline

    @property
    def extra_trainings(self) -> int:
        """The most that can follow the search."""
        return (self.confirm or 0) * (FINALISTS + 1) + (self.audit or 0)

    def confirm_command(self, out: str) -> str:
        if self.command_line is None:
            return f"the same sweep.run(...) with out={out!r} and confirm={CONFIRMING_SEEDS}"
        flags = {"--out": out, "--confirm": str(CONFIRMING_SEEDS), "--time-budget": None}
        return retyped("tune", self.command_line, flags)

    def resume_command(self, out: str) -> str:
        if self.command_line is None:
            return f"the same sweep.run(...) with out={out!r}"
        return retyped("tune", self.command_line, {"--out": out})

    def pack_size(self, trainable: Trainable) -> int | None:
        """None leaves the size to the workers. Without Ray, all trials on the GPU form one pack."""
        has_gpu, scaling = self.no_ray and trainable.local_device() not in (None, "cpu"), trainable.scaling
        if scaling.trials_per_worker != "auto":
            return min(scaling.pack_size, self.concurrency or scaling.pack_size)
        return min(self.concurrency, LARGEST_PACK) if self.concurrency and has_gpu else None


def seconds_in(duration: str | float | None, flag: str) -> float:
    """From a number of seconds, or from text such as 90s, 2h or 1h30m. None stands for no limit."""
    if not isinstance(duration, str):
        return math.inf if duration is None else duration
    is_valid = re.fullmatch(f"({_DURATION_PART})+", duration)
    require(is_valid, f"{flag} needs a unit, as in 90s, 45m or 2h; got '{duration}'")
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(_DURATION_PART, duration))
