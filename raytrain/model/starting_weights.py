"""`train.init_from`: finding where in a family the tensors of a model folder or a file belong."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from raytrain.config.trees import within
from raytrain.config.typed import plain
from raytrain.errors import InputError, require, suggest
from raytrain.model import tensor_files
from raytrain.model.tensor_files import Tensors
from raytrain.storage.layout import WEIGHTS_FILE

# DDP and torch.compile put these prefixes into names.
_WRAPPERS = re.compile(r"^module\.|(?<![^.])_orig_mod\.")
# A script's checkpoint usually keeps the weights under one of these keys.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model")


def weights_file(path: Path) -> Path:
    file = path / WEIGHTS_FILE if path.is_dir() else path
    require(
        file.is_file(), f"train.init_from must be a model folder or a file, but there is no {plain(file)}"
    )
    return file


def starting_weights(family: nn.Module, path: Path, parts: list[str] | None) -> Tensors:
    """The file's tensors under the family's names.

    Without `parts`, each tensor of the file must have a place. With them, each tensor of those parts.
    """
    file, own = weights_file(path), family.state_dict(keep_vars=True)
    stored, source = _read(file), plain(file)
    if not parts:
        return stored if path.is_dir() else _placed(stored, own, source)
    known = [name for name, _ in family.named_modules(remove_duplicate=False) if name]
    weights: Tensors = {}
    for part in parts:
        wanted = {name.removeprefix(part): tensor for name, tensor in own.items() if within(name, part)}
        require(wanted, f"train.init_parts names '{part}', which has no weights: {suggest(part, known):.300}")
        weights |= {part + name: tensor for name, tensor in _found(stored, wanted, part, source).items()}
    return weights


def _read(file: Path) -> Tensors:
    try:
        if file.suffix.lower() == ".safetensors":
            return tensor_files.from_bytes(file.read_bytes())
        content = torch.load(file, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        safetensors.SafetensorError,
        RuntimeError,
        EOFError,
        LookupError,
    ) as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds the object {found[1]}, and reading that could run code" if found else "is damaged"
        raise InputError(
            f"{plain(file)} {problem}. It may hold only tensors and plain values: "
            "save it with `torch.save(model.state_dict(), path)`, or as safetensors"
        ) from error
    if isinstance(content, Mapping):
        content = next(
            (content[key] for key in _USUAL_KEYS if isinstance(content.get(key), Mapping)), content
        )
    require(tensors := _tensors_in(content, ""), f"{plain(file)} holds no state dict")
    return tensors


def _tensors_in(content: Any, prefix: str) -> Tensors:
    tensors = {}
    # An optimizer's state is no part of the weights.
    for key, value in (
        content.items() if isinstance(content, Mapping) and "param_groups" not in content else ()
    ):
        if isinstance(value, Tensor):
            tensors[f"{prefix}{key}"] = value
        tensors |= _tensors_in(value, f"{prefix}{key}.")
    return tensors


def _prefixes(names: Mapping[str, Any]) -> set[str]:
    return {"", *(name[: dot.end()] for name in names for dot in re.finditer(r"\.", name))}


def _fits(tensor: Tensor | None, own: Tensor | None) -> bool:
    if tensor is None or own is None:
        return False
    # A buffer that training will resize starts as a placeholder.
    return tensor.shape == own.shape or (not isinstance(own, nn.Parameter) and own.numel() <= 1)


def _placed(stored: Tensors, own: Tensors, source: str) -> Tensors:
    if not stored.keys() <= own.keys():
        stored = {_WRAPPERS.sub("", name): tensor for name, tensor in stored.items()}
    misfits = {p: [n for n, t in stored.items() if not _fits(t, own.get(p + n))] for p in _prefixes(own)}
    places = sorted(prefix for prefix, names in misfits.items() if not names)
    if not places:
        best = min(sorted(misfits), key=lambda p: (len(misfits[p]), sum(p + n not in own for n in stored)))
        name = misfits[best][0]
        problem = f"the model has no {best}{name}"
        if best + name in own:
            problem = f"{best}{name} has shape {list(own[best + name].shape)}, not {list(stored[name].shape)}"
        raise InputError(
            f"{len(misfits[best])} of the {len(stored)} tensors of {source} do not fit: {problem}. "
            "To load only some modules, name them in train.init_parts"
        )
    require(
        len(places) == 1 or not places[0],
        f"{source} fits {' and '.join(place[:-1] for place in places[:4])}: name one in train.init_parts",
    )
    return {places[0] + name: tensor for name, tensor in stored.items()}


def _found(stored: Tensors, wanted: Tensors, part: str, source: str) -> Tensors:
    """`wanted` has names without the part's own, so each is empty or starts with a dot."""
    dotted = {f".{name}": tensor for name, tensor in stored.items()}

    def lacking(prefix: str) -> list[str]:
        # A file may hold a tied tensor under one of its names.
        met = {id(own) for name, own in wanted.items() if _fits(dotted.get(prefix + name), own)}
        return [name for name, own in wanted.items() if id(own) not in met]

    misfits = {prefix[:-1]: lacking(prefix[:-1]) for prefix in _prefixes(dotted) | {f".{part}."}}
    places = sorted(prefix for prefix, names in misfits.items() if not names)
    # If several places fit, one whose name ends as the part's does is preferred.
    alike = [place for place in places if f".{part}".endswith(place) or place.endswith(f".{part}")]
    places = [f".{part}"] if f".{part}" in places else [place for place in alike if place] or places
    if not places:
        name = min(misfits.values(), key=len)[0]
        raise InputError(
            f"{source} has no tensor of shape {list(wanted[name].shape)} for {part}{name}. "
            "To leave a new head out, name the modules beside it in train.init_parts"
        )
    require(len(places) == 1, f"in {source}, {' and '.join(p[1:] for p in places[:4])} all fit {part}")
    return {name: dotted[places[0] + name] for name in wanted if places[0] + name in dotted}
