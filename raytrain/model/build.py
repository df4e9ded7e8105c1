"""Making a family from a config, checking that the two fit, and its weights as a file."""

import math
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy

import safetensors
import torch
from torch import Tensor

from raytrain import seeds
from raytrain.config.paths import input_paths
from raytrain.config.schema import Config
from raytrain.config.trees import within
from raytrain.config.typed import plain
from raytrain.data.datasets import Data
from raytrain.errors import InputError, one_line, require, suggest
from raytrain.model import modes, tensor_files
from raytrain.model.devices import available_gpu
from raytrain.model.family import Family
from raytrain.model.lookup import find_family
from raytrain.model.members import named_models, supply_step
from raytrain.model.starting_weights import starting_weights, weights_file
from raytrain.model.tensor_files import Tensors
from raytrain.model.terms import Passes
from raytrain.storage.downloads import download


def build_family(config: Config, train: Data) -> Family:
    """A family on one device, for checks and inference. The user's code may have put a part on a GPU."""
    family = build_for_training(config, train)
    return family.cpu() if len({parameter.device for parameter in family.parameters()}) > 1 else family


def build_for_training(config: Config, train: Data, attempt: int = 0) -> Family:
    """A family with its starting weights, in training mode. Each `attempt` draws other ones."""
    download(path for key, path in input_paths(config).items() if not within(key, "data"))
    family = construct(config, train, attempt)
    models, settings = named_models(family), config.train
    for name in config.optim.models:
        require(name in models, f"optim.models.{name} is not a model of this family: {suggest(name, models)}")
    if path := settings.init_from:
        weights = starting_weights(family, path, settings.init_parts)
        _load(family, weights, plain(weights_file(path)), is_whole=path.is_dir() and not settings.init_parts)
    return family


def construct(config: Config, train: Data, attempt: int = 0) -> Family:
    family_class = find_family(config.family)
    # The GPU's generator is seeded too, since a constructor may draw its weights there.
    seeds.seed_globals(seeds.derive(config.seed, "initial weights", attempt), available_gpu())
    with modes.noting_mode_calls() as calls:
        # The constructor gets a copy, since it may edit the lists of its config.
        family = family_class(deepcopy(config), train)
    modes.start_training(family, calls)
    supply_step(family)
    ranks = 1 if config.scaling.scale_batch else config.scaling.workers
    items = math.ceil(config.train.batch_size / ranks / config.train.micro_batches)
    vars(family)["_raytrain_passes"] = Passes(items, config.train.precision)
    for module in family.modules():
        for name, buffer in module.named_buffers(recurse=False):
            # Nothing can be copied into a tensor that was made by `expand`.
            if buffer.layout == torch.strided and 0 in buffer.stride():
                setattr(module, name, buffer.contiguous())
    return family


def dump_weights(family: Family, without: Collection[str] = ()) -> bytes:
    """The state dict as a safetensors file. Tied tensors stand under each of their names."""
    return dump_tensors({name: t for name, t in family.state_dict().items() if name not in without})


def dump_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return tensor_files.to_bytes(tensor_files.cpu_copies(tensors), {"format": "pt"})


def load_weights(family: Family, files: Sequence[bytes], source: str) -> None:
    """The files hold the state dict between them. Of two tensors with one name, the later counts."""
    try:
        weights = {name: tensor for file in files for name, tensor in tensor_files.from_bytes(file).items()}
    except safetensors.SafetensorError as error:
        raise InputError(f"{source} does not hold this model's weights: {one_line(error):.300}") from error
    _load(family, weights, source, resizes=True)


def _load(
    family: Family, weights: Tensors, source: str, is_whole: bool = True, resizes: bool = False
) -> None:
    for name, buffer in family.named_buffers():
        if name in weights and buffer.shape != weights[name].shape and (resizes or buffer.numel() <= 1):
            tensor_files.assign(buffer, weights[name])
    try:
        family.load_state_dict(weights, strict=is_whole)
    except RuntimeError as error:
        raise InputError(f"{source} does not hold this model's weights: {one_line(error):.300}") from error
