"""DPPO's checkpoints. They have this network's own names, and no setting."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

from raytrain.toolkit import (
    load_renamed,
    read_checkpoint,
    renamed_state_dict,
    require_settings,
    state_dict_in,
)

from .settings import PolicyConfig

_LAYERS = "network.mlp_mean.layers."


def load(network: nn.Module, settings: PolicyConfig, path: Path, weights: str) -> int:
    """Gives the checkpoint's epoch."""
    content = read_checkpoint(path)
    stored = state_dict_in(content, path, "ema" if weights == "ema" else "model")
    sizes = {name: len(tensor) for name, tensor in stored.items() if name.endswith(".weight")}
    needed: dict[str, Any] = {}
    if f"{_LAYERS}0.weight" in sizes:
        needed = {"width": sizes[f"{_LAYERS}0.weight"], "blocks": sum(".l1." in name for name in sizes)}
        needed["time_features"] = sizes.get("network.time_embedding.3.weight")
        needed["observation_widths"] = [size for name, size in sizes.items() if ".cond_mlp." in name]
        needed["layer_norm"] = any(".norm1." in name for name in sizes)
    require_settings(path, needed, settings)
    load_renamed(
        network, stored, _names(network), path, "model.chunk_steps, model.history_steps and data.path"
    )
    logging.getLogger("raytrain").warning(
        f"{path.name} records no settings, so check that it was trained with model.activation="
        f"{settings.activation}, model.denoising_steps={settings.denoising_steps} "
        f"and model.target={settings.target}"
    )
    return content.get("epoch", 1)


def write(network: nn.Module, out: Path, epoch: int) -> None:
    (out / "checkpoint").mkdir(exist_ok=True)
    weights = renamed_state_dict(network, _names(network))
    torch.save({"epoch": epoch, "model": weights, "ema": weights}, out / f"checkpoint/state_{epoch}.pt")


def _names(network: nn.Module) -> dict[str, str]:
    return {name: f"network.{name}" for name in network.state_dict()}
