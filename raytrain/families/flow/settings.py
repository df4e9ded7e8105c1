"""The flow family's `model.*` keys."""

from dataclasses import dataclass
from typing import Literal

from raytrain.toolkit import require, require_not_negative, require_positive

# The levels go from coarse to fine. Each has twice the height and width of the one before.
LEVELS = (0, 1, 2)


@dataclass
class FlowConfig:
    width: int = 16
    global_blocks: int = 9
    enhancer_blocks: int = 3
    padding: Literal["reflect", "replicate"] = "reflect"
    dropout: float = 0.0
    standardize: bool = False
    scaling_constants: Literal["data", "published"] = "data"

    def __post_init__(self) -> None:
        require_positive(self, "model", "width")
        require_not_negative(self, "model", "global_blocks", "enhancer_blocks")
        require(0 <= self.dropout < 1, f"model.dropout must be in [0, 1), got {self.dropout}")
