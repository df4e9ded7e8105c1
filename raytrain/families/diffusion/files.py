"""Finding the files of each split."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from raytrain.toolkit import require

from .readers import EXPECTED, fastmri, kind_of
from .readers.coils import SENSITIVITY_SUFFIX
from .settings import DiffusionDataConfig, listed
from .splits import split_named


def files_by_split(data: DiffusionDataConfig) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in listed(data.path):
        for name, files in _by_entry(path, data).items():
            found.setdefault(name, []).extend(files)
    for name, paths in {"val": data.val_path, "test": data.test_path}.items():
        if paths:
            found[name] = [file for path in listed(paths) for file in _files(path, data)]
    for name, pattern in (data.name_filters or {}).items():
        # A filter may also cut a split out of the training folders.
        files = found.get(name) or [file for path in listed(data.path) for file in _files(path, data)]
        found[name] = [file for file in files if re.match(pattern, file.name)]
        require(
            found[name], f"data.name_filters.{name} matches the start of no name, such as {files[0].name}"
        )
    _require_disjoint(found)
    return found


def _by_entry(path: Path, data: DiffusionDataConfig) -> dict[str, list[Path]]:
    """Finds the splits by entries named like `train.npy` or `multicoil_val/`. The default is `train`."""
    files = _files(path, data)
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


def _files(path: Path, data: DiffusionDataConfig) -> list[Path]:
    """A file, or the files of one known kind anywhere under a folder."""
    require(path.exists(), f"no such file or folder: {path}")
    if not path.is_dir():
        return [path]
    kinds: dict[tuple[str, ...], list[Path]] = {}
    for file in visible_files(path):
        if (kind := kind_of(file)) and not file.name.endswith(SENSITIVITY_SUFFIX):
            kinds.setdefault(kind, []).append(file)
    if data.sensitivity_path and fastmri.SUFFIXES in kinds:
        kinds = {fastmri.SUFFIXES: kinds[fastmri.SUFFIXES]}
    require(kinds, f"{path}: expected {EXPECTED}, found no such files")
    examples = " and ".join(files[0].name for files in kinds.values())
    require(len(kinds) == 1, f"{path}: expected files of one kind, found {examples}")
    ((kind, files),) = kinds.items()
    return _with_images(path, files, data) if kind == fastmri.SUFFIXES and not data.key else files


def _with_images(folder: Path, files: list[Path], data: DiffusionDataConfig) -> list[Path]:
    kept = [file for file in files if not fastmri.lacks_image(file, data)]
    require(kept, f"{folder}: expected scans with a reconstruction, found only k-space")
    if len(kept) < len(files):
        example = min(set(files) - set(kept)).relative_to(folder)
        logging.getLogger("raytrain").warning(
            f"{len(files) - len(kept)} scans have no image and are left out, such as {example}"
        )
    return kept


def visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In sorted order. Unlike `rglob`, it enters linked folders, as splits often are."""
    above = (*above, folder.resolve())
    for entry in sorted(folder.glob("[!.]*")):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield from visible_files(entry, above)


def _require_disjoint(files: dict[str, list[Path]]) -> None:
    owners: dict[Path, str] = {}
    for name, split in files.items():
        for file in split:
            owner = owners.setdefault(file.resolve(), name)
            require(
                owner == name, f"{file}: expected a file to be in one split, found it in {owner} and {name}"
            )
        require(len(set(split)) == len(split), f"the folders of the split {name} overlap")
