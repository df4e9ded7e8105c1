"""The config keys, with their types, defaults and valid ranges. Those of `optim` are in `optim.py`."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from raytrain.config.optim import OptimConfig
from raytrain.config.ranges import require_not_negative, require_positive
from raytrain.config.typed import IF_SET
from raytrain.errors import require

DECAY, CHANGES = "ema.decay", "train.changes"
LENGTHS = ("train.steps", "train.epochs")
# A pack has at most 32 trials, since a GPU takes work from at most 32 queues at once.
LARGEST_PACK = 32
# The timeout is long, since ranks wait through evaluations and copies of data. --trial-timeout ends a hang.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass
class DataConfig:
    """The `data` keys of every family. A family adds its own in a subclass."""

    path: Path | None = None
    cache: Path | None = None
    loader_workers: int = 0
    prefetch_batches: int = 2

    def __post_init__(self) -> None:
        require_not_negative(self, "data", "loader_workers")
        require_positive(self, "data", "prefetch_batches")


@dataclass
class HeldOutDataConfig(DataConfig):
    """Adds the fractions of the data that are held out for validation and for testing."""

    val_fraction: float = 0.1
    test_fraction: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "data", "val_fraction")
        require_not_negative(self, "data", "test_fraction")
        require(
            self.val_fraction + self.test_fraction < 1,
            "data.val_fraction and data.test_fraction must add up to less than 1, "
            f"got {self.val_fraction} and {self.test_fraction}",
        )


@dataclass
class Change:
    """Config values that apply once `step` steps are done."""

    step: int
    values: dict[str, Any]


@dataclass
class TrainConfig:
    steps: int | None = None
    epochs: int | None = None
    batch_size: int = 32
    micro_batches: int = 1
    max_batches_per_epoch: int | None = None
    drop_last: bool = False
    eval_every_steps: int | None = None
    eval_every_epochs: int | None = None
    checkpoint_every_steps: int | None = None
    figures_every_steps: int | None = None
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    init_from: Path | None = None
    changes: list[Change] = field(default_factory=list)
    init_parts: list[str] | None = None
    log_every_steps: int | None = None
    capture: Literal["auto", True, False] = "auto"
    keep_every_steps: int | None = None
    keep_every_epochs: int | None = None
    # What release 0.2 or an earlier one has stored gets this key, so that it goes on as it began.
    legacy: bool = False

    def __post_init__(self) -> None:
        require((self.steps is None) != (self.epochs is None), "set one of train.steps and train.epochs")
        require(
            self.eval_every_steps is None or self.eval_every_epochs is None,
            "set only one of train.eval_every_steps and train.eval_every_epochs",
        )
        require(
            self.keep_every_steps is None or self.keep_every_epochs is None,
            "set only one of train.keep_every_steps and train.keep_every_epochs",
        )
        require_positive(self, "train", "keep_every_steps", "keep_every_epochs")
        require_positive(self, "train", "steps", "epochs", "batch_size", "micro_batches")
        require_positive(self, "train", "max_batches_per_epoch", "eval_every_steps", "eval_every_epochs")
        require_positive(self, "train", "checkpoint_every_steps", "figures_every_steps", "log_every_steps")
        steps = [0, *(change.step for change in self.changes)]
        require(steps == sorted(set(steps)), f"the steps of train.changes must rise from 1, got {steps[1:]}")


@dataclass
class EmaConfig:
    decay: float | list[float] | None = None
    warmup: bool = True
    start_step: int = 0
    every_steps: int = 1
    on_cpu: bool = False
    start_epoch: int | None = None

    def __post_init__(self) -> None:
        for decay in self.decays:
            require(0 <= decay < 1, f"ema.decay must be at least 0 and below 1, got {decay}")
        require_not_negative(self, "ema", "start_step")
        require_positive(self, "ema", "every_steps", "start_epoch")
        require(
            not (self.start_step and self.start_epoch), "set only one of ema.start_step and ema.start_epoch"
        )

    @property
    def decays(self) -> list[float]:
        if self.decay is None:
            return []
        return sorted(set(self.decay)) if isinstance(self.decay, list) else [self.decay]

    def in_steps(self, epoch_steps: int) -> "EmaConfig":
        if not self.start_epoch:
            return self
        return replace(self, start_step=(self.start_epoch - 1) * epoch_steps, start_epoch=None)

    def decay_in_force(self, decay: float, updates: int) -> float:
        """The EMA's decay after `updates` updates. It is 0 before the start, which copies the weights."""
        count = updates // self.every_steps - self.start_step // self.every_steps
        if count <= 0:
            return 0.0
        return min(decay, (1 + count) / (10 + count)) if self.warmup else decay


@dataclass
class ShortenedEma(EmaConfig):
    """A proxy's averages. They keep the full size's decays as names, and span the same share of the run."""

    # One update stands for this many at full size.
    full_updates: float = 1.0

    def decay_in_force(self, decay: float, updates: int) -> float:
        return super().decay_in_force(decay**self.full_updates, updates)


