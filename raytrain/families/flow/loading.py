"""The embedded simulations, a user's folders of them, and the items that `predict` runs on."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d
from torch.utils.data import Dataset, default_collate

from raytrain.toolkit import Arrays, Data, read_arrays, require

from .netcdf import read_simulation

# scripts/pack_flow.py stores the fields as differences along x, in units of RESOLUTION.
PACK = Path(__file__).parent / "data" / "channel.npz"
RESOLUTION = 1 / 256
_HELD_OUT = 40
_SUFFIXES = (".h5", ".hdf5", ".nc", ".nc4")
_MAX_SPLIT_BYTES_IN_MEMORY = 2**28


class Files(Dataset):
    """Simulations that are read when they are needed."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return read_simulation(self.paths[index])


class HeldOutCases(Dataset):
    """The held-out splits end to end. An item's `name` is that of its output file."""

    def __init__(self, splits: dict[str, Data]) -> None:
        self.splits = splits
        self.places = [(name, n) for name in ("val", "test") for n in range(len(splits.get(name, ())))]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> dict[str, Any]:
        split, position = self.places[index]
        return {**self.splits[split][position], "name": f"{split}/{split}{position:06d}"}


class Geometries(Files):
    """Cases of which only the SDF is read. An item's `name` is that of its output file."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**read_simulation(self.paths[index], with_flow=False), "name": self.paths[index].stem}


def embedded_splits() -> dict[str, Arrays]:
    differences = torch.from_numpy(read_arrays(PACK)["differences"])
    fields = differences.float().cumsum(-1) * RESOLUTION  # (simulations, SDF u v, H, W)
    val, test, train = fields.tensor_split([_HELD_OUT, 2 * _HELD_OUT])
    # The channel is symmetric, so the mirror image of a solution is one too.
    mirrored = train.flip(-2) * torch.tensor([1, 1, -1]).view(3, 1, 1)
    return {"train": _levels(torch.cat([train, mirrored])), "val": _levels(val), "test": _levels(test)}


def _levels(fields: Tensor) -> Arrays:
    tensors = {}
    for level, pooled in enumerate([avg_pool2d(fields, 4), avg_pool2d(fields, 2), fields]):
        tensors[f"sdf{level}"] = pooled[:, :1].contiguous()
        tensors[f"flow{level}"] = pooled[:, 1:].contiguous()
    return Arrays(**tensors)


def read_geometries(path: Path) -> Geometries:
    """One file, or the files of one folder."""
    cases = Geometries(_simulations(path) if path.is_dir() else [path])
    stem, count = Counter(file.stem for file in cases.paths).most_common(1)[0]
    require(count == 1, f"{path}: expected one file for each case, found {count} named {stem}")
    first = cases[0]
    for index, file in enumerate(cases.paths):
        _check_geometry(file, cases[index], first)
    return cases


def read_folders(root: Path) -> dict[str, Data]:
    """Every file is read once here, so that a bad one cannot end a run half-way."""
    expected = f"{root}: expected a folder that holds train/, val/ and optionally test/"
    require(root.is_dir(), f"{expected}, found {'a file' if root.exists() else 'nothing'}")
    found = sorted(f"{path.name}/" for path in root.iterdir() if path.is_dir())
    require({"train/", "val/"} <= set(found), f"{expected}, found {', '.join(found) or 'no folder'}")
    paths = {name: _simulations(root / name) for name in ("train", "val", "test") if f"{name}/" in found}
    first = read_simulation(paths["train"][0])
    return {name: _checked(files, first) for name, files in paths.items()}


def _simulations(folder: Path) -> list[Path]:
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    paths = [path for path in visible if path.suffix.lower() in _SUFFIXES]
    found = ", ".join(path.name for path in visible[:3]) or "nothing"
    require(paths, f"{folder}: expected NetCDF-4 files ({', '.join(_SUFFIXES)}), found {found}")
    return paths


def _checked(paths: list[Path], first: dict[str, Tensor]) -> Data:
    fits = len(paths) * sum(tensor.nbytes for tensor in first.values()) <= _MAX_SPLIT_BYTES_IN_MEMORY
    items = []
    for path in paths:
        item = read_simulation(path)
        _check_geometry(path, item, first)
        if fits:
            items.append(item)
    return Arrays(**default_collate(items)) if fits else Files(paths)


def _check_geometry(path: Path, item: dict[str, Tensor], first: dict[str, Tensor]) -> None:
    expected, found = (tuple(fields["sdf2"].shape[1:]) for fields in (first, item))
    require(
        found == expected,
        f"{path}: expected {expected} cells at level 2, as in the first file, found {found}",
    )
    require(
        (item["sdf2"] > 0).any(),
        f"{path}: expected SDF_lv2 to be above 0 in the fluid, found at most {item['sdf2'].max():.4g}",
    )
