"""What a sweep needs of the thing that it sweeps. The driver and the search know nothing else of it."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from raytrain.config.schema import ScalingConfig, WandbConfig
from raytrain.config.trees import Tree
from raytrain.errors import Failure
from raytrain.messages import CheckRequest, WorkerRequest, WorkerResult
from raytrain.model.user_code import UserCode
from raytrain.state.spec import SweepSpec
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Trial
from raytrain.storage.downloads import download
from raytrain.storage.files import FileStore
from raytrain.storage.folder import Folder
from raytrain.storage.layout import ModelFiles

# Values by dotted key. A trial's are those that differ from the baseline's.
Values = dict[str, Any]


class PackFailure(Exception):
    """Something has happened to the trials of one process that would not have happened to each alone."""

    def __init__(self, reason: str, is_lasting: bool = False) -> None:
        """`is_lasting` if it would happen in a pack of any size."""
        super().__init__(reason)
        self.is_lasting = is_lasting


@dataclass(frozen=True)
class PreflightResult:
    """What is known of the baseline before any worker starts."""

    # The spec is that of a single run. A sweep adds its space and its search.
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
    # A key is mutated if its trials may clone each other.
    is_mutated: bool = False


@dataclass(frozen=True)
class Sizes:
    # The frozen tensors are stored once, and are no part of the other two.
    checkpoint_bytes: int
    weights_bytes: int
    frozen_bytes: int
    memory_bytes: int


@dataclass(frozen=True)
class Measurement:
    """What a trial costs on this machine. `gpus` counts the machine's, and is 0 if the trial uses none."""

    # The dry run prints these lines on what was measured.
    lines: list[str]
    # A whole training takes so long alone, and so long as its share of a full pack's time.
    seconds: float
    packed_seconds: float
    # A training that was cut off is not whole, and takes longer.
    is_whole: bool = True
    sizes: Sizes | None = None
    gpus: int = 0
    # A sweep chooses this size if the user leaves it open.
    best_pack_size: int = 1
    # A script that was cut off has taken this long from one report to the next. None if it made no report.
    report_seconds: float | None = None


class NodeFiles:
    """Where the driver's files lie on a worker's node. This class is for the driver's own machine."""

    def local_path(self, path: Path) -> Path | None:
        """None leaves the path as it is."""
        return None

    def code_root(self, code: UserCode) -> Path | None:
        return code.root

    def project_folder(self, original: Path, snapshot: Path) -> Path | None:
        """Where a script's folder lies, as it is in the snapshot. None on the driver's node."""
        return None

    def work_folder(self, name: str) -> Path:
        """A place on another node that lasts as long as any of its workers uses it."""
        raise NotImplementedError

    def with_store(self, action: Callable[[FileStore], Any], waits: bool = True) -> Any:
        """Have the host call this with the sweep's files, and give its value. A check gets None.

        Without `waits`, it gives whether the call has begun, which it does not while an earlier one lasts.
        """
        return None

    def download(self, paths: Iterable[Path]) -> None:
        download(paths)


@dataclass(frozen=True)
class Worker:
    """One of a trial's `size` workers. If they are several, they form torch's process group."""

    rank: int = 0
    size: int = 1
    device: str = "cpu"
    threads: int = 1
    files: NodeFiles = field(default_factory=NodeFiles)
    # The GPUs that Ray has given it, as CUDA_VISIBLE_DEVICES names them.
    gpu_ids: list[str] | None = None
    # This is --trial-timeout.
    timeout_seconds: float = math.inf

    @property
    def has_gpu(self) -> bool:
        return self.device != "cpu"


class Runner(Protocol):
    """Serves one stretch of one trial, in a child."""

    def work(self, request: WorkerRequest, result: WorkerResult) -> Iterator[None]:
        """Carry out a request. It yields wherever another trial of its pack may take a turn."""

    def release(self) -> None:
        """Give back what the trial holds."""


