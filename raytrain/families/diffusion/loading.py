"""From the `data` section to the splits."""

from collections.abc import Iterator
from pathlib import Path

from raytrain.toolkit import Data, InputError, require

from .readers import arrays, fastmri, nifti, pictures
from .settings import DiffusionDataConfig
from .slices import Preprocessing, checked_dataset, spread_images
from .splits import hold_out, split_named
from .stacks import Stack, energy, scaled_volume

EMBEDDED = Path(__file__).parent / "data" / "icbm152_t1.npz"
_CONTRAST_IMAGES = 256

_READERS = {
    (".h5", ".hdf5"): fastmri.read,
    (".nii", ".nii.gz"): nifti.read,
    (".npy", ".npz"): arrays.read,
    (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"): pictures.read,
}
_EXPECTED = "HDF5 (.h5), NIfTI (.nii, .nii.gz), NumPy (.npy, .npz) or pictures (.png, .jpg, .tif, ...)"


def load_splits(data: DiffusionDataConfig, min_side_pixels: int) -> dict[str, Data]:
    splits = _stacks_by_split(data)
    stacks = [stack for split in splits.values() for stack in split]
    # The largest size comes first, since samples take the size of the first training image.
    factors = tuple(sorted(set(data.rescale), reverse=True))
    preprocessing = Preprocessing(_common_channels(stacks, data.as_complex), data.max_side_pixels, factors)
    for stack in stacks:
        height, width = preprocessing.sizes(*stack.shape[1:])[-1]
        require(
            min(height, width) >= min_side_pixels,
            f"{stack.path}: expected sides of at least {min_side_pixels} pixels for this model.multipliers "
            f"and model.patch_pixels, found {height}x{width} after data.max_side_pixels and data.rescale",
        )
    datasets = {name: checked_dataset(split, preprocessing) for name, split in splits.items()}
    require(
        any(image.std(dim=(1, 2)).any() for image in spread_images(datasets["train"], _CONTRAST_IMAGES)),
        f"{data.path}: expected images to train on, found only blank ones",
    )
    return datasets


def _stacks_by_split(data: DiffusionDataConfig) -> dict[str, list[Stack]]:
    if data.path is None:
        volume = arrays.read(EMBEDDED, data)
        return hold_out([scaled_volume(volume, energy(volume))], with_test=True)
    given = {"val": data.val_path, "test": data.test_path}
    files = _files_by_split(data.path) | {name: _files(path) for name, path in given.items() if path}
    _require_disjoint(files)
    named = arrays.named_splits(data.path, data)
    splits = named | {
        name: [_read(file, data) for file in split]
        for name, split in files.items()
        if name != "train" or not named
    }
    if "val" not in splits:
        splits |= hold_out(splits["train"], with_test="test" not in splits)
    return splits


def _files_by_split(path: Path) -> dict[str, list[Path]]:
    """By entries named like `train.npy` or `multicoil_val/`. Without any, everything is for training."""
    files = _files(path)
    if not path.is_dir():
        return {"train": files}
    entries = {file: file.relative_to(path).parts[0] for file in files}
    names = {entry: split_named(entry) for entry in dict.fromkeys(entries.values())}
    folder_names = [name for entry, name in names.items() if name and (path / entry).is_dir()]
    if not folder_names and "train" not in names.values():
        return {"train": files}
    require(
        "train" in names.values() and all(names.values()) and len(set(folder_names)) == len(folder_names),
        f"{path}: expected only train and, optionally, val and test, each as one folder or as files, "
        f"found {', '.join(names):.200}: set data.path and data.val_path to the right ones",
    )
    splits: dict[str, list[Path]] = {}
    for file, entry in entries.items():
        splits.setdefault(str(names[entry]), []).append(file)
    return splits


def _files(path: Path) -> list[Path]:
    """A file, or the files of one known kind anywhere under a folder."""
    require(path.exists(), f"no such file or folder: {path}")
    if not path.is_dir():
        return [path]
    kinds: dict[tuple[str, ...], list[Path]] = {}
    for file in _visible_files(path):
        if (kind := _kind(file)) and not file.name.endswith(fastmri.SENSITIVITY_SUFFIX):
            kinds.setdefault(kind, []).append(file)
    require(kinds, f"{path}: expected {_EXPECTED}, found no such files")
    examples = " and ".join(files[0].name for files in kinds.values())
    require(len(kinds) == 1, f"{path}: expected files of one kind, found {examples}")
    return next(iter(kinds.values()))


def _visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In sorted order. Unlike `rglob`, it enters linked folders, as splits often are."""
    above = (*above, folder.resolve())
    for entry in sorted(folder.glob("[!.]*")):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield from _visible_files(entry, above)


def _kind(file: Path) -> tuple[str, ...] | None:
    return next((suffixes for suffixes in _READERS if file.name.lower().endswith(suffixes)), None)


def _read(file: Path, data: DiffusionDataConfig) -> Stack:
    if kind := _kind(file):
        return _READERS[kind](file, data)
    raise InputError(f"{file}: expected {_EXPECTED}, found '{file.suffix}'")


def _require_disjoint(files: dict[str, list[Path]]) -> None:
    owners: dict[Path, str] = {}
    for name, split in files.items():
        for file in split:
            owner = owners.setdefault(file.resolve(), name)
            require(
                owner == name, f"{file}: expected a file to be in one split, found it in {owner} and {name}"
            )


def _common_channels(stacks: list[Stack], as_complex: bool) -> int:
    """Grey images may join colour ones. Real images become complex only on request."""
    widest = max(stacks, key=lambda stack: stack.shape[0])
    channels = widest.shape[0]
    if as_complex:
        require(
            channels <= 2, f"{widest.path}: expected 1 or 2 channels for data.as_complex, found {channels}"
        )
        return 2
    for stack in stacks:
        require(
            stack.shape[0] == channels or (stack.shape[0], channels) == (1, 3),
            f"{stack.path}: expected {channels} channels as in {widest.path.name}, found {stack.shape[0]}",
        )
    return channels
