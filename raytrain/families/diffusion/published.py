"""The published program's checkpoints: a state dict, or an average as a list, beside Hydra's config."""

from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from raytrain.toolkit import (
    InputError,
    load_renamed,
    read_checkpoint,
    renamed_state_dict,
    require,
    require_settings,
    state_dict_in,
)

from .settings import DiffusionConfig
from .unet import CHANNELS_PER_HEAD, Attention, UNet

_HYDRA_CONFIG = Path(".hydra/config.yaml")
_NEEDED = {"norm_groups": 32, "patch_pixels": 1, "target": "noise", "position_map": False}
_SIZES = {"num_channels": "width", "channel_mult": "multipliers", "num_res_blocks": "blocks_per_level"}
# This network equals the published one with these switches.
_FIXED = {
    "attention_resolutions": "16",
    "learn_sigma": False,
    "use_scale_shift_norm": True,
    "resblock_updown": True,
    "num_head_channels": CHANNELS_PER_HEAD,
    "use_new_attention_order": False,
}
_WITHOUT_EFFECT = {"num_heads": 4, "num_heads_upsample": -1, "resamp_with_conv": True, "use_fp16": False}
_OUTER = {"embed_time.0": "time_embed.0", "embed_time.2": "time_embed.2", "stem": "input_blocks.0.0"}
_OUTER |= {"head.0": "out.0", "head.2": "out.2"}
_IN_BLOCK = {"norm_in": "in_layers.0", "conv_in": "in_layers.2", "modulation": "emb_layers.1"}
_IN_BLOCK |= {"norm_out": "out_layers.0", "conv_out": "out_layers.3", "shortcut": "skip_connection"}
_IN_ATTENTION = {"norm": "norm", "qkv": "qkv", "project": "proj_out"}


def load(unet: UNet, settings: DiffusionConfig, path: Path, weights: str) -> dict[str, Any]:
    content, names = read_checkpoint(path), _names(unet)
    require_settings(path, _NEEDED | _sizes_beside(path), settings)
    is_average = isinstance(content, dict) and "shadow_params" in content
    require(
        is_average == (weights == "ema"),
        f"{path} holds {'an average' if is_average else 'raw weights'}: "
        "--weights ema goes with ema_model*.pt, and --weights raw with the other files",
    )
    if is_average:
        in_order = dict(enumerate(names.values()))
        stored = {in_order.get(n, f"tensor {n}"): t for n, t in enumerate(content["shadow_params"])}
    else:
        stored = state_dict_in(content, path)
    own = {name: _converted(name, tensor, is_export=False) for name, tensor in stored.items()}
    load_renamed(unet, own, names, path, f"model.{', model.'.join(_SIZES.values())} and data.as_complex")
    return {"ema_decay": content["decay"], "step": content["num_updates"]} if is_average else {}


def write(unet: UNet, settings: DiffusionConfig, out: Path, notes: dict[str, Any]) -> None:
    require_settings("the published program", _NEEDED, settings)
    for attention in (module for module in unet.modules() if isinstance(module, Attention)):
        require(
            attention.qkv.in_features % CHANNELS_PER_HEAD == 0,
            f"the published program needs attention at widths that {CHANNELS_PER_HEAD} divides, "
            f"but model.width and model.multipliers give {attention.qkv.in_features}",
        )
    stored = {
        name: _converted(name, t, is_export=True)
        for name, t in renamed_state_dict(unet, _names(unet)).items()
    }
    average = {
        "decay": notes["ema_decay"] or 0.0,
        "num_updates": notes["step"],
        "shadow_params": [*stored.values()],
    }
    torch.save(stored, out / "last_model.pt")
    torch.save(average, out / "ema_model.pt")
    params = dict.fromkeys(["in_channels", "out_channels"], unet.stem.in_channels) | _FIXED | _WITHOUT_EFFECT
    params |= {theirs: getattr(settings, key) for theirs, key in _SIZES.items()}
    arch = {"name": "dense", "params": params | {"dropout": settings.dropout, "var_type": "fixedsmall"}}
    (out / _HYDRA_CONFIG).parent.mkdir()
    # The published loader reads the first key for raw weights, and its training writes the second.
    (out / _HYDRA_CONFIG).write_text(
        yaml.safe_dump({"arch": arch}) + yaml.safe_dump({"diffmodels": {"arch": arch}})
    )


def _sizes_beside(path: Path) -> dict[str, Any]:
    """The settings that the run's own config asks for, if that is there."""
    if not (file := path.parent / _HYDRA_CONFIG).is_file():
        return {}
    try:
        config = yaml.safe_load(file.read_bytes())
        arch = config.get("arch") or config["diffmodels"]["arch"]
        params = {name: value for name, value in arch.get("params", arch).items() if "${" not in str(value)}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file}: expected YAML with the section arch or diffmodels.arch") from error
    for name, value in _FIXED.items():
        found = params.get(name, value)
        require(str(found) == str(value), f"{file}: this family has only {name}: {value}, not {found}")
    return {
        key: params[theirs] for theirs, key in _SIZES.items() if isinstance(params.get(theirs), int | list)
    }


def _names(unet: UNet) -> dict[str, str]:
    """Upstream, a block, its attention and an upsampling block after them are numbered within one stage."""
    places = {f"encoder.{number}": (f"input_blocks.{number + 1}", 0) for number in range(len(unet.encoder))}
    places |= {"bottleneck.0": ("middle_block", 0), "bottleneck.1": ("middle_block", 2)}
    stage, following = -1, 0
    for number, block in enumerate(unet.decoder):
        stage, place = (stage, following) if block.resample else (stage + 1, 0)
        places[f"decoder.{number}"] = f"output_blocks.{stage}", place
        following = 1 + isinstance(block.attention, Attention)
    layers = dict(_OUTER)
    for own, (theirs, place) in places.items():
        layers |= {f"{own}.{name}": f"{theirs}.{place}.{other}" for name, other in _IN_BLOCK.items()}
        layers |= {
            f"{own}.attention.{n}": f"{theirs}.{place + 1}.{other}" for n, other in _IN_ATTENTION.items()
        }
    parts = (name.rpartition(".") for name in unet.state_dict())
    return {f"{layer}.{kind}": f"{layers[layer]}.{kind}" for layer, _, kind in parts}


def _converted(name: str, tensor: Tensor, is_export: bool) -> Tensor:
    """Upstream's attention has 1-D convolutions, and its rows go by head before query, key and value."""
    if ".qkv." in name and len(tensor) % (3 * CHANNELS_PER_HEAD) == 0:
        rows = (3, -1, CHANNELS_PER_HEAD) if is_export else (-1, 3, CHANNELS_PER_HEAD)
        tensor = tensor.unflatten(0, rows).transpose(0, 1).flatten(0, 2)
    if name.endswith((".qkv.weight", ".proj_out.weight")):
        return tensor[..., None] if is_export else tensor.squeeze(-1)
    return tensor
