"""Hyperparameter sweeps for PyTorch models on Ray Train and Ray Tune."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raytrain.families.base import Family
    from raytrain.results.model_folder import load
    from raytrain.search.sweep import Sweep

__all__ = ["Family", "Sweep", "load"]

_HOMES = {"Family": "families.base", "Sweep": "search.sweep", "load": "results.model_folder"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` needs no torch and `load` no Ray.
    if name in _HOMES:
        return getattr(import_module(f"raytrain.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'raytrain' has no attribute {name!r}")
