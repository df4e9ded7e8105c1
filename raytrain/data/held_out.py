"""The `data` keys of families that hold out shares of one file."""

from dataclasses import dataclass

from raytrain.config.schema import DataConfig, require_not_negative, require_positive
from raytrain.errors import require


@dataclass
class HeldOutConfig(DataConfig):
    """The shares of the data that go to validation and to testing."""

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
