"""Scaling a narrowed model's learning rates, so that the full-size model's best values suit it too.

An update should change a layer's output as much at each width (Yang et al. 2022, arXiv 2203.03466).
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raytrain.model.full_size import Shapes

# These optimizers, and those whose name starts with Adam, move each element by about the rate.
_LIKE_ADAM = {"NAdam", "RAdam", "SparseAdam", "FusedAdam", "RMSprop", "Adagrad", "Lion"}
_LOOKUP_OR_NORM = re.compile("Embedding|Norm")
_POSITIONS = re.compile("emb|pos")


class Fans(NamedTuple):
    inputs: int
    outputs: int


class Narrowing(NamedTuple):
    """A matrix or a convolution's kernel, in the proxy and at full size."""

    own: Fans
    full: Fans


def narrowed_matrices(family: nn.Module, full_shapes: Shapes) -> dict[str, Narrowing]:
    """By name. An embedding that is tied to an output layer counts as that layer, whose logits it sets."""
    names = {parameter: name for name, parameter in family.named_parameters()}
    found = {}
    for use, parameter in family.named_parameters(remove_duplicate=False):
        if (full := full_shapes.get(use)) and _is_matrix(family, use, parameter.shape, full):
            layer, _ = _layer_of(family, use)
            found[names[parameter]] = Narrowing(_fans(layer, parameter.shape), _fans(layer, full))
    return found


def _layer_of(family: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that uses the parameter, and its name there."""
    path, _, own_name = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", name).rpartition(".")
    return family.get_submodule(path), own_name


def _is_matrix(family: nn.Module, name: str, own: torch.Size, full: torch.Size) -> bool:
    layer, own_name = _layer_of(family, name)
    if len(own) < 2 or any(_LOOKUP_OR_NORM.search(cls.__name__) for cls in type(layer).__mro__):
        return False
    # A bare parameter may hold positions or tokens, so it counts only if it maps one width to another.
    is_hidden = sum(small != large for small, large in zip(own, full, strict=True)) > 1
    return "weight" in own_name or (is_hidden and not _POSITIONS.search(own_name))


def _fans(layer: nn.Module, shape: torch.Size) -> Fans:
    first, second, kernel = shape[0], shape[1], math.prod(shape[2:])
    if getattr(layer, "transposed", False) is True:
        groups = getattr(layer, "groups", 1)
        return Fans(first * kernel if second > 1 or groups == 1 else kernel, second)
    # The linear layer of GPT-2 in transformers has this name, and stores its inputs first.
    return Fans(first, second) if type(layer).__name__ == "Conv1D" else Fans(second * kernel, first)


def scaled_groups(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], matrices: Mapping[Tensor, Narrowing]
) -> list[dict[str, Any]]:
    """The group, split by its tensors' factors. Every tensor keeps its product of rate and weight decay."""
    members: dict[float, list[int]] = {}
    for index, tensor in enumerate(group["params"]):
        is_scaled = tensor in matrices and group.get("lr") is not None
        members.setdefault(_factor(optimizer, group, matrices[tensor]) if is_scaled else 1, []).append(index)
    if members.keys() <= {1}:
        return [group]
    groups = []
    # The unscaled tensors come first, since the first group's rate is the one that is logged.
    for factor, indices in sorted(members.items(), key=lambda pair: pair[0] != 1):
        lists = {key: [group[key][i] for i in indices] for key in ("params", "param_names") if key in group}
        decay = {"weight_decay": group["weight_decay"] / factor} if group.get("weight_decay") else {}
        groups.append(group | lists | decay | {"lr": group["lr"] * factor})
    return groups


def _factor(optimizer: torch.optim.Optimizer, group: dict[str, Any], matrix: Narrowing) -> float:
    kinds = [cls.__name__ for cls in type(optimizer).__mro__]
    if any(kind in _LIKE_ADAM or kind.startswith("Adam") for kind in kinds):
        return matrix.full.inputs / matrix.own.inputs
    if "SGD" in kinds:
        return matrix.full.inputs * matrix.own.outputs / (matrix.own.inputs * matrix.full.outputs)
    if "Muon" in kinds and "adjust_lr_fn" in group:
        return _muon_rate(matrix.own, group["adjust_lr_fn"]) / _muon_rate(matrix.full, group["adjust_lr_fn"])
    return 1


def _muon_rate(fans: Fans, adjustment: str | None) -> float:
    """The rate at which torch's Muon gives an update the spectral norm sqrt(outputs / inputs)."""
    wanted = math.sqrt(fans.outputs / fans.inputs)
    return wanted / (0.2 * math.sqrt(max(fans)) if adjustment == "match_rms_adamw" else max(1, wanted))
