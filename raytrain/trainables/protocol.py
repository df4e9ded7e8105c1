"""What a sweep needs of the thing that it sweeps. The driver and the search know nothing else of it."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from raytrain.config.schema import ScalingConfig, WandbConfig
from raytrain.model.user_code import UserCode
from raytrain.state.export import ModelFiles
from raytrain.state.messages import CheckRequest, Request, WorkerResult
from raytrain.state.sweep_state import SweepSpec, SweepState
from raytrain.state.trial import Trial

# Values by dotted key. A trial's are those that differ from the baseline's.
Values = dict[str, Any]
# A request under way. It pauses wherever another trial of its worker may take a turn.
Turns = Generator[None, None, WorkerResult]


class PackFailure(Exception):
    """Something has happened to a worker's trials that would not have happened to each alone."""

    def __init__(self, reason: str, is_lasting: bool = False, has_broken_gpu: bool = False) -> None:
        """`is_lasting` if it would happen in a pack of any size."""
        super().__init__(reason)
        self.is_lasting, self.has_broken_gpu = is_lasting, has_broken_gpu


@dataclass(frozen=True)
class PreflightResult:
    """What is known of the baseline before any worker starts."""

    # As for a single run. A sweep adds its space and its search.
    spec: SweepSpec
    total_steps: int
    eval_every_steps: int
    code: UserCode = field(default_factory=UserCode)
    data_checksum: str | None = None

    @property
    def evaluations(self) -> int:
        return math.ceil(self.total_steps / self.eval_every_steps)


@dataclass(frozen=True)
class SweptKey:
    """Trials that differ only in one key, and in what follows from it."""

    trials: list[Values]
    # Whether they may clone each other.
    is_mutated: bool = False


@dataclass(frozen=True)
class Measurement:
    """What a trial costs on this machine. `gpus` counts the machine's, and is 0 if the trial uses none."""

    step_seconds: float
    evaluation_seconds: float
    # The frozen tensors are stored once, and are no part of the other two.
    checkpoint_bytes: int
    weights_bytes: int
    frozen_bytes: int
    memory_bytes: int
    parameter_count: int
    gpus: int
    # A trial's share of the time in which each of a full pack does a step.
    packed_step_seconds: float
    # What a sweep chooses if the size is left open.
    best_pack_size: int = 1
    is_captured: bool = False


class NodeFiles(Protocol):
    """Where the driver's files lie on a worker's node."""

    def local_path(self, path: Path) -> Path | None:
        """None if the driver has no file there."""

    def code_root(self, code: UserCode) -> Path: ...

    def project_folder(self, path: Path) -> Path:
        """Where a script's folder lies."""


@dataclass(frozen=True)
class Worker:
    """One of a trial's `size` workers. If they are several, they form torch's process group."""

    rank: int = 0
    size: int = 1
    device: str = "cpu"
    threads: int = 1
    # None in the driver's own process.
    files: NodeFiles | None = None
    # The GPUs that Ray has given it, as CUDA_VISIBLE_DEVICES names them.
    gpu_ids: list[str] | None = None


class Runner(Protocol):
    """Serves one slot."""

    def turns(self, request: Request) -> Turns:
        """Carry out a request. A trial's exception is part of the result. Raises `PackFailure`."""

    def release(self) -> None:
        """Give back what the last trial holds."""


class Checker(Protocol):
    """A worker that a trainable may ask before its job begins."""

    # If not, the worker runs on this machine.
    is_on_cluster: bool

    def answer(self, trainable: "Trainable", request: CheckRequest) -> Any:
        """What the check returns. Raises `InputError` and `RunError`."""


@runtime_checkable
class Measurable(Protocol):
    """A trainable whose steps can be timed one by one."""

    def measure(self, values: Values) -> Measurement: ...


class Trainable(Protocol):
    """Something that can be trained with other values, and reports scores as it goes."""

    # A script runs in a process of its own. It cannot pause, and its length is known only at its end.
    is_script: bool
    # Whether the first trial runs the user's own values.
    has_baseline: bool
    # Every setting of the baseline, `seed` among them.
    baseline: Values
    # The keys and sections that cannot be swept, and the keys whose values follow from others.
    fixed_keys: list[str]
    derived_keys: list[str]
    scaling: ScalingConfig
    wandb: WandbConfig

    def resolve(self, params: Values) -> Values:
        """Every setting of a trial with these swept values. Raises `InputError`."""

    def value_of(self, key: str, values: Values) -> Any:
        """What `key` is in a trial with these values, also where a default supplies it."""

    def warmup_steps(self, values: Values) -> int:
        """Until this step, a trial's scores say too little to stop it."""

    def preflight(self) -> PreflightResult:
        """Check the baseline. Raises `InputError`. The methods below come after it."""

    def check_trials(self, samples: Sequence[Values], keys: Mapping[str, SweptKey], first_rung: int) -> None:
        """Refuse or warn of trials like these."""

    def conflicts(self, old: SweepSpec, new: SweepSpec) -> list[str]:
        """The changes of settings since `old` that would make scores incomparable."""

    def local_runner(self) -> Runner: ...

    def remote_runner(self) -> Callable[[Worker], Runner]:
        """A function that is pickled, and makes the runner of each slot of a worker."""

    def export(self, state: SweepState, trial: Trial) -> ModelFiles:
        """What `best/` holds besides the trial's weights."""

    def rerun_files(self, state: SweepState, trial: Trial) -> dict[str, bytes]:
        """The files with which the trial can be run again by itself, from its start."""
