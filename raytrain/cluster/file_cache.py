"""Bringing the user's code and files to a node that shares no disk with the driver, once per node."""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import filelock
import ray

from raytrain.config.paths import Manifest, manifest_of
from raytrain.config.uris import copies_folder
from raytrain.model.user_code import UserCode
from raytrain.trainables.protocol import NodeFiles

_PIECE_BYTES = 32 * 2**20


class NodeFileCache(NodeFiles):
    """A worker's view of the driver's files. What lies unchanged at the same path here is used in place."""

    def __init__(self, broker: Any, is_drivers_node: bool = False) -> None:
        self._broker, self._is_drivers_node = broker, is_drivers_node
        self._code_root: Path | None = None
        self._placed = cache(self._place)

    def local_path(self, path: Path) -> Path | None:
        return self._placed(path)

    def project_folder(self, path: Path) -> Path:
        if self._is_drivers_node:
            return path
        return self._placed(path, True) or Path(tempfile.gettempdir())

    def code_root(self, code: UserCode) -> Path:
        self._code_root = self._code_root or self._place_code(code)
        return self._code_root

    def _place_code(self, code: UserCode) -> Path:
        with suppress(PermissionError):
            if code.root and code.lies_in(code.root):
                return code.root
        copy = self._cache_dir(code)
        with filelock.FileLock(f"{copy}.lock"):
            return copy if code.lies_in(copy) else code.written_to(copy)

    def _place(self, path: Path, is_project: bool = False) -> Path | None:
        """None if the driver has no file there."""
        manifest: Manifest = ray.get(self._broker.manifest.remote(str(path), is_project))
        if not manifest:
            return None
        with suppress(PermissionError):
            if manifest == manifest_of(path, is_project):
                return path
        copy = self._cache_dir((path, manifest))
        with filelock.FileLock(f"{copy}.lock"):
            if not copy.exists():
                print(f"raytrain: copying {path} to this node")
                partial = copy.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                for name, (size, changed) in manifest.items():
                    self._fetch(path.parent / name, size, partial / name)
                    if is_project:
                        # Any file of a script's folder may be the program.
                        (partial / name).chmod(0o755)
                    os.utime(partial / name, (changed, changed))
                partial.rename(copy)
        return copy / path.name

    def _cache_dir(self, contents: object) -> Path:
        return copies_folder() / hashlib.sha256(repr(contents).encode(errors="replace")).hexdigest()[:16]

    def _fetch(self, source: Path, size: int, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            for offset in range(0, size, _PIECE_BYTES):
                file.write(ray.get(self._broker.read.remote(str(source), offset, _PIECE_BYTES)))
        if target.stat().st_size != size:
            raise OSError(f"{source} changed while it was being copied to a worker's node")