class Workload:
    """What the processes of a sweep's trials run. It is pickled for each, so it holds nothing that changes.

    A parent calls `load_code` and `load_data` to save its children the time. A runner must not rely on that.
    """

    # The module that imports the packages which every such trial needs.
    preload: str
    # Without these, `load_code` and `load_data` have nothing to do.
    runs_users_code = has_data = False
    # What an echoed trial prints also shows on the terminal, or in a Ray worker's log.
    is_echoed = False
    # A trial that is stopped may take this long to save, beyond a usual request.
    stop_seconds = 0.0

    def load_code(self, worker: Worker, config: Tree) -> None:
        """Import the user's code."""

    def load_data(self, worker: Worker, config: Tree) -> set[str]:
        """Gives the keys that the data depends on."""
        return set()

    def probe(self) -> None:
        """Do in small what a trial does on the CPU. It hangs or raises if the parent was not safe to fork."""

    def start_device(self, worker: Worker) -> None:
        """Each child calls this first."""

    def fork_error(self, failure: Failure) -> str | None:
        """If `start_device` has failed because of what the parent had done, the cause."""
        return None

    def can_share(self, worker: Worker) -> bool:
        """Whether the trials of a pack may begin in one process. Their runners prove that they may stay."""
        return False

    def runner(self, worker: Worker) -> Runner:
        raise NotImplementedError


class Checker(Protocol):
    """Runs a trainable's checks before its job begins, each in a child."""

    # On a cluster, the trials run on other machines than the driver.
    is_on_cluster: bool

    def answer(self, trainable: "Trainable", request: CheckRequest, on_worker: bool = False) -> WorkerResult:
        """From this machine, unless it is asked for a worker of the cluster. Raises `RunError`."""


class Trainable(Protocol):
    """Something that can be trained with other values, and reports scores as it goes."""

    # A script's keys mean nothing to raytrain, so the search gives none of them a special role.
    is_script: bool
    # With checkpoints, a trial can pause, and its weights can be scored again.
    has_checkpoints: bool
    # A trial that keeps its progress goes on from where it was paused, and any other from its start.
    keeps_progress: bool
    # The check is needed where the user's code may hold state that a checkpoint lacks.
    needs_pause_check: bool
    # With a baseline, the first trial runs the user's own values.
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

    def shrunk(self, params: Values, proxy: Values) -> Values:
        """As `resolve`, for a trial that the proxy's values make cheaper."""

    def proxy_run(self, proxy: Values) -> PreflightResult:
        """Check the baseline as this proxy, after `preflight`. Raises `InputError`."""

    def value_of(self, key: str, values: Values) -> Any:
        """What `key` is in a trial with these values, also where a default supplies it."""

    def warmup_steps(self, values: Values) -> int:
        """Until this step, a trial's scores say too little to stop it."""

    def preflight(self) -> PreflightResult:
        """Check the baseline. Raises `InputError`. The methods below come after it."""

    def check_trials(self, samples: Sequence[Values], keys: Mapping[str, SweptKey], first_rung: int) -> None:
        """Refuse or warn of trials like these."""

    def check_options(self, spec: SweepSpec, confirm: bool, refine_ema: bool) -> None:
        """Refuse or warn of flags that do not suit it."""

    def measure(self, segment: ConfigSegment, pack_size: int) -> Measurement:
        """Try such a trial on this machine."""

    def has_changed(self, spec: SweepSpec) -> bool:
        """Whether trials may have run other code than `spec` stands for."""

    def conflicts(self, old: SweepSpec, new: SweepSpec) -> list[str]:
        """The changes of settings since `old` that would make scores incomparable."""

    def staged(self, folder: Folder | None) -> AbstractContextManager[None]:
        """Holds what the trials of a sweep in this folder need, for as long as they run."""

    def workload(self) -> Workload: ...

    def local_device(self) -> str | None:
        """Where trials train on this machine. None if they find their devices by themselves."""

    def export(self, config: Tree, summary: dict[str, Any]) -> ModelFiles:
        """What `best/` holds besides the trial's weights."""

    def places(self, state: SweepState, trial: Trial, folder: Folder) -> list[str]:
        """The lines that tell where the winner's files are."""

    def rerun_files(self, state: SweepState, trial: Trial) -> dict[str, bytes]:
        """The files with which the trial can be run again by itself, from its start."""
