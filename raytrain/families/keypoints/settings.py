"""The `model` and `data` sections of a keypoints config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from raytrain.toolkit import HeldOutDataConfig, require, require_not_negative, require_positive


@dataclass
class KeypointsConfig:
    architecture: Literal["keynet", "basic", "dsae"] = "keynet"
    # These three, when unset, take the architecture's published values.
    keypoints: int | None = None
    encoder_widths: list[int] | None = None
    decoder_widths: list[int] | None = None
    output_pixels: tuple[int, int] = (64, 64)
    temperature: float = 1.0
    heatmap_std: float = 0.1
    learn_heatmap_std: bool = False
    background_bias: bool = False
    subtract_mean: bool = False
    input_noise_std: float = 0.001

    def __post_init__(self) -> None:
        require_positive(self, "model", "keypoints", "temperature", "heatmap_std")
        require_not_negative(self, "model", "input_noise_std")
        for name in ("encoder_widths", "decoder_widths"):
            widths = getattr(self, name)
            require(
                widths is None or min(widths, default=0) > 0,
                f"model.{name} must list one or more widths above 0, got {widths}",
            )
        require(
            min(self.output_pixels) >= 2,
            f"model.output_pixels must be at least 2 by 2, got {list(self.output_pixels)}",
        )


@dataclass
class KeypointsDataConfig(HeldOutDataConfig):
    val_fraction: float = 0.25
    test_fraction: float = 0.25
    max_memory_gb: float = 2.0
    max_side_pixels: int | None = None
    sites_path: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "data", "max_memory_gb")
        require_positive(self, "data", "max_side_pixels")
