"""Hyperparameter sweeps for training scripts and PyTorch models on Ray Train and Ray Tune."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain.config.schema import DataConfig
    from raytrain.driver.sweep import Sweep
    from raytrain.model.family import Family
    from raytrain.model.folder import load
    from raytrain.recording import log
    from raytrain.reporting.results import results

__all__ = ["DataConfig", "Family", "Sweep", "load", "log", "results"]

_HOMES = {
    "DataConfig": "config.schema",
    "Family": "model.family",
    "Sweep": "driver.sweep",
    "load": "model.folder",
    "log": "recording",
    "results": "reporting.results",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` needs no torch and `load` no Ray.
    if name in _HOMES:
        return getattr(import_module(f"raytrain.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
