"""The `model` and `data` sections of a diffusion config."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from raytrain import DataConfig
from raytrain.toolkit import InputError, require, require_positive

from .process import LEVELS

_SPLITS = ("train", "val", "test")


def listed(paths: Path | list[Path] | None) -> list[Path]:
    return [paths] if isinstance(paths, Path) else paths or []


@dataclass
class SamplerConfig:
    """The ancestral sampler has no use for `steps` and `eta`."""

    name: Literal["ddim", "ancestral"] = "ddim"
    steps: int = 400
    eta: float = 0.95
    count: int = 16

    def __post_init__(self) -> None:
        require(2 <= self.steps <= LEVELS, f"model.sampler.steps must be 2 to {LEVELS}, got {self.steps}")
        require(0 <= self.eta <= 1, f"model.sampler.eta must be 0 to 1, got {self.eta}")
        require_positive(self, "model.sampler", "count")


@dataclass
class DiffusionConfig:
    width: int = 32
    multipliers: list[int] = field(default_factory=lambda: [1, 2, 2, 2])
    blocks_per_level: int = 4
    norm_groups: int = 32
    dropout: float = 0.0
    patch_pixels: int = 1
    position_map: bool = False
    target: Literal["noise", "image"] = "noise"
    standardize: bool = True
    eval_min_draws: int = 1000
    sampler: SamplerConfig = field(default_factory=SamplerConfig)

    def __post_init__(self) -> None:
        require_positive(self, "model", "width", "blocks_per_level", "norm_groups", "patch_pixels")
        require_positive(self, "model", "eval_min_draws")
        require(
            self.multipliers and min(self.multipliers) > 0,
            f"model.multipliers must list a number above 0 for each level, got {self.multipliers}",
        )
        require(
            self.width % 2 == 0 and self.width % self.norm_groups == 0,
            f"model.width must be even and a multiple of model.norm_groups ({self.norm_groups}), "
            f"got {self.width}",
        )
        require(0 <= self.dropout < 1, f"model.dropout must be at least 0 and below 1, got {self.dropout}")

    @property
    def min_side_pixels(self) -> int:
        """The shortest side that leaves a pixel at the deepest level."""
        return self.patch_pixels * (2 ** (len(self.multipliers) - 1) - 1) + 1


@dataclass
class DiffusionDataConfig(DataConfig):
    path: Path | list[Path] | None = None  # type: ignore[assignment]
    val_path: Path | list[Path] | None = None
    test_path: Path | list[Path] | None = None
    sensitivity_path: Path | list[Path] | None = None
    key: str | None = None
    channels_last: bool | None = None
    as_complex: bool = False
    max_side_pixels: int | None = None
    rescale: list[float] = field(default_factory=lambda: [1.0])
    rescale_interval: tuple[float, float] | None = None
    name_filters: dict[str, str] | None = None
    views: list[str] | None = None
    transposed_views: list[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "data", "max_side_pixels")
        require(
            self.rescale and min(self.rescale) > 0,
            f"data.rescale must list factors above 0, got {self.rescale}",
        )
        if self.rescale_interval:
            low, high = self.rescale_interval
            require(0 < low <= high, f"data.rescale_interval needs 0 < low <= high, got {[low, high]}")
            require(self.rescale == [1.0], "set only one of data.rescale and data.rescale_interval")
        for split, pattern in (self.name_filters or {}).items():
            require(split in _SPLITS, f"data.name_filters has the keys {', '.join(_SPLITS)}, got '{split}'")
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(f"data.name_filters.{split} is no regular expression: {error}") from error
        require(
            self.views is None or (len(self.views) == len(set(filter(None, self.views))) == 3),
            f"data.views must name the three axes of a scan, as in [sag,cor,ax], got {self.views}",
        )
        for view in self.transposed_views or []:
            require(view in (self.views or []), f"data.transposed_views has '{view}', which data.views lacks")
        for name in ("val_path", "test_path", "sensitivity_path", "key", "name_filters", "views"):
            require(self.path or getattr(self, name) is None, f"data.{name} needs data.path")
        require(
            self.key is None or self.sensitivity_path is None,
            "set only one of data.key (a stored image) and data.sensitivity_path (coil combination)",
        )
