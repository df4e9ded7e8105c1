"""The pdmp family's `model.*` and `data.*` keys. Sizes default to the published ones for 2-D data."""

from dataclasses import dataclass, field
from typing import Literal

from raytrain import DataConfig
from raytrain.toolkit import import_extra, require, require_positive


@dataclass
class RatioConfig:
    width: int = 64
    blocks: int = 4
    time_features: int = 32

    def __post_init__(self) -> None:
        require_positive(self, "model.ratios", "width", "blocks", "time_features")


@dataclass
class FlowConfig:
    transforms: int = 4
    layers: int = 8
    width: int = 128
    embedding_width: int = 8
    embedding_layers: int = 3
    min_slope: float = 1e-4

    def __post_init__(self) -> None:
        require_positive(
            self,
            "model.flow",
            "transforms",
            "layers",
            "width",
            "embedding_width",
            "embedding_layers",
            "min_slope",
        )
        require(self.min_slope < 1, f"model.flow.min_slope must be below 1, got {self.min_slope}")


@dataclass
class VaeConfig:
    enabled: bool = False
    latents: int = 16
    width: int = 1280

    def __post_init__(self) -> None:
        require_positive(self, "model.vae", "latents", "width")


@dataclass
class SamplerConfig:
    steps: int = 100
    count: int = 10_000

    def __post_init__(self) -> None:
        require_positive(self, "model.sampler", "steps", "count")


@dataclass
class PdmpConfig:
    process: Literal["zigzag", "rhmc", "bps", "diffusion"] = "zigzag"
    horizon: float = 10.0
    refresh_rate: float = 1.0
    standardize: bool = True
    eval_samples: int = 10_000
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    ratios: RatioConfig = field(default_factory=RatioConfig)
    flow: FlowConfig = field(default_factory=FlowConfig)
    vae: VaeConfig = field(default_factory=VaeConfig)

    def __post_init__(self) -> None:
        require_positive(self, "model", "horizon", "refresh_rate", "eval_samples")
        if self.process in ("zigzag", "diffusion"):
            require(
                not self.vae.enabled, f"model.vae.enabled needs model.process=rhmc or bps, got {self.process}"
            )
        else:
            # The import is tried here, so that a missing package is named before Ray starts.
            import_extra("zuko", "zuko")


@dataclass
class PdmpDataConfig(DataConfig):
    columns: list[str] | None = None
    decimal: Literal["point", "comma"] | None = None
    drop_missing: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.columns is None or 0 < len(self.columns) == len(set(self.columns)),
            f"data.columns must name one column or more, each once, got {self.columns}",
        )
        for name in ("columns", "decimal"):
            require(self.path or getattr(self, name) is None, f"data.{name} needs data.path")
