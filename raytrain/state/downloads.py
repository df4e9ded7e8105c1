"""Bringing the inputs that a config names by URI to this machine."""

import os
from collections.abc import Iterable
from pathlib import Path

import filelock

from raytrain.config.uris import copies_folder, uri_of
from raytrain.formatting import counted
from raytrain.output import logger
from raytrain.state.storage import Folder


def download(paths: Iterable[Path]) -> None:
    """Make each copy equal to what its URI holds now, which may be nothing. Other paths are left alone."""
    for path in paths:
        if uri := uri_of(path):
            with filelock.FileLock(copies_folder() / "uri.lock"):
                _mirror(Folder(uri), path)


def _mirror(source: Folder, path: Path) -> None:
    # An object's key is free text, and could lead out of the copy.
    wanted = {name: facts for name, facts in source.listing().items() if ".." not in name.split("/")}
    present = Folder(path).listing()
    for name in present.keys() - wanted.keys():
        (path / name).unlink()
    if stale := [name for name in wanted if present.get(name) != wanted[name]]:
        logger.info(f"Copying {counted(len(stale), 'file')} of {source} to this machine")
    for name in stale:
        Folder(path.parent).write(f"{path.name}/{name}", source.pieces(name))
        os.utime(f"{path}/{name}".rstrip("/"), ns=(wanted[name][1],) * 2)
