"""SAE-RL's checkpoints: a state dict, with the config from which that program builds the network."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, product
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import nn

from raytrain.toolkit import (
    InputError,
    load_renamed,
    read_checkpoint,
    renamed_state_dict,
    require,
    require_settings,
    state_dict_in,
)

from .networks import with_published_sizes
from .settings import KeypointsConfig

_CLASSES = {"keynet": "KeyNet", "basic": "Basic", "dsae": "DSAE"}
_STD, _TEMPERATURE = "decoder.gaussian_sampling.std", "encoder.spatial_softargmax.spatial_softmax.temperature"
# raytrain learns the logarithm of the first two.
_SINGLE = {
    "decoder.layers.0.std.log": _STD,
    "encoder.temperature.log": _TEMPERATURE,
    "decoder.background": "decoder.background_bias.bias",
}
_WHO = "the published program"


def load(model: nn.Module, settings: KeypointsConfig, path: Path, weights: str) -> dict[str, Any]:
    require(weights == "raw", f"{path} has no average: convert it with --weights raw")
    content, settings = read_checkpoint(path), with_published_sizes(settings)
    stored = state_dict_in(content, path, "model_state_dict")
    try:
        require_settings(path, _needed_by(content["cfg"], path), settings)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path}: expected the program's config under 'cfg', but it lacks {error}"
        ) from error
    for name in stored.keys() & {_STD, _TEMPERATURE}:
        # Only the square of the width is used.
        require(name == _STD or stored[name] > 0, f"{path}: this family needs a temperature above 0")
        stored[name] = stored[name].abs().log().squeeze()
    load_renamed(model, stored, _names(model, settings), path, "that the frames have 3 channels")
    return {"epoch": content.get("epoch", 0) + 1}


def write(model: nn.Module, settings: KeypointsConfig, out: Path, epochs: int, lr: float) -> None:
    settings = with_published_sizes(settings)
    stored = renamed_state_dict(model, _names(model, settings))
    stored |= {name: stored[name].exp()[None] for name in stored.keys() & {_STD, _TEMPERATURE}}
    channels = len(model.get_buffer("encoder.offset"))
    require(channels == 3, f"{_WHO} needs frames with 3 channels, but data.path has {channels}")
    encoder, decoder = _their_settings(settings)
    name = _CLASSES[settings.architecture]
    parts = {
        part: {"id": settings.architecture, "class_name": f"{part.title()}{name}", "settings": values}
        for part, values in (("encoder", encoder), ("decoder", decoder))
    }
    config = {"model": parts, "dataset": {"target_shape": [channels, *settings.output_pixels]}}
    content = {
        "epoch": epochs - 1,
        "model_state_dict": stored,
        "optimizer_state_dict": torch.optim.Adam(model.parameters(), lr).state_dict(),
        "cfg": OmegaConf.create(config),
    }
    torch.save(content, out / "checkpoint_final.pth")


def _needed_by(config: dict[str, Any], path: Path) -> dict[str, Any]:
    names = [
        config["model"][part]["class_name"].removeprefix(part.title()) for part in ("encoder", "decoder")
    ]
    require(
        names[0] == names[1],
        f"{path}: this family cannot join the encoder {names[0]} to the decoder {names[1]}",
    )
    encoder, decoder = (config["model"][part]["settings"] for part in ("encoder", "decoder"))
    architecture = names[0].lower()
    fixed = {"limit_gaussian_std": None, "share_gaussian_std": True, "batch_norm": True}
    for key, value in (fixed | {"train_softmax_temperature": architecture == "dsae"}).items():
        for found in (encoder.get(key, value), decoder.get(key, value)):
            require(
                found == value, f"{path}: this family's {architecture} has only {key}: {value}, not {found}"
            )
    needed = {"architecture": architecture, "keypoints": encoder["n_coordinates"]}
    needed |= {
        "output_pixels": config["dataset"]["target_shape"][1:],
        "background_bias": decoder["background_bias"],
    }
    if architecture == "keynet":
        needed |= _keynet_widths(encoder["n_filters"], decoder["n_filters"])
    else:
        needed["encoder_widths"] = encoder["out_channels"]
    if architecture != "dsae":
        needed |= {
            "temperature": encoder["softmax_temperature"],
            "learn_heatmap_std": decoder["train_gaussian_std"],
        }
        needed |= {} if decoder["train_gaussian_std"] else {"heatmap_std": decoder["gaussian_std"]}
        needed |= {"decoder_widths": decoder["out_channels"]} if architecture == "basic" else {}
    return needed


def _keynet_widths(encoder: int, decoder: int) -> dict[str, list[int]]:
    return {
        "encoder_widths": [encoder << n for n in range(4)],
        "decoder_widths": [decoder >> n for n in range(3)],
    }


def _their_settings(settings: KeypointsConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """The published settings of the encoder and of the decoder."""
    inner, outer = list(settings.encoder_widths or []), list(settings.decoder_widths or [])
    encoder: dict[str, Any] = {"n_coordinates": settings.keypoints, "batch_norm": True}
    encoder |= {
        "softmax_temperature": settings.temperature,
        "train_softmax_temperature": settings.architecture == "dsae",
    }
    decoder: dict[str, Any] = {"background_bias": settings.background_bias}
    if settings.architecture != "dsae":
        decoder |= {"gaussian_std": settings.heatmap_std, "train_gaussian_std": settings.learn_heatmap_std}
        decoder |= {"share_gaussian_std": True, "limit_gaussian_std": None, "batch_norm": True}
    if settings.architecture == "keynet":
        sides = [side + -side % 4 for side in settings.output_pixels]
        require_settings(_WHO, _keynet_widths(inner[0], outer[0]) | {"output_pixels": sides}, settings)
        encoder |= {"n_filters": inner[0], "kernel_sizes": [7, 3]}
        return encoder, decoder | {"n_filters": outer[0], "kernel_size": 3}
    published = with_published_sizes(replace(settings, encoder_widths=None, decoder_widths=None))
    for key in (
        ("encoder_widths", "decoder_widths") if settings.architecture == "basic" else ("encoder_widths",)
    ):
        stages = len(getattr(published, key))
        require(len(getattr(settings, key)) == stages, f"{_WHO} needs {stages} values in model.{key}")
    if settings.architecture == "dsae":
        return encoder | {
            "out_channels": inner,
            "kernel_sizes": [7, 5, 5],
            "imagenet_weights": False,
        }, decoder
    kernels = {"kernel_sizes": [3, 3, 3]}
    return encoder | {"out_channels": inner} | kernels, decoder | {"out_channels": outer} | kernels


def _names(model: nn.Module, settings: KeypointsConfig) -> dict[str, str]:
    """Both sides have their layers in the same order."""
    names = {own: theirs for own, theirs in _SINGLE.items() if own in model.state_dict()}
    for part in ("encoder", "decoder"):
        has_blocks = settings.architecture == "keynet" or (settings.architecture, part) == (
            "basic",
            "encoder",
        )
        numbered = _numbered_layers(has_blocks)
        for place, layer in model.get_submodule(f"{part}.layers").named_children():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
                is_last = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1)
                theirs = (
                    "dense"
                    if isinstance(layer, nn.Linear)
                    else "aggregate_conv"
                    if is_last
                    else next(numbered)
                )
                names |= {f"{part}.layers.{place}.{k}": f"{part}.{theirs}.{k}" for k in layer.state_dict()}
    return names


def _numbered_layers(has_blocks: bool) -> Iterator[str]:
    for number in count(1):
        if has_blocks:
            yield from (f"block{number}.{kind}{n}" for n, kind in product((1, 2), ("conv", "bn")))
        else:
            yield from (f"conv{number}", f"bn{number}")
