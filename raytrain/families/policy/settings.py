"""The policy family's `model.*` and `data.*` keys."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from raytrain import DataConfig
from raytrain.toolkit import HeldOutDataConfig, require, require_not_negative, require_positive

from .normalization import NORMALIZATION_FILE

NUMPY_SUFFIXES = (".npy", ".npz")


@dataclass
class RolloutConfig:
    # Unset means the pendulum with the embedded data, and no rollouts with any other.
    env: str | None = None
    episodes: int = 10
    max_steps: int | None = None
    executed_steps: int | None = None
    success_reward: float | None = None

    def __post_init__(self) -> None:
        require_not_negative(self, "model.rollout", "episodes")
        require_positive(self, "model.rollout", "max_steps", "executed_steps")


@dataclass
class SamplerConfig:
    """The ancestral sampler has no use for `steps`."""

    name: Literal["ddim", "ancestral"] = "ancestral"
    # Unset means every denoising step.
    steps: int | None = None


@dataclass
class PolicyConfig:
    chunk_steps: int = 4
    history_steps: int = 1
    width: int = 512
    blocks: int = 1
    time_features: int = 16
    observation_widths: list[int] = field(default_factory=list)
    activation: Literal["relu", "mish"] = "relu"
    layer_norm: bool = False
    target: Literal["noise", "actions"] = "noise"
    denoising_steps: int = 20
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)

    def __post_init__(self) -> None:
        require_positive(self, "model", "chunk_steps", "history_steps", "width", "blocks")
        require_positive(self, "model", "denoising_steps")
        require(
            self.time_features >= 4 and self.time_features % 2 == 0,
            f"model.time_features must be even and at least 4, got {self.time_features}",
        )
        require(
            all(width > 0 for width in self.observation_widths),
            f"model.observation_widths must be above 0, got {self.observation_widths}",
        )
        steps = self.sampler.steps
        # Otherwise the evenly strided times would stop short of the noisy end.
        require(
            steps is None or self.sampler.name != "ddim" or (steps > 1 and self.denoising_steps % steps == 0),
            "model.sampler.steps must be at least 2 and divide model.denoising_steps "
            f"({self.denoising_steps}), got {steps}",
        )
        require(
            (self.rollout.executed_steps or 0) <= self.chunk_steps,
            f"model.rollout.executed_steps must be at most model.chunk_steps ({self.chunk_steps}), "
            f"got {self.rollout.executed_steps}",
        )


@dataclass
class PolicyDataConfig(HeldOutDataConfig):
    normalize: bool = False
    normalization_path: Path | None = None
    max_trajectories: int | None = None

    def __post_init__(self) -> None:
        # A share of 0, the published one, is scored on the training trajectories.
        HeldOutDataConfig(
            val_fraction=self.val_fraction or sys.float_info.min, test_fraction=self.test_fraction
        )
        DataConfig.__post_init__(self)
        require(self.path or not self.normalize, "data.normalize needs data.path")
        require_positive(self, "data", "max_trajectories")

    def implied_paths(self) -> dict[str, Path]:
        # Only the name is used, since a worker asks before it has the files. A folder holds its own limits.
        if self.path and self.path.suffix.lower() in NUMPY_SUFFIXES and not self.normalization_path:
            return {"normalization_path": self.path.with_name(NORMALIZATION_FILE)}
        return {}
