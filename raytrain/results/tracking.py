"""Weights & Biases."""

from raytrain.config.schema import WandbConfig
from raytrain.results.record import Record
from raytrain.results.storage import Folder


def check_tracking(config: WandbConfig) -> None:
    """Refuse settings that cannot work, before the first trial."""


class Tracker:
    def __init__(self, config: WandbConfig, folder: Folder, record: Record) -> None:
        self.is_on = False

    def update(self, record: Record) -> None:
        """Called from the archive's thread with each snapshot that has been saved."""

    def close(self) -> None:
        """Called once, after the last save."""