@dataclass
class ProxyConfig:
    """How a proxy's trial relates to the full size, in whose terms its other keys stay."""

    # This is the full size's `model` section, by whose shapes the rates are scaled.
    model: Any = None
    # The full run has this many times as many steps, and as many epochs.
    step_ratio: float = 1.0
    epoch_ratio: float = 1.0
    # This numerator and denominator give the fraction of the run between two evaluations.
    eval_share: tuple[int, int] | None = None
    # The proxy sets these keys itself, so they count its own steps.
    own_keys: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_positive(self, "proxy_of", "step_ratio", "epoch_ratio")
        require(
            min(self.eval_share or [1]) > 0, f"proxy_of.eval_share must be above 0, got {self.eval_share}"
        )

    def ratio_for(self, unit: str) -> float:
        return {"steps": self.step_ratio, "epochs": self.epoch_ratio}.get(unit, 1)

    def shortened(self, ema: EmaConfig, epoch_steps: int) -> ShortenedEma:
        def divisor(key: str, ratio: float = self.step_ratio) -> float:
            return 1 if f"ema.{key}" in self.own_keys else ratio

        start = divisor("start_epoch", self.epoch_ratio) if ema.start_epoch else divisor("start_step")
        start_step = round(ema.in_steps(epoch_steps).start_step / start)
        every_steps = max(round(ema.every_steps / divisor("every_steps")), 1)
        full_updates = divisor("decay", self.step_ratio * every_steps / ema.every_steps)
        return ShortenedEma(ema.decay, ema.warmup, start_step, every_steps, ema.on_cpu, None, full_updates)


@dataclass
class NanConfig:
    policy: Literal["rollback", "reinit", "skip", "stop"] = "rollback"
    max_resets: int = 3

    def __post_init__(self) -> None:
        require_not_negative(self, "nan", "max_resets")


@dataclass
class ObjectiveConfig:
    """The metric to optimize. Without one, the family's own objective applies."""

    metric: str | None = None
    mode: Literal["min", "max"] | None = None

    def __post_init__(self) -> None:
        require((self.metric is None) == (self.mode is None), "set both objective.metric and objective.mode")


@dataclass
class ScalingConfig:
    workers: int = 1
    cpus_per_worker: float = 1.0
    # Without a value, each worker gets one GPU if the cluster has any.
    gpus_per_worker: float | None = None
    accelerator_type: str | None = None
    scale_batch: bool = False
    scale_lr: bool = False
    reduction: Literal["mean", "adasum"] = "mean"
    compression: Literal["fp16", "bf16"] | None = None
    predivide: float | None = None
    # A sweep waits this long for a cluster that has no room for any worker.
    wait_seconds: float = 1800.0
    reuse_workers: bool = True
    trials_per_worker: Literal["auto"] | int = "auto"

    @property
    def pack_size(self) -> int:
        """The number of trials per worker. With `auto`, a sweep starts at 1."""
        return 1 if self.trials_per_worker == "auto" else self.trials_per_worker

    @property
    def threads(self) -> int:
        return max(int(self.cpus_per_worker), 1)

    def __post_init__(self) -> None:
        require_positive(self, "scaling", "workers", "cpus_per_worker", "predivide", "wait_seconds")
        require_not_negative(self, "scaling", "gpus_per_worker")
        require(
            1 <= self.pack_size <= LARGEST_PACK,
            f"scaling.trials_per_worker must be auto or from 1 to {LARGEST_PACK}, got {self.pack_size}",
        )
        require(
            self.pack_size == 1 or (self.workers == 1 and self.reuse_workers),
            "scaling.trials_per_worker above 1 needs scaling.workers=1 and scaling.reuse_workers=true",
        )
        for name in ("cpus_per_worker", "gpus_per_worker"):
            amount = getattr(self, name) or 0
            require(amount < 1 or amount % 1 == 0, f"scaling.{name} must be whole or below 1, got {amount}")
        require(
            self.reduction == "mean" or self.predivide is None,
            "scaling.predivide has no meaning with scaling.reduction=adasum",
        )


@dataclass
class WandbConfig:
    # Without a mode, W&B is off unless a project is named.
    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    tags: list[str] = field(default_factory=list)


@dataclass
class Config:
    """A whole config, checked and with its defaults filled in."""

    family: str
    train: TrainConfig
    seed: int = 0
    # The family gives the schemas of `model` and `data`.
    model: Any = None
    data: Any = None
    optim: OptimConfig = field(default_factory=OptimConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    loss_weights: dict[str, float] = field(default_factory=dict)
    nan: NanConfig = field(default_factory=NanConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    scaling: ScalingConfig = field(default_factory=ScalingConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    proxy_of: ProxyConfig | None = field(default=None, metadata=IF_SET)

    def __post_init__(self) -> None:
        require(
            (self.scaling.gpus_per_worker or 0) <= 1,
            "a worker trains on one GPU: keep scaling.gpus_per_worker at 1 and raise scaling.workers",
        )
        require(self.seed >= 0, f"seed must be 0 or more, got {self.seed}")
        for term, weight in self.loss_weights.items():
            require(weight >= 0, f"loss_weights.{term} must be 0 or more, got {weight}")


@dataclass(frozen=True)
class EvaluationGrid:
    """The `train` section of a sweep's baseline, and the fraction of its run between two evaluations."""

    train: TrainConfig
    share: Fraction

    def share_for(self, config: Config) -> Fraction | None:
        """The baseline's fraction, if `config` has its length, so that batch sizes are compared evenly."""
        keys = ("steps", "epochs", "eval_every_steps", "eval_every_epochs")
        return (
            self.share
            if all(getattr(config.train, key) == getattr(self.train, key) for key in keys)
            else None
        )
