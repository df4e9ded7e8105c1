"""Making a family from a config, checking that the two fit, and its weights as a file."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from raytrain import seeds
from raytrain.config.paths import input_paths
from raytrain.config.schema import Config
from raytrain.config.trees import within
from raytrain.config.typed import plain
from raytrain.data.datasets import Data
from raytrain.errors import InputError, one_line, require, suggest
from raytrain.model import user_modules
from raytrain.model.family import Family, loss_weights
from raytrain.model.lookup import find_family
from raytrain.state.downloads import download
from raytrain.state.summary import WEIGHTS_FILE

Tensors = dict[str, Tensor]

# Parameters that sit on the family itself rather than on a child form a model of this name.
_ROOT_MODEL = "root"


def build_family(config: Config, train: Data, attempt: int = 0) -> Family:
    """A family with its starting weights. Each `attempt` draws other ones."""
    download(path for key, path in input_paths(config).items() if not within(key, "data"))
    family = user_modules.build_with_caches(lambda: _construct(config, train, attempt), config.seed)
    models = named_models(family)
    for name in config.optim.models:
        require(name in models, f"optim.models.{name} is not a model of this family: {suggest(name, models)}")
    if folder := config.train.init_from:
        file = folder / WEIGHTS_FILE
        require(file.is_file(), f"train.init_from must be a model folder, but there is no {plain(file)}")
        load_weights(family, [file.read_bytes()], str(file))
    return family


def _construct(config: Config, train: Data, attempt: int) -> Family:
    family_class = find_family(config.family)
    seeds.seed_globals(seeds.derive(config.seed, "initial weights", attempt))
    # A constructor may edit the lists of its config.
    return family_class(deepcopy(config), train)


def named_models(family: nn.Module) -> dict[str, dict[str, nn.Parameter]]:
    """Trainable parameters by named model. A tied one belongs to the first model that has it."""
    models: dict[str, dict[str, nn.Parameter]] = {}
    for name, parameter in family.named_parameters():
        require(not nn.parameter.is_lazy(parameter), f"{name} has no shape yet: give lazy layers their sizes")
        if parameter.requires_grad:
            models.setdefault(name.split(".")[0] if "." in name else _ROOT_MODEL, {})[name] = parameter
    require(models, f"{type(family).__name__} has no trainable parameters")
    return models


def cpu_copies(tensors: Mapping[str, Tensor]) -> Tensors:
    """Contiguous, and sharing memory with nothing, as a safetensors file needs them."""
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def dump_weights(family: Family, without: Collection[str] = ()) -> bytes:
    """The state dict as a safetensors file. Tied tensors stand under each of their names."""
    return dump_tensors({name: t for name, t in family.state_dict().items() if name not in without})


def dump_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(cpu_copies(tensors), {"format": "pt"})


def load_weights(family: Family, files: Sequence[bytes], source: str) -> None:
    """The files hold the state dict between them. Of two tensors with one name, the later counts."""
    try:
        family.load_state_dict({k: v for file in files for k, v in safetensors.torch.load(file).items()})
    except (RuntimeError, safetensors.SafetensorError) as error:
        reason = one_line(error)
        raise InputError(f"{source} does not hold this model's weights: {reason:.300}") from error


def term_weights(config: Config, family: Family, terms: Any) -> dict[str, float]:
    """The weight of each term that `forward` returned."""
    where = f"{type(family).__name__}.forward"
    require(
        isinstance(terms, Mapping) and terms,
        f'{where} must return a dict of loss terms, such as {{"mse": loss}}, got {type(terms).__name__}',
    )
    for name, term in terms.items():
        found = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
        require(found == "shape ()", f"{where} must return scalar tensors, but '{name}' has {found}")
    for name in config.loss_weights:
        require(
            name in terms, f"loss_weights.{name} is not a loss term: {suggest(name, terms, 'loss_weights.')}"
        )
    weights = loss_weights(type(family), config)
    return {name: weights.get(name, 1.0) for name in terms}
