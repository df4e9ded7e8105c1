"""The published program's checkpoints. A model, its config and its scores are three files with one hash."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from raytrain.toolkit import (
    Config,
    InputError,
    load_renamed,
    read_checkpoint,
    renamed_state_dict,
    require,
    require_settings,
    state_dict_in,
)

from .settings import PdmpConfig

_SAMPLERS = {"zigzag": "ZigZag", "rhmc": "HMC", "bps": "BPS"}
_FLOW = {"flow.embedding_layers": 3, "flow.min_slope": 1e-4, "vae.enabled": False}
_RATIO_SIZES = {"nblocks": "blocks", "nunits": "width", "time_emb_size": "time_features"}
_FLOW_SIZES = {"transforms": "transforms", "hidden_width": "width", "hidden_depth": "layers"}
_FLOW_SIZES |= {"time_emb_size": "embedding_width", "x_emb_size": "embedding_width"}
# The keys are in the published order, on which the hash depends. None stands for a size.
_MLP = {"act": "silu", "dropout_rate": 0.0, "group_norm": True, "nblocks": None, "nunits": None}
_MLP |= {
    "skip_connection": True,
    "beta": 0.2,
    "threshold": 20,
    "time_emb_size": None,
    "time_emb_type": "learnable",
}
_NSF = {"transforms": None, "hidden_width": None, "hidden_depth": None, "time_emb_type": "learnable"}
_NSF |= {"time_emb_size": None, "x_emb_size": None, "x_emb_type": "mlp", "model_type": "NSF"}
# Each pattern of raytrain's names maps to the published name.
_LAYERS = {
    r"^time\.": "time_mlp.",
    r"^position\.": "x_mlp.",
    r"^input\.": "inblock.",
    r"^output\.": "outblocks.",
    r"^blocks\.(\d+)\.first\.0": r"midblocks.\1.mlp_1.1",
    r"^blocks\.(\d+)\.first\.1": r"midblocks.\1.mlp_1.2",
    r"^blocks\.(\d+)\.second\.0": r"midblocks.\1.mlp_2.1",
    r"^blocks\.(\d+)\.second\.1": r"midblocks.\1.mlp_2.2",
    r"^blocks\.(\d+)\.time": r"midblocks.\1.t_proj.1",
    r"^flow\.base\.loc": "flow.base._0",
    r"^flow\.base\.scale": "flow.base._1",
    r"^flow\.": "normalizing_flow_model.",
}
# A published layer has a second name, which is the only one that an average has.
_ALIASES = {"time_mlp.0.": "time_emb.", "x_mlp.0.": "x_emb.", "inblock.0.": "linear_in."}
_ALIASES |= {"inblock.1.": "group_norm_in.", "mlp_1.2.": "group_norm1.", "mlp_2.2.": "group_norm2."}
_SCORES = ("wass", "mmd", "precision", "recall", "density", "coverage", "f_1_pr", "f_1_dc", "fid", "fig")


def load(network: nn.Module, path: Path, weights: str, config: Config) -> dict[str, Any]:
    content, settings = read_checkpoint(path), config.model
    stored, parameters = state_dict_in(content, path, "model_parameters"), _parameters_beside(path)
    require(
        not any(re.fullmatch(r"model_\w+_parameters", key) for key in content),
        f"{path} has a second model, and this family's VAE is not the published one",
    )
    try:
        require_settings(path, _needed_by(parameters, path) if parameters else {}, settings)
    except (KeyError, TypeError) as error:
        raise InputError(f"the config beside {path} lacks {error}") from error
    require(settings.process in _SAMPLERS, f"{path} needs model.process={' or '.join(_SAMPLERS)}")
    require_settings(path, {} if settings.process == "zigzag" else _FLOW, settings)
    notes = {"epoch": content.get("epoch", 1), "step": content.get("steps", 0), "parameters": parameters}
    if weights == "ema":
        average, notes["ema_decay"] = _chosen_average(content, parameters, path, config.ema.decays)
        stored |= state_dict_in(average, path)
    # Of a layer's two names, only that which an average has is read.
    own = {_aliased(name): stored[_aliased(name)] for name in stored if _aliased(name) in stored}
    names = {name: _aliased(theirs) for name, theirs in _names(network).items()}
    load_renamed(network, own, names, path, "model.process, the network's sizes and the data's columns")
    return notes


def write(network: nn.Module, out: Path, notes: dict[str, Any], config: Config) -> None:
    settings, who = config.model, "the published program"
    require(settings.process in _SAMPLERS, f"the export needs model.process={' or '.join(_SAMPLERS)}")
    require_settings(who, {} if settings.process == "zigzag" else _FLOW, settings)
    parameters, names = notes.get("parameters") or _parameters_of(config, notes["ema_decay"]), _names(network)
    stored, rates = renamed_state_dict(network, names), parameters["training"]["pdmp"]["ema_rates"] or []
    average = {_aliased(names[name]): stored[names[name]] for name, _ in network.named_parameters()}
    optimizer = torch.optim.AdamW(
        network.parameters(), config.optim.lr, weight_decay=config.optim.weight_decay
    )
    content = {"epoch": notes["epoch"], "steps": notes["step"], "model_parameters": stored | average}
    content |= {
        "optimizer": optimizer.state_dict(),
        "learning_schedule": None,
        "ema_models": [average] * (len(rates) or 1),
    }
    history: dict[str, Any] = {name: np.zeros(0, np.float32) for name in ("losses", "losses_batch")} | {
        n: [] for n in _SCORES
    }
    (folder := out / parameters["data"]["dataset"]).mkdir()
    digest = _hash(parameters)
    torch.save(content, folder / f"model_{digest}_{notes['epoch']}.pt")
    torch.save(parameters, folder / f"parameters_{digest}.pt")
    torch.save(
        {"eval": history, "ema_evals": [(history, rate) for rate in rates]}, folder / f"eval_{digest}.pt"
    )


def _parameters_beside(path: Path) -> Any:
    file = path.with_name(re.sub(r"model_([0-9a-f]+)(_\d+)?", r"parameters_\1", path.name))
    if file != path and file.is_file():
        return read_checkpoint(file)
    logging.getLogger("raytrain").warning(
        f"{path.name} has no parameters file beside it, so see to it yourself that model.process, "
        "model.horizon and model.refresh_rate are those of its training"
    )
    return None


def _section_for(sampler: str) -> tuple[str, dict[str, Any], str, dict[str, str]]:
    """The name and the values of their model's section, and the name and the sizes of raytrain's."""
    if sampler == "ZigZag":
        return "mlp", _MLP, "ratios", _RATIO_SIZES
    return "normalizing_flow", _NSF, "flow", _FLOW_SIZES


def _needed_by(parameters: dict[str, Any], path: Path) -> dict[str, Any]:
    method, process = parameters.get("method", "pdmp"), parameters["pdmp"]
    require(method == "pdmp", f"{path} was trained with the method {method}, and only pdmp can be converted")
    switches = process | parameters.get("additional", {})
    for key in ("denoiser", "learn_jump_time", "use_softmax", "bin_input_zigzag"):
        require(not switches.get(key), f"{path} was trained with {key}, which this family lacks")
    section, fixed, own, sizes = _section_for(process["sampler"])
    given = parameters["model"][section]
    for key, value in fixed.items():
        is_free = value is None or key == "dropout_rate"
        require(
            is_free or given[key] == value, f"{path}: this family has only {key}: {value}, not {given[key]}"
        )
    needed = {"process": {theirs: name for name, theirs in _SAMPLERS.items()}[process["sampler"]]}
    needed |= {"horizon": process["time_horizon"], "refresh_rate": process["refresh_rate"]}
    return needed | {f"{own}.{key}": given[theirs] for theirs, key in sizes.items()}


def _chosen_average(
    content: Any, parameters: Any, path: Path, decays: list[float]
) -> tuple[Any, float | None]:
    """The rates are only in the config, in the order of the averages."""
    averages = content.get("ema_models") or []
    require(averages, f"{path} has no average: convert it with --weights raw")
    rates = (parameters and parameters["training"]["pdmp"]["ema_rates"]) or [None] * len(averages)
    chosen = [
        pair for pair in zip(averages, rates, strict=False) if len(averages) == 1 or [pair[1]] == decays
    ]
    require(
        chosen,
        f"{path} has averages at the rates {rates}: choose one with ema.decay, beside its parameters file",
    )
    return chosen[0]


def _parameters_of(config: Config, decay: float | None) -> dict[str, Any]:
    """The sections of their config that decide the hash and the loading."""
    settings: PdmpConfig = config.model
    section, fixed, own, sizes = _section_for(sampler := _SAMPLERS[settings.process])
    weights = {"hyvarinen" if sampler == "ZigZag" else "ml": 1.0} | config.loss_weights
    horizon = int(settings.horizon) if settings.horizon % 1 == 0 else settings.horizon
    process: dict[str, Any] = {
        "sampler": sampler,
        "time_horizon": horizon,
        "refresh_rate": settings.refresh_rate,
    }
    process |= {
        "add_losses": [term for term in weights if weights[term]],
        "learn_jump_time": False,
        "denoiser": False,
    }
    return {
        "data": {"dataset": config.data.path.stem if config.data.path else "airports"},
        "method": "pdmp",
        "pdmp": process,
        "model": {
            section: fixed | {theirs: getattr(getattr(settings, own), k) for theirs, k in sizes.items()}
        },
        "training": {"pdmp": {"ema_rates": [decay] if decay else None}},
    }


def _hash(parameters: dict[str, Any]) -> str:
    section = parameters["model"][_section_for(parameters["pdmp"]["sampler"])[0]]
    model = {key: value for key, value in section.items() if key != "model_type"}
    hashed = {"data": {"dataset": parameters["data"]["dataset"]}, "pdmp": parameters["pdmp"], "model": model}
    return hashlib.sha256(str(hashed).encode()).hexdigest()[:16]


def _names(network: nn.Module) -> dict[str, str]:
    names = {name: name for name in network.state_dict()}
    for pattern, theirs in _LAYERS.items():
        names = {name: re.sub(pattern, theirs, partly) for name, partly in names.items()}
    return names


def _aliased(name: str) -> str:
    return next((name.replace(old, new) for old, new in _ALIASES.items() if old in name), name)
